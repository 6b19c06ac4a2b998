"""The time to DDP's loss, and the bytes that it takes to come near that loss."""

from collections.abc import Iterator, Sequence
from statistics import mean
from typing import NamedTuple

from benchmarks.figures import Figure
from benchmarks.pytorch.team import PEERS
from benchmarks.slow_links.jobs import Entrant, Job, Outcome
from benchmarks.slow_links.runs import UNHINDERED, Link, Runs

LINKS = Link(100), Link(10)
BATCH_SECONDS = 0.006
"""With the optimizer's time, that is about a thirtieth of DDP's exchange at 100 Mbit/s."""
SEEDS, TUNING_SEED = (1, 2, 3), 0
DDP_STEPS, LONG_STEPS = 1280, 5600
BESIDE_DDP, BESIDE_RIVALS = 25, 1.5
FEWER_BYTES, MORE_LOSS = 400, 0.03
_PER_DOUBLING = 0.09  # By so much DDP's loss falls when its steps are doubled.
_LEAST_STEPS = 360  # About so many updates are needed however large the batch is.
_LADDER = 1.3
_MOST_RUNGS = 4


def _ddp(accumulation: int, lr: float, compression: str = "fp16") -> tuple[Entrant, int]:
    steps = _LEAST_STEPS + (DDP_STEPS - _LEAST_STEPS) // accumulation
    return Entrant("ddp", lr, accumulation, compression), steps


def _local(system: str, lr: float, *cut: int, **more: object) -> tuple[Entrant, int]:
    entrant = Entrant(system, lr, 1, "int4" if system == "diloco" else "none", *cut)  # type: ignore[arg-type]
    return entrant._replace(**more), _whole_rounds(entrant, 2 * DDP_STEPS)  # type: ignore[arg-type]


def _whole_rounds(entrant: Entrant, steps: float) -> int:
    return round(steps / entrant.local_steps) * entrant.local_steps


RATES = 0.005, 0.007, 0.01, 0.014, 0.02, 0.028
CANDIDATES = {
    "DDP with accumulation": [_ddp(batches, lr) for batches in (4, 8, 16) for lr in (0.014, 0.02)],
    "DDP with PowerSGD": [
        _ddp(batches, 0.014, f"powersgd:{rank}") for batches in (1, 4, 8) for rank in (4, 12)
    ],
    "torchft's DiLoCo": [
        _local("torchft", 0.007, 128, outer=(0.7, 0.7)),
        _local("torchft", 0.007, 64, outer=(1.0, 0.7)),
        _local("torchft", 0.007, 64, 1, 28, outer=(1.0, 0.7), mixing=0.5),
        _local("torchft", 0.005, 96, 1, 28, outer=(1.0, 0.7)),
        _local("torchft", 0.007, 128, 2, 32, outer=(1.0, 0.7), mixing=0.5),
        _local("torchft", 0.005, 64, 2, 24, outer=(1.0, 0.7)),
    ],
    "gradnet": [
        *(_local("diloco", 0.007, 64, 1, 20), _local("diloco", 0.007, 64, 2, 20)),
        *(_local("diloco", 0.007, 64, 4, 16), _local("diloco", 0.007, 80, 4, 20)),
        *(_local("diloco", 0.005, 80, 4, 20), _local("diloco", 0.007, 96, 4, 20)),
    ],
}
"""Six for each, with the steps of their trial runs."""


class Finish(NamedTuple):
    entrant: Entrant
    pace: Outcome
    steps: list[float]
    """For each seed, to reach DDP's loss."""
    curve: list[tuple[int, float]]
    """Of the first seed's shortest run that reached it."""

    @property
    def seconds(self) -> float:
        return self.pace.seconds(mean(self.steps))


def finishes(runs: Runs, link: Link, names: Sequence[str] = (*CANDIDATES,)) -> dict[str, Finish]:
    """Each system runs with the candidate that was fastest on the tuning seed. DDP is first."""
    ddp = _with_best_rate(runs, Entrant("ddp"), DDP_STEPS, RATES)
    goals = {s: runs.learn(ddp, DDP_STEPS, s).losses for s in (TUNING_SEED, *SEEDS)}
    done = {"DDP": Finish(ddp, pace(runs, ddp, link), [DDP_STEPS] * len(SEEDS), goals[SEEDS[0]])}
    for name in names:
        guesses = {
            entrant: steps * 2 ** min((loss - goals[TUNING_SEED][-1][1]) / _PER_DOUBLING, 9)
            for entrant, steps in CANDIDATES[name]
            for _, loss in runs.learn(entrant, steps, TUNING_SEED).losses[-1:]
        }
        best = min(guesses, key=lambda e: pace(runs, e, link).seconds(guesses[e]))
        reached = [_reach(runs, best, guesses[best], seed, goals[seed][-1][1]) for seed in SEEDS]
        done[name] = Finish(best, pace(runs, best, link), [n for n, _ in reached], reached[0][1])
    return done


