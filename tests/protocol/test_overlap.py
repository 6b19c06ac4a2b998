"""Early attempts, which begin during the backward pass and which a step adopts or drops."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.overlap import MAX_EARLY_ATTEMPTS
from gradnet.protocol.fields import Contact
from gradnet.tensors.norms import ContributionMeter
from tests.protocol.network_scene import GRADIENT, NetworkScene
from tests.protocol.scene import LARGE, Scene, layout_of

ORDER = (0,)


class Guessing:
    """Verbs for peers that send intents. Each peer numbers its messages as a real one does."""

    layout = LARGE

    def __init__(self, *names, **settings):
        self.numbers = Counter()
        super().__init__(*names, **settings)

    def intend(self, *names, **fields):
        for name in names:
            self.numbers[name] += 1
            intent = m.Intent(self.history.latest + 1, self.numbers[name], 1.0, self.layout, ORDER)
            self.say(name, replace(intent, **fields))

    def confirm(self, *names, **fields):
        for name in names:
            usual = {"layout": self.layout, "data": None, "number": self.numbers[name]}
            self.hand_in(name, **usual | fields)

    def correct(self, *names, **fields):
        """Hand in other bytes than were guessed."""
        self.numbers.update(names)
        self.confirm(*names, **fields)

    def plans(self, name):
        """For each plan that `name` got, whether it was an early attempt's."""
        return [bool(plan.order) for plan in self.got(name, m.Plan)]


class Star(Guessing, Scene):
    """The coordinator reduces."""


class Mesh(Guessing, NetworkScene):
    """Other nodes reduce. A first step has let the planner learn the network."""

    layout = GRADIENT

    def __init__(self, peers, **settings):
        super().__init__(peers, **settings)
        self.run_step(*peers)
        self.sent.clear()


def assert_clean(scene, step=1, overlapped=True):
    """The step has committed at its first attempt, and nobody is blamed for anything."""
    record, totals = scene.record(step), scene.state.run.steps.totals
    assert (record.status, record.attempts, record.overlapped) == ("completed", 1, overlapped)
    assert (totals.retries, totals.failed) == (0, 0)
    assert not any(peer.failures for peer in scene.peers.values())


# Adoption


def test_the_attempt_begins_with_the_last_intent_and_opens_no_step():
    scene = Star(*"abc")
    scene.intend("a", "b")
    assert not scene.order
    scene.intend("c")
    assert (scene.contributors, scene.order.order) == ([*"abc"], ORDER)
    assert (scene.last("a", m.Plan).number, scene.stats.pending_steps) == (1, 0)


@pytest.mark.parametrize("early_moves", range(4))
def test_a_step_adopts_the_attempt_however_far_that_has_come(early_moves):
    scene = Star(*"ab")
    moves = [lambda: scene.upload(*"ab"), scene.reduce, lambda: scene.download(*"ab")]
    scene.intend(*"ab")
    for move in moves[:early_moves]:
        move()
    scene.confirm("a")
    assert not scene.results("a")
    scene.confirm("b")
    for move in moves[early_moves:]:
        move()
    assert (scene.results("a"), scene.plans("a")) == (["ab"], [True])
    assert (scene.history.get(1).payload, scene.last("a").checksum) == (b"result", 7)
    assert scene.stats.bytes_received == 2 * LARGE.nbytes
    assert_clean(scene)


def test_a_peer_that_makes_no_guess_is_in_the_early_attempt_once_it_hands_in():
    scene = Star(*"ab")
    scene.intend("a")
    scene.correct("b", weight=3.0)
    assert scene.order.rule.factors == (0.25, 0.75)
    scene.confirm("a")
    scene.finish()
    assert_clean(scene)


def test_a_small_gradient_gets_no_early_attempt():
    scene = Star(*"ab")
    scene.intend(*"ab", layout=layout_of(w=(1,)))
    assert not scene.order


def test_intents_below_min_peers_begin_nothing():
    scene = Star(*"ab", min_peers=2)
    scene.leave("b")
    scene.intend("a")
    assert not scene.order


# Wrong guesses


