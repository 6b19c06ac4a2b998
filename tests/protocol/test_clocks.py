"""How long one peer may keep a step waiting, and how the wait is told."""

from gradnet.protocol import messages as m
from gradnet.settings.timing import MIN_RATE
from tests.protocol.scene import Scene


def uploading(*names, **settings):
    scene = Scene(*names, timeout=2, **settings)
    scene.hand_in_large(*names)
    return scene


def trickle(scene, name, rate, seconds):
    """`name` uploads `rate` bytes a second, and is silent otherwise."""
    for _ in range(seconds):
        scene.receive(name, rate)
        scene.wait(1, awaited=name, silent=name)


def test_no_clock_runs_until_the_first_contribution_opens_the_step():
    scene = Scene("a", "b", timeout=1)
    scene.wait(10)
    assert scene.stats.total_steps == 0
    scene.hand_in("a")
    scene.wait(0.8)
    scene.hand_in("b")
    assert scene.results("a") == ["ab"]


def test_a_peer_that_hands_in_nothing_for_the_timeout_is_left_out_and_told():
    scene = Scene("a", "b", timeout=2)
    scene.hand_in("a")
    scene.wait(1.9)
    assert scene.results("a") == []

    scene.wait(0.3)
    assert scene.results("a") == scene.results("b") == ["a"]
    assert "handed in nothing for 2 s" in scene.record(1).peers["b"].reason
    assert any("leaves out b" in notice.text for notice in scene.got("b", m.Notice))


def test_a_frozen_peer_costs_one_wait_and_is_awaited_again_once_caught_up():
    scene = Scene("a", "b", timeout=1)
    scene.hand_in("a")
    scene.wait(1.2)
    scene.steps(2, "a")
    assert (scene.stats.committed_steps, scene.stats.failed_steps) == (3, 1)

    scene.say("b", m.CaughtUp(3))
    scene.hand_in("a", "b")
    assert scene.results("a") == ["a", "a", "a", "ab"]


def test_catching_up_to_before_the_step_it_was_left_out_of_earns_no_wait():
    scene = Scene("a", "b", timeout=1)
    scene.hand_in("a")
    scene.wait(1.2)
    scene.say("b", m.CaughtUp(0))
    scene.hand_in("a")
    assert scene.results("a") == ["a", "a"]


def test_the_timeout_never_takes_a_step_below_min_peers():
    scene = Scene(*"abc", min_peers=2, timeout=1)
    scene.hand_in("a")
    scene.wait(10)
    assert scene.stats.waiting.peers == ["b", "c"]

    scene.hand_in("b")
    scene.wait(0.1)
    assert scene.results("a") == ["ab"]


def test_a_peer_that_joins_an_open_step_gets_a_timeout_of_its_own():
    scene = Scene("a", "b", timeout=2)
    scene.hand_in("a")
    scene.wait(1.5)
    scene.join("c")
    scene.wait(1.5)
    scene.hand_in("c")
    assert scene.results("a") == ["ac"]


def test_a_slow_upload_may_take_many_timeouts_and_its_bytes_count_as_life():
    scene = uploading("a", "b")
    trickle(scene, "b", MIN_RATE, seconds=20)
    scene.finish()
    assert scene.results("a") == ["ab"]


