"""The share of the time in which peers compute, where a full exchange lasts as long as 30 steps."""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.slow_links.jobs import Entrant, Job
from benchmarks.slow_links.runs import Link, Runs

MODELS = {Link(100): (256, 4), Link(10): (128, 1)}
"""The width and the layers. Either exchange takes long enough for its steps to be timed well."""
EXCHANGE_STEPS, TARGET = 30, 0.95
STOPPING = Entrant("diloco", local_steps=96)
STREAMING = STOPPING._replace(fragments=4, overlap=16)
_ROUNDS = 4


def busy(runs: Runs) -> Iterator[Figure]:
    for link, (width, layers) in MODELS.items():
        job = Job(Entrant("gradnet"), 12, 0, 0.0, width, layers, light=True)
        idle, bare = (runs.run(j, link)[0] for j in (job, job._replace(entrant=Entrant("alone"))))
        exchange = idle.step_seconds - bare.step_seconds
        job = job._replace(batch_seconds=round(exchange / EXCHANGE_STEPS - bare.step_seconds, 4))
        alone = runs.run(job._replace(entrant=Entrant("alone"), steps=100), link)[0].step_seconds
        size = f"{4 * idle.parameters / 2**20:.1f} MiB"
        yield Figure(
            f"{link}, {size}", f"an exchange {exchange:.2f} s, a step {1e3 * alone:.0f} ms"
        )
        averaging, stats = runs.run(job, link)
        yield Figure(f"{link}, averaging at every step", f"{alone / averaging.step_seconds:.1%}")
        advised = Entrant("diloco", **{k: v for k, v in stats["tuning"].items() if k != "text"})
        for name, entrant in ("DiLoCo", STOPPING), ("streaming", STREAMING), ("advised", advised):
            steps = _ROUNDS * entrant.local_steps * -(-STOPPING.local_steps // entrant.local_steps)
            outcome, stats = runs.run(job._replace(entrant=entrant, steps=steps), link)
            share, told = alone / outcome.step_seconds, stats["compute_share"]
            figure = Figure(f"{link}, {name} ({entrant})", f"{share:.1%}; /stats says {told:.1%}")
            target = f"at least {TARGET:.0%}", share >= TARGET
            yield figure.judged(*target) if entrant is STREAMING else figure