def test_a_wrong_weight_costs_the_attempt_and_counts_as_no_retry():
    scene = Star(*"ab")
    scene.intend(*"ab")
    scene.finish()
    scene.confirm("a")
    scene.confirm("b", weight=3.0)
    assert (scene.results("a"), scene.order.rule.factors) == ([], (0.25, 0.75))
    scene.finish()
    assert (scene.plans("a"), scene.last("a").attempt) == ([True, False], 2)
    assert_clean(scene, overlapped=False)


def test_weights_that_are_all_wrong_alike_give_the_same_sum():
    scene = Star(*"ab")
    scene.intend(*"ab", weight=8.0)
    scene.finish()
    scene.confirm(*"ab", weight=3.0)
    assert scene.last("a").weight == 6.0
    assert_clean(scene)


def test_a_guess_is_held_to_max_peer_weight_as_its_contribution_is():
    scene = Star(*"ab", max_peer_weight=2.0)
    scene.intend("a")
    scene.intend("b", weight=9.0)
    scene.confirm("a")
    scene.confirm("b", weight=9.0)
    assert scene.plans("a") == [True]


@pytest.mark.parametrize(
    "fields",
    [{"number": 2}, {"layout": layout_of(u=None, w=(m.INLINE_BYTES,))}, {"phase": "other"}],
    ids=["number", "layout", "phase"],
)
def test_bytes_that_were_sent_for_another_contribution_are_never_committed(fields):
    scene = Star(*"ab")
    scene.layout = layout_of(u=(1,), w=(m.INLINE_BYTES,))
    scene.intend(*"ab")
    scene.finish()
    scene.confirm("a")
    scene.confirm("b", **fields)
    assert (scene.results("a"), scene.plans("a")) == ([], [True, False])
    scene.finish()
    assert_clean(scene, overlapped=False)


def test_a_correction_is_overlapped_with_the_backward_passes_of_the_others():
    scene = Star(*"ab")
    scene.intend(*"ab")
    scene.correct("a")
    assert (scene.plans("b"), scene.last("a", m.Plan).number) == ([True, True], 2)
    scene.confirm("b")
    scene.finish()
    assert_clean(scene)


@pytest.mark.parametrize("again", [Star.correct, Star.intend])
def test_a_group_whose_guesses_are_all_wrong_restarts_only_a_few_times_a_step(again):
    names = "abcdefgh"
    scene = Star(*names)
    for step in (1, 2):
        scene.intend(*names)
        again(scene, *names)
        scene.confirm(*names)
        scene.finish()
        assert scene.plans("a") == ([True] * MAX_EARLY_ATTEMPTS + [False]) * step


@pytest.mark.parametrize("fields", [{"layout": layout_of(v=(2**20,))}, {"phase": "other"}])
def test_intents_that_disagree_begin_nothing_and_cost_nobody_anything(fields):
    scene = Star(*"ab")
    scene.intend("a")
    scene.intend("b", **fields)
    assert not scene.order
    scene.correct("a", "b")
    scene.finish()
    assert_clean(scene, overlapped=False)


def test_a_refused_contribution_takes_its_intent_with_it():
    scene = Star(*"abc")
    scene.correct(*"abc")
    scene.finish()
    scene.intend(*"abc")
    scene.correct("c", layout=layout_of(v=(2**20,)))
    assert (scene.last("c", m.Refused).code, scene.contributors) == ("layout", ["a", "b"])


def test_a_skipped_step_drops_the_early_attempt():
    scene = Star(*"ab")
    scene.intend(*"ab")
    scene.confirm(*"ab", weight=0.0)
    assert (scene.last("a").skipped, scene.order) == (True, None)


# Repeated and stale intents


def test_a_repeated_or_older_intent_changes_nothing():
    scene = Star(*"ab")
    scene.intend("a", "a", "b")
    scene.intend("a", number=2)
    scene.intend("a", number=1)
    assert scene.plans("a") == [True]


