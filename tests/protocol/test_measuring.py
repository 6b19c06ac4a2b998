"""Plans where a link is hard to measure, or doesn't stay as it was."""

import pytest

from gradnet.protocol.fields import Contact
from tests.protocol.network_scene import GRADIENT, RATE, NetworkScene


def test_reducers_on_the_coordinators_machine_add_no_link():
    scene = NetworkScene("abcd", reducers="rs", machines=dict.fromkeys("rs", "coordinator"))
    fractions = scene.run_step(*"abcd")
    assert fractions["r"] + fractions["s"] == pytest.approx(1 / 3, abs=0.05)
    assert "coordinator" not in fractions


def test_a_narrow_coordinator_does_not_narrow_the_windows_to_other_reducers():
    scene = NetworkScene("", "abcd", "rst")
    scene.rates["coordinator"], scene.round_trip = RATE / 100, 0.02
    scene.run_step(*"abcd")
    scene.begin(*"abcd")
    assert sum(share.window for share in scene.plan.shares) >= RATE * scene.round_trip


@pytest.mark.parametrize("without_upgrade", ["a", "abcd"])
def test_a_narrow_coordinator_gets_little_though_peers_reach_it_only_by_http(without_upgrade):
    scene = NetworkScene("abcd")
    scene.rates["coordinator"] = RATE / 20
    scene.blocked = {(name, "coordinator") for name in without_upgrade}
    assert scene.run_step(*"abcd").get("coordinator", 0) < 0.03


def test_all_links_get_measured_though_figures_expire_between_two_steps():
    scene = NetworkScene("abcdefgh", timeout=10_000, heartbeat_timeout=3000)
    scene.rates["h"], scene.round_trip = RATE / 10, 0.05
    for _ in range(4):
        fractions = scene.run_step(*"abcdefgh")
        scene.now += 700
    assert "h" not in fractions


def test_late_steps_widen_the_windows_and_then_have_the_links_measured_again():
    scene = NetworkScene("abcd", reducers="r")
    scene.run_step(*"abcd")
    scene.rates["r"], windows = RATE / 10, []
    for _ in range(3):
        scene.begin(*"abcd")
        assert scene.fractions["r"] > 0.2
        windows.append(sum(share.window for share in scene.plan.shares))
        scene.wait(10)
        scene.reduce()
        scene.download(*"abcd")
    assert windows[1] > 1.5 * windows[0]
    assert windows[2] == windows[0]  # As the wider ones were no faster.
    assert scene.run_step(*"abcd")["r"] < 0.05
    assert len(scene.logged("measuring again")) == 1


def test_windows_go_on_growing_while_that_makes_late_steps_faster():
    scene, windows = NetworkScene("abcd", reducers="r"), []
    scene.run_step(*"abcd")
    for seconds in (16, 8, 4):
        scene.begin(*"abcd")
        windows.append(sum(share.window for share in scene.plan.shares))
        scene.wait(seconds)
        scene.reduce()
        scene.download(*"abcd")
    assert windows[2] > 1.5 * windows[1] > 2.25 * windows[0]


def test_a_reducer_that_keeps_coming_back_holds_a_step_for_a_bounded_time():
    scene = NetworkScene("", "ab")
    for turn in range(20):
        scene.join("r", dedicated_reducer=True, contact=Contact(("0.0.0.0", 1)))
        if not turn:
            scene.hand_in(*"ab", layout=GRADIENT, data=None)
        scene.wait(0.5)
    assert scene.fractions == {"coordinator": 1}


def test_a_reducer_is_replaced_by_a_namesake_at_its_address_and_not_by_its_own_late_hello():
    scene = NetworkScene("", "ab", "r")
    hello, first = scene.hellos["r"], scene.channels["r"]
    scene.connect("r")
    scene.say("r", hello)
    second = scene.channels["r"]
    scene.join("r", dedicated_reducer=True, contact=hello.contact)
    assert [scene.sent[key][-1].code for key in (first, second)] == ["retry", "replaced"]