def test_an_upload_below_the_minimum_rate_is_left_out_and_the_others_send_again():
    scene = uploading("a", "b")
    trickle(scene, "b", MIN_RATE // 10, seconds=3)
    scene.finish()
    assert scene.results("b") == ["a"]
    assert "upload stalled" in scene.record(1).peers["b"].reason


def test_a_fast_start_buys_no_time_to_stall_later():
    scene = uploading("a", "b")
    scene.wait(0.5, awaited="b")
    scene.receive("b", 50 * MIN_RATE)
    scene.wait(2.2, awaited="b")
    assert scene.contributors == ["a"]


def test_time_held_up_by_flow_control_or_a_retry_does_not_count():
    scene = uploading(*"abc")
    trickle(scene, "c", MIN_RATE, seconds=10)
    scene.crash("c")
    scene.wait(1.5, awaited="ab")
    scene.finish()
    assert scene.results("a") == ["ab"]


def test_time_spent_computing_does_not_count_against_the_upload():
    scene = Scene("a", "b", timeout=2)
    scene.hand_in_large("a")
    scene.wait(1.8)
    scene.hand_in_large("b")
    scene.wait(1.8, awaited="b")
    scene.finish()
    assert scene.results("a") == ["ab"]


def test_a_stalled_upload_is_kept_when_the_step_needs_it_for_min_peers():
    scene = uploading("a", "b", min_peers=2)
    scene.wait(10, awaited="b")
    assert scene.stats.waiting.reason == "waiting for b to upload"
    scene.finish()
    assert scene.results("a") == ["ab"]


def test_a_stalled_peer_gets_another_chance_when_the_others_are_lost():
    scene = uploading("a", "b")
    scene.wait(2.2, awaited="b")
    scene.crash("a")
    scene.finish()
    assert scene.results("b") == ["b"]

    scene.join("c", from_step="latest")
    scene.hand_in_large("c")
    assert scene.stats.waiting.reason == "waiting for b to hand in"


def test_a_second_chance_at_an_upload_comes_with_a_fresh_clock():
    scene = uploading("a", "b")
    scene.wait(2.2, awaited="b")
    scene.crash("a")
    scene.join("c")
    scene.hand_in_large("c")
    scene.wait(1, awaited="b")
    scene.finish()
    assert scene.results("b") == ["b"]


def test_a_stalled_download_costs_one_wait_and_its_contribution_still_counts():
    scene = uploading("a", "b")
    scene.reduce()
    scene.download("a")
    scene.wait(1.9)
    assert scene.stats.waiting.reason == "waiting for b to download the result"

    scene.wait(0.3)
    scene.hand_in_large("a")
    scene.finish()
    assert scene.results("a") == ["ab", "a"]


def test_a_download_that_ends_after_it_was_given_up_on_gets_its_peer_awaited_again():
    scene = uploading("a", "b")
    scene.reduce()
    scene.download("a")
    scene.wait(2.2)
    scene.say("b", m.Downloaded(1, 1, 7))
    scene.hand_in_large("a")
    assert scene.stats.waiting.reason == "waiting for b to hand in"


def test_a_slow_download_may_take_many_timeouts():
    scene = uploading("a")
    scene.reduce()
    for _ in range(10):
        scene.wait(1)
        scene.say("a", m.Heartbeat(downloaded=MIN_RATE))
    assert scene.results("a") == []
    scene.download("a")
    assert scene.results("a") == ["a"]


def test_a_wait_is_announced_ever_more_rarely_and_turns_into_a_warning():
    scene = Scene("a", "b")
    scene.hand_in("a")
    scene.wait(20)
    assert [(notice.text, notice.warning) for notice in scene.got("a", m.Notice)] == [
        (f"step 1, after {seconds} s: waiting for b to hand in", seconds >= 8)
        for seconds in (2, 4, 8, 16)
    ]
    assert len(scene.logged("waiting for b")) == 4


def test_an_uploads_last_bytes_wind_back_the_clock_of_its_pause():
    scene = Scene("a", "b", timeout=10, heartbeat_timeout=20)
    scene.hand_in_large("a", "b")
    scene.upload("a")
    scene.wait(9, awaited=["b"])
    scene.upload("b")
    scene.reduce()
    scene.download("a")
    scene.wait(9)
    assert scene.stats.waiting.reason == "waiting for b to download the result"


def test_an_upload_that_broke_is_not_left_out_with_one_that_stalls():
    scene = Scene("a", "b", "c", timeout=2, heartbeat_timeout=20)
    scene.hand_in_large("a", "b", "c")
    scene.upload("c")
    scene.wait(0.3, awaited=["b"])
    scene.say("a", m.Interrupted(1, 1, "the connection closed"))
    scene.wait(2.1, awaited=["a", "b"])
    assert [line.peer for line in scene.log if line.kind == "left_out"] == ["b"]