@pytest.mark.parametrize("fields", [{"step": 1}, {"step": 3}, {"number": 1}])
def test_an_intent_for_another_step_or_an_earlier_contribution_is_ignored(fields):
    scene = Star(*"ab")
    scene.correct(*"ab")
    scene.finish()
    scene.intend("a")
    scene.intend("b", **fields)
    assert (scene.order, scene.members) == (None, {"a", "b"})


def test_an_intent_of_a_peer_that_has_handed_in_is_ignored():
    scene = Star(*"ab")
    scene.intend(*"ab")
    scene.confirm("a")
    scene.intend("a")
    scene.confirm("b")
    assert scene.plans("b") == [True]


def test_an_intent_of_a_peer_that_steps_do_not_wait_for_is_ignored():
    scene = Star(*"abc")
    scene.say("c", m.Away())
    scene.intend(*"abc")
    scene.confirm(*"ab")
    assert (scene.plans("a"), scene.contributors) == ([True], ["a", "b"])


def test_reports_on_a_dropped_attempt_are_not_taken_for_the_next():
    scene = Star(*"ab")
    scene.intend(*"ab")
    scene.finish()
    scene.intend("a")
    scene.say("b", m.Downloaded(1, 1, 7))
    scene.say("b", m.Interrupted(1, 1, "it was cut"))
    scene.confirm(*"ab")
    scene.reduce()
    scene.download("a")
    assert (scene.results("a"), scene.plans("a")) == ([], [True, True])


def test_repeated_reports_and_those_of_a_bystander_cost_nothing():
    scene = Star(*"abc")
    scene.say("c", m.Away())
    scene.intend(*"ab")
    scene.finish()
    for _ in range(50):
        scene.download(*"abc")
    scene.say("c", m.Interrupted(1, 1, "it has no part"))
    scene.confirm(*"ab")
    assert_clean(scene)


# Peers come and go


@pytest.mark.parametrize(
    "go",
    [Star.crash, Star.leave, lambda scene, name: scene.say(name, m.Away())],
    ids=["dies", "leaves", "goes away"],
)
@pytest.mark.parametrize("whole", [False, True], ids=["in mid-upload", "after its upload"])
def test_a_peer_that_goes_in_mid_backward_is_in_no_result(go, whole):
    scene = Star(*"abc")
    scene.intend(*"abc")
    if whole:
        scene.finish()
    go(scene, "c")
    assert (scene.contributors, scene.plans("a")) == (["a", "b"], [True, True])
    scene.confirm(*"ab")
    scene.finish()
    assert scene.results("a") == ["ab"]
    assert_clean(scene)


def test_the_attempt_begins_when_the_last_peer_without_an_intent_goes():
    scene = Star(*"abc")
    scene.intend(*"ab")
    scene.crash("c")
    assert scene.contributors == ["a", "b"]


def test_a_namesake_does_not_confirm_the_bytes_of_the_peer_that_it_replaces():
    scene = Star(*"ab")
    scene.intend(*"ab")
    scene.finish()
    scene.join("b")
    scene.confirm(*"ab")
    assert (scene.results("a"), scene.plans("b")) == ([], [False])


def test_a_peer_that_joins_in_mid_backward_is_waited_for():
    scene = Star(*"ab")
    scene.intend(*"ab")
    scene.finish()
    scene.join("c")
    scene.confirm(*"ab")
    assert not scene.results("a")
    scene.intend("c")
    scene.confirm("c")
    scene.finish()
    assert scene.results("a") == ["abc"]
    assert_clean(scene)


def test_a_peer_that_hangs_in_mid_backward_is_left_out_after_the_timeout():
    scene = Star(*"abc", timeout=2.0)
    scene.intend(*"abc")
    scene.confirm(*"ab")
    scene.wait(1.9, awaited="c")
    assert scene.contributors == [*"abc"]
    scene.wait(0.4)
    scene.finish()
    assert (scene.results("a"), scene.record(1).attempts) == (["ab"], 1)
    assert scene.logged("step 1 leaves out c: it handed in nothing for 2 s")


# Clocks


