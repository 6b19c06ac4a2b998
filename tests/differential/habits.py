"""The grammar of training loops: a seed gives a loop's habits, and the refusals that they earn."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

STEPS = 12
EVALUATION_INTERVAL = 4
JOINER = "joiner"

CURES = {
    "local clip": "max_grad_norm=",
    "synchronize before unscale": "call scaler.unscale_(optimizer) before",
    "seldom stepped scheduler": "Write its schedule in steps",
    "turns after synchronize": "To clip each one's gradient, give max_grad_norm=",
    "turns with accumulation_steps": "Call backward() several times",
}
"""For each habit that gradnet refuses, the words in which its error must name the cure."""


class Event(NamedTuple):
    """What befalls `peer` once `step` steps are done."""

    peer: str
    step: int
    how: str = ""


@dataclass(frozen=True)
class Habits:
    seed: int = 0
    founders: str = "ab"
    """Their names, of one letter each."""
    same_start: bool = True
    """All founders build the model from one seed."""
    optimizer: str = "sgd"
    turns: str = ""
    """How two optimizers take turns, if they do."""
    scheduling: str = ""
    schedule: str = "exponential"
    schedules_wrapper: bool = False
    """The scheduler is made for the wrapper, and not for the optimizer inside."""
    clipping: str = ""
    accumulation: str = ""
    zeroing: str = "after the step"
    scaler: str = ""
    overflow: Event | None = None
    buffers: tuple[str, ...] = ()
    frozen: range = range(0)
    """The steps at which one layer is frozen."""
    unused: bool = False
    """Only some batches use one of the layers."""
    hook: str = ""
    evaluation: str = ""
    absence: Event | None = None
    join: Event | None = None
    """Its `peer` is the founder that waits while the joiner starts."""
    death: Event | None = None
    resume: Event | None = None
    """Its `peer` saves. Then all founders start anew, on another coordinator."""
    overlap: bool = False
    """The gradient counts as large, so it travels on streams, during the backward pass."""

    @property
    def micro_batches(self):
        return 2 if self.accumulation else 1

    @property
    def synchronizes(self):
        return self.clipping.endswith("after synchronize")

    @property
    def refusals(self):
        """The keys of `CURES` that apply. The loop must end with one of them, if there are any."""
        applies = {
            "local clip": self.clipping == "local",
            "synchronize before unscale": self.synchronizes and self.scaler == "plain",
            "seldom stepped scheduler": self.scheduling == "tracked, seldom",
            "turns after synchronize": self.turns and self.synchronizes,
            "turns with accumulation_steps": self.turns
            and self.accumulation == "accumulation_steps",
        }
        return [cause for cause in CURES if applies[cause]]

    @property
    def steady_peers(self):
        """The founders that nothing keeps from any step."""
        if "away" in self.evaluation:
            return set()
        return set(self.founders) - {event.peer for event in (self.absence, self.death) if event}


def generate(seed):
    rng = random.Random(seed)
    habits = _with_events(_loop(seed, rng), rng)
    if habits.refusals:  # It ends within its first steps.
        return replace(habits, absence=None, join=None, death=None, resume=None)
    if habits.scheduling in ("plateau", "untracked, seldom"):
        # The script steps these at certain steps. A peer that may miss those has no one schedule.
        evaluation = "average" if habits.scheduling == "plateau" else ""
        return replace(habits, evaluation=evaluation, absence=None, join=None, death=None)
    return habits


def _loop(seed, rng):
    def pick(weights):
        return rng.choices(list(weights), list(weights.values()))[0]

    optimizer = rng.choice(
        ["sgd", "adam", "adamw", "rmsprop", "adagrad", "groups", "muon and adamw", "two", "two"]
    )
    turns = rng.choice(["in the loop's order", "by global_step"]) if optimizer == "two" else ""
    rare = 0.2 if turns else 1  # These are refused in a loop that takes turns.
    clipping = pick(
        {"": 5, "max_grad_norm": 4, "local": 0.3}
        | {"norm after synchronize": 2 * rare, "values after synchronize": rare}
    )
    needs_unscaling = clipping not in ("", "max_grad_norm")
    return Habits(
        seed=seed,
        founders=pick({"ab": 3, "abc": 1}),
        same_start=rng.random() < 0.7,
        optimizer=optimizer,
        turns=turns,
        scheduling=pick(
            {"": 2, "tracked": 4, "tracked, never stepped": 2, "untracked": 4, "by hand": 2}
            | {"by argument": 1, "plateau": 1, "tracked, seldom": 0.5, "untracked, seldom": 0.5}
        ),
        schedule=rng.choice(["exponential", "cosine", "lambda", "sequential", "one cycle"]),
        schedules_wrapper=not turns and rng.random() < 0.5,
        clipping=clipping,
        accumulation=pick({"": 4, "accumulation_steps": 2 * rare, "passes": 1, "add_weight": 1}),
        zeroing=pick({"after the step": 3, "before the pass": 2, "model": 1, "to zeros": 1}),
        scaler=pick({"": 6, "plain": 0.4 if needs_unscaling else 2, "unscaled first": 2}),
        buffers=tuple(b for b in ("constant", "counter", "statistics") if rng.random() < 0.35),
        frozen=rng.choice([range(0), range(0), range(5), range(3, 8), range(6, 2 * STEPS)]),
        unused=rng.random() < 0.3,
        hook=pick({"": 4, "moving average": 2, "clamp": 1}),
        evaluation=pick({"": 5, "average": 2, "away": 1, "average while away": 1}),
    )


def _with_events(habits, rng):
    def maybe(chance, peers, hows=("",), steps=range(1, STEPS - 1)):
        event = Event(rng.choice(peers), rng.choice(steps), rng.choice(hows))
        return event if rng.random() < chance else None

    founders = list(habits.founders)
    death = maybe(0.25, founders, ["cut off", "closes"])
    survivors = [name for name in founders if not death or name != death.peer]
    return replace(
        habits,
        death=death,
        overflow=maybe(0.7 if habits.scaler else 0, [*founders, "everyone"]),
        absence=maybe(0.25, founders),
        join=maybe(0.3, survivors, steps=range(1, STEPS // 2)),
        resume=maybe(0.25, survivors, ["all load", "one loads"], range(2, STEPS, 2)),
        overlap=rng.random() < 0.5,
    )
