"""Which node gets which share, and what is measured to decide that."""

import logging

import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.planning.division import Network
from gradnet.protocol.planning.probing import BUDGET_SECONDS
from gradnet.protocol.planning.routes import Routes
from tests.protocol.network_scene import GRADIENT, RATE, NetworkScene


def about(fractions):
    """A plan gives a machine without contributors a little less than the cost model does."""
    return pytest.approx(fractions, abs=0.05)


def detours(scene):
    return {(each.peer, each.reducer): each.way for each in scene.stats.plan.detours}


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


def test_a_reducer_that_half_of_the_peers_cannot_reach_gets_no_share_until_a_later_try_succeeds():
    scene = NetworkScene("", "abcd", "rs")
    scene.blocked |= {("b", "r"), ("c", "r")}
    for _ in range(3):
        assert scene.run_step(*"abcd").keys() == {"coordinator", "s"}
    (unreachable,) = scene.stats.plan.unreachable
    assert (unreachable.name, unreachable.by, unreachable.reason) == ("r", ["b", "c"], "refused")

    scene.blocked.clear()
    assert "r" not in scene.run_step(*"abcd")
    scene.wait(70)
    scene.run_step(*"abcd")
    assert "r" in scene.run_step(*"abcd")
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


@pytest.mark.parametrize("automatic", [False, True])
def test_a_peer_behind_a_router_sums_its_share_and_only_a_chosen_port_is_warned_of(automatic):
    scene = NetworkScene("abc", automatic=automatic, blocked={("a", "c"), ("b", "c")})
    for _ in range(3):
        fractions = scene.run_step(*"abc", seconds=4)
    assert fractions["c"] == pytest.approx(fractions["a"], abs=0.01)
    assert detours(scene) == {("a", "c"): "reversed", ("b", "c"): "reversed"}
    warnings = [line.text for line in scene.log if line.level >= logging.WARNING]
    cure = "a, b can't dial c: refused. Open its port, or set advertise to an address that works"
    assert [text for text in warnings if "waiting" not in text] == ([] if automatic else [cure])


def test_a_blocked_pair_is_relayed_at_its_true_cost():
    scene = NetworkScene("abcd", blocked={("a", "b"), ("b", "a")})
    fractions = scene.run_step(*"abcd")
    # A peer's link carries 1 + 2s, and the coordinator's 4 times its own share and 2s for a and b.
    assert [fractions[name] for name in "abcd"] == pytest.approx([3 / 14] * 4, abs=0.02)
    assert detours(scene) == {("a", "b"): "relayed", ("b", "a"): "relayed"}


def test_a_way_whose_transfers_keep_breaking_makes_room_for_the_next():
    scene = NetworkScene("abcd")
    for _ in range(2):
        scene.begin(*"abcd")
        scene.interrupt("a", "b")
        assert "b" not in scene.run_step()
        scene.download(*"abcd")
        scene.wait(20)
        scene.run_step(*"abcd")
    assert "b" in scene.run_step(*"abcd")
    assert detours(scene) == {("a", "b"): "reversed"}


@pytest.mark.parametrize(
    ("names", "width", "far", "star"),
    [
        ("ab", 1, 0.001, False),
        ("ab", 3, 0.001, True),
        ("abcd", 3, 0.001, False),
        ("abcd", 10, 0.001, True),
        ("abcd", 3, 1.0, True),
    ],
)
def test_the_star_is_chosen_where_it_is_as_fast(names, width, far, star):
    scene = NetworkScene(names, stated=dict.fromkeys(names, RATE), bandwidth=8 * width * RATE)
    scene.round_trips = dict.fromkeys(names, far)
    assert (scene.run_step(*names) == {"coordinator": 1}) == star


def test_by_default_the_first_step_is_not_held_and_measuring_takes_at_most_half_of_the_time():
    scene, held = NetworkScene("abcd", automatic=True), []
    scene.rates["d"] = RATE / 4
    scene.answer_probes()
    for _ in range(12):
        began = scene.now
        fractions = scene.run_step(*"abcd", seconds=0.4)
        held.append(scene.now - began - 0.4)
    assert held[0] == pytest.approx(0)
    assert all(sum(held[: step + 1]) < 0.4 * step + 0.3 for step in range(12))
    assert "d" not in fractions


def test_peers_that_listen_by_default_beside_the_coordinator_are_not_probed(monkeypatch):
    monkeypatch.setattr("gradnet.protocol.planning.planner.LARGE_GRADIENT_BYTES", 2**30)
    scene = NetworkScene("abcd", automatic=True, machines=dict.fromkeys("abcd", "coordinator"))
    for _ in range(2):
        assert scene.run_step(*"abcd", seconds=1) == {"coordinator": 1}
    assert not any(scene.got(name, m.Probe) for name in "abcd")


def test_a_plan_is_kept_until_its_contributors_change(monkeypatch):
    scene = NetworkScene("abcd")
    scene.begin(*"abcd")
    shares = scene.plan.shares
    scene.run_step()
    scene.download(*"abcd")
    with monkeypatch.context() as patch:
        patch.delattr(Routes, "usable")
        patch.delattr(Network, "divide")
        scene.begin(*"abcd")
    assert scene.plan.shares is shares
    scene.crash("d")
    assert scene.fractions.keys() == {"coordinator", *"abc"}


def test_in_a_crowd_only_some_peers_reduce():
    names = [f"p{number:03}" for number in range(200)]
    scene = NetworkScene(names, stated=dict.fromkeys(names, RATE), bandwidth=8 * RATE)
    assert len(scene.run_step(*names)) == 1 + 20
    routes = [
        route for name in names for probe in scene.got(name, m.Probe) for route in probe.routes
    ]
    assert len(routes) <= 21 * len(names)