def test_no_clock_runs_against_an_upload_that_waits_for_its_backward_pass():
    scene = Star(*"ab", timeout=1.0)
    scene.intend(*"ab")
    scene.wait(5, awaited="b")
    scene.confirm(*"ab")
    scene.wait(0.9, awaited="b")
    assert scene.plans("a") == [True]
    scene.wait(0.2, awaited="b")
    assert scene.contributors == ["a"]


def test_a_remote_reducers_wait_counts_only_from_the_adoption():
    scene = Mesh("abc", timeout=1.0)
    scene.intend(*"abc")
    order = scene.last("a", m.Assign)
    progress = m.UploadProgress(2, order.attempt, 1.0, (0, 0, 0), order.contributors[1:])
    scene.say("a", progress)
    scene.confirm(*"abc")
    scene.say("a", progress)
    assert not scene.logged("stalled")
    scene.wait(1.1)
    scene.say("a", progress)
    assert scene.logged("the share of a failed: an upload broke: it stalled for 1 s")


def test_the_bytes_of_an_early_upload_are_signs_of_life():
    scene = Star(*"ab", heartbeat_timeout=1.0)
    scene.intend(*"ab")
    for _ in range(20):
        scene.receive("b", 100)
        scene.wait(0.1, silent="b", awaited="b")
    assert (scene.members, scene.stats.bytes_received) == ({"a", "b"}, 2000)


# Failures


@pytest.mark.parametrize("reason", [m.NON_FINITE, "it broke"])
def test_a_failure_of_guessed_bytes_is_held_against_nobody(reason):
    scene = Star(*"ab")
    scene.intend(*"ab")
    scene.fail("b", reason=reason)
    assert not scene.order
    scene.confirm(*"ab")
    scene.finish()
    assert scene.results("a") == ["ab"]
    assert_clean(scene, overlapped=False)


def test_a_nan_that_is_found_after_the_adoption_leaves_its_peer_out():
    scene = Star(*"ab")
    scene.intend(*"ab")
    scene.confirm(*"ab")
    scene.fail("b")
    scene.finish()
    assert (scene.results("a"), scene.stats.retries) == (["a"], 1)


@pytest.mark.parametrize("norm", [0.5, 4.0])
def test_an_attempt_that_is_whole_when_adopted_is_still_held_to_max_peer_norm(norm):
    scene = Star(*"ab", max_peer_norm=1.0)
    scene.intend(*"ab")
    meter = ContributionMeter(2, 1.0)
    meter.add([np.array([[0.5]]), np.array([[norm]])], np.array([[1.0]]))
    scene.report(m.ShareReduced(1, 1, 7, (), meter.result()), b"result")
    scene.download(*"ab")
    scene.confirm(*"ab")
    if norm < 1:
        assert_clean(scene)
    else:
        assert (scene.results("a"), scene.order.rule.scales) == ([], (1.0, 0.25))


def test_the_loss_of_a_reducer_begins_another_early_attempt_without_it():
    scene = Mesh("abc", reducers=["r"])
    scene.intend(*"abc")
    assert "r" in scene.fractions
    scene.crash("r")
    assert ("r" in scene.fractions, scene.plans("a")) == (False, [True, True])
    scene.confirm(*"abc")
    scene.reduce()
    scene.download(*"abc")
    assert_clean(scene, 2)


def test_a_result_that_is_whole_when_adopted_is_collected_for_a_bystander():
    scene = Mesh("abc")
    scene.intend(*"abc")
    scene.reduce()
    scene.download(*"abc")
    scene.join("d", from_step="latest", contact=Contact(machine="d"))
    scene.say("d", m.Away())
    scene.confirm(*"abc")
    assert (scene.results("a"), scene.collection.order) == ([], ORDER)
    scene.collect()
    assert (scene.results("d"), scene.history.get(2).payload) == (["abc"], b"result")


def test_a_download_that_was_damaged_before_the_adoption_has_the_result_collected():
    scene = Mesh("abc")
    scene.intend(*"abc")
    scene.download("c", damaged=True)
    scene.reduce()
    scene.download(*"ab")
    scene.confirm(*"abc")
    assert not scene.results("a")
    scene.collect()
    assert_clean(scene, 2)