def pace(runs: Runs, entrant: Entrant, link: Link) -> Outcome:
    """With sleeps for batches, which no learning rate changes."""
    steps = 2 * _whole_rounds(entrant, 768 if entrant.local_steps > 1 else 6)
    timed = entrant._replace(lr=0.01, outer=entrant.outer and (1.0, 0.7))
    return runs.run(Job(timed, steps, batch_seconds=BATCH_SECONDS), link)[0]


def race(runs: Runs, names: Sequence[str]) -> Iterator[Figure]:
    for link in LINKS:
        done = finishes(runs, link, names)
        for name, finish in done.items():
            steps = ", ".join(f"{n:.0f}" for n in finish.steps)
            speed = done["DDP"].seconds / finish.seconds
            measured = (
                f"{finish.seconds:.0f} s, {speed:.1f}x DDP's speed: {steps} steps of "
                f"{1e3 * finish.pace.step_seconds:.1f} ms and {finish.pace.link_bytes / 1e3:.1f} kB"
            )
            figure = Figure(f"{link}, {name} ({finish.entrant})", measured)
            target = f"at least {BESIDE_DDP}x", speed >= BESIDE_DDP
            yield figure.judged(*target) if name == "gradnet" else figure
        if ours := done.pop("gradnet", None):
            rival = min(done, key=lambda name: done[name].seconds)
            lead, target_words = done[rival].seconds / ours.seconds, f"at least {BESIDE_RIVALS}x"
            work = f"{link}, beside the fastest rival, {rival}"
            yield Figure(work, f"{lead:.2f}x", target_words, lead >= BESIDE_RIVALS)


def thrift(runs: Runs) -> Iterator[Figure]:
    """Averaging at every step sends each parameter as four bytes, and has DDP's loss."""
    ddp = _with_best_rate(runs, Entrant("ddp"), LONG_STEPS, (0.007, 0.014))
    ours = Entrant("diloco", compression="int4", local_steps=56)
    ours = _with_best_rate(runs, ours, LONG_STEPS, (0.0035, 0.007))
    theirs = [runs.learn(ddp, LONG_STEPS, seed).losses[-1][1] for seed in SEEDS]
    outcomes, stats = zip(
        *(runs.run(Job(ours, LONG_STEPS, s), UNHINDERED) for s in SEEDS), strict=True
    )
    losses = [outcome.losses[-1][1] for outcome in outcomes]
    fewer = 4 * outcomes[0].parameters * PEERS * LONG_STEPS / stats[0]["bytes_received"]
    more = mean(losses) / mean(theirs) - 1
    yield Figure(f"averaging at every step ({ddp})", ", ".join(f"{x:.4f}" for x in theirs))
    yield Figure(
        f"gradnet ({ours})",
        ", ".join(f"{x:.4f}" for x in losses) + f": {more:+.1%} loss, {fewer:.0f}x fewer bytes",
        f"at least {FEWER_BYTES}x fewer within {MORE_LOSS:.0%}",
        fewer >= FEWER_BYTES and more <= MORE_LOSS,
    )


def _with_best_rate(runs: Runs, entrant: Entrant, steps: int, rates: Sequence[float]) -> Entrant:
    candidates = (entrant._replace(lr=lr) for lr in rates)
    return min(candidates, key=lambda each: runs.learn(each, steps, TUNING_SEED).losses[-1][1])


def _reach(
    runs: Runs, entrant: Entrant, guess: float, seed: int, goal: float
) -> tuple[float, list[tuple[int, float]]]:
    """The steps that a run needs to end at `goal`: between those of a run that does and one not."""
    ends: dict[bool, tuple[int, float]] = {}
    curve: list[tuple[int, float]] = []
    for _ in range(_MOST_RUNGS):
        losses = runs.learn(entrant, _whole_rounds(entrant, guess), seed).losses
        reached = losses[-1][1] <= goal
        ends[reached], curve = losses[-1], losses if reached else curve
        if len(ends) == 2:
            (few, high), (many, low) = ends[False], ends[True]
            return few * (many / few) ** ((high - goal) / (high - low)), curve
        guess *= 1 / _LADDER if reached else _LADDER
    raise RuntimeError(f"{entrant} needs far other steps than its trial run suggests")
