"""What `--state-dir` adds to the time of a step."""

import tempfile
from collections.abc import Iterator

from benchmarks.figures import KIB, MIB, Figure, milliseconds, size
from benchmarks.groups import coordinator, gradnet_group, take_turns
from benchmarks.network import LOOPBACK
from benchmarks.worker import Work

ROUNDS = 21
_HOSTS = [LOOPBACK] * 4


def journal() -> Iterator[Figure]:
    for nbytes, steps, most in ((4 * MIB, 15, 1.1), (4 * KIB, 100, None)):
        with (
            tempfile.TemporaryDirectory() as folder,
            coordinator(LOOPBACK) as plain,
            coordinator(LOOPBACK, f"--state-dir={folder}") as journaling,
            gradnet_group(plain.url, _HOSTS, Work(nbytes)) as first,
            gradnet_group(journaling.url, _HOSTS, Work(nbytes)) as second,
        ):
            turns = take_turns(first, second, steps, ROUNDS)
        figure = Figure(
            f"a step with a journal, loopback, {size(nbytes)}",
            f"{milliseconds(turns.second)}, without {milliseconds(turns.first)}: "
            f"{turns.ratio:.2f}x the time {turns.spread}",
        )
        yield figure.judged(f"at most {most:g}x", turns.ratio <= most) if most else figure
