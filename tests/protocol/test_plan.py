"""Which node gets which share, and what is measured to decide that."""

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.planning.probing import BUDGET_SECONDS
from tests.protocol.network_scene import GRADIENT, RATE, NetworkScene


def about(fractions):
    """A plan gives a machine without contributors a little less than the cost model does."""
    return pytest.approx(fractions, abs=0.05)


def echoes(scene):
    return [probe for name in scene.channels for probe in scene.got(name, m.Probe) if probe.seconds]


def test_on_equal_links_the_coordinator_takes_the_share_of_a_spare_machine():
    fractions = NetworkScene("abcd").run_step(*"abcd")
    assert fractions == about({"coordinator": 1 / 3} | dict.fromkeys("abcd", 1 / 6))


def test_enough_spare_machines_leave_the_peers_little_to_reduce():
    fractions = dict.fromkeys("abcd", 0) | NetworkScene("abcd", reducers="rst").run_step(*"abcd")
    assert fractions == about(
        dict.fromkeys("abcd", 0) | dict.fromkeys(["coordinator", *"rst"], 1 / 4)
    )


def test_stated_rates_are_used_without_being_measured():
    scene = NetworkScene("", "abcd", "rs", stated={"r": RATE, "s": 2 * RATE}, bandwidth=8 * RATE)
    scene.rates["s"] = RATE / 100
    assert scene.run_step(*"abcd") == about({"coordinator": 0.25, "r": 0.25, "s": 0.5})
    assert {s.name: s.bandwidth for s in scene.stats.plan.shares}["s"] == 16 * RATE
    assert len(echoes(scene)) == 1  # One peer's own link, which sizes the windows.


def test_a_peer_whose_link_is_measured_to_be_slow_gets_no_share():
    scene = NetworkScene("abcd")
    scene.rates["d"] = RATE / 4
    assert "d" not in scene.run_step(*"abcd")
    assert scene.results("d") == ["abcd"]


def test_peers_on_one_machine_share_its_link_and_so_its_share():
    scene = NetworkScene("abcdef", machines=dict(zip("abcdef", "xxyyzz", strict=True)))
    fractions = scene.run_step(*"abcdef")
    # A machine carries 2 + 2s gradients, and the coordinator's 6s.
    assert fractions == about({"coordinator": 0.4} | dict.fromkeys("abcdef", 0.1))


def test_a_group_on_one_machine_measures_nothing_and_reduces_there():
    scene = NetworkScene("abcd", machines=dict.fromkeys("abcd", "x"))
    assert scene.run_step(*"abcd") == about(dict.fromkeys("abcd", 0.25))
    assert echoes(scene) == []


def test_a_reducer_that_one_peer_cannot_reach_gets_no_share_until_a_later_try_succeeds():
    scene = NetworkScene("", "abc", "rs")
    scene.blocked.add(("b", "r"))
    for _ in range(3):
        assert scene.run_step(*"abc").keys() == {"coordinator", "s"}
    (unreachable,) = scene.stats.plan.unreachable
    assert (unreachable.name, unreachable.by, unreachable.reason) == ("r", ["b"], "refused")

    scene.blocked.clear()
    assert "r" not in scene.run_step(*"abc")
    scene.wait(70)
    scene.run_step(*"abc")
    assert "r" in scene.run_step(*"abc")
    assert scene.stats.plan.unreachable == []


@pytest.mark.parametrize(("width", "warnings"), [(1, 1), (8, 0)])
def test_the_log_says_once_that_a_star_is_held_up_by_the_coordinators_link(width, warnings):
    scene = NetworkScene("", "abcdefgh")
    scene.rates["coordinator"] = width * RATE
    for _ in range(4):
        scene.run_step(*"abcdefgh", seconds=8 * GRADIENT.nbytes / RATE / width)
    assert len(scene.logged("is the bottleneck")) == warnings
    assert ("--listen" in (scene.stats.plan.bottleneck or "")) == bool(warnings)


def test_probing_holds_each_step_only_for_its_budget_and_ends_once_all_is_measured():
    names = [f"p{number:02}" for number in range(16)]
    scene, held = NetworkScene(names), []
    for _ in range(6):
        began = scene.now
        scene.run_step(*names)
        held.append(scene.now - began)
    assert BUDGET_SECONDS <= max(held) < BUDGET_SECONDS + 1
    assert held[-1] == 0
    assert all(share.bandwidth for share in scene.stats.plan.shares)


def test_a_peer_that_answers_no_probe_is_named_and_holds_the_step_for_a_while_only():
    scene = NetworkScene("", "ab", "r")
    scene.mute.add("b")
    scene.begin("a", "b")
    assert scene.stats.waiting.reason == "waiting for b to try the links to the reducers"
    scene.wait(5)
    assert scene.fractions == {"coordinator": 1}


def test_a_listener_that_nobody_reaches_is_reported_once_with_the_cure():
    scene = NetworkScene("abc")
    scene.blocked = {("a", "c"), ("b", "c")}
    for _ in range(3):
        scene.run_step(*"abc", seconds=1)
    (line,) = scene.logged("gets no share")
    assert line.text.startswith("c gets no share, as a, b can't reach it: refused. Open its port")
