"""The settings in which averaging a vector is timed against Gloo, with their targets."""

from typing import NamedTuple

from benchmarks.figures import KIB, MIB, size
from benchmarks.worker import Work

UNSHAPED = 0


class Row(NamedTuple):
    work: Work
    steps: int
    """Timed in each round."""
    target: float | None = None
    """The least speed, as a multiple of Gloo's."""
    peers: tuple[int, ...] = (UNSHAPED,) * 4
    """Each one's link, in Mbit/s."""
    coordinator: int | None = None
    """Its link, if unlike the first peer's. Dedicated reducers always have the first peer's."""
    listening: int | None = None
    """How many peers listen, if not all."""
    reducers: int = 0
    round_trip: float = 0
    gloo_steps: int | None = None
    """In place of `steps`, where Gloo is far slower."""
    tls: bool = False
    """Time gradnet with TLS against gradnet without, and leave Gloo out."""

    @property
    def shaped(self) -> bool:
        return self.peers[0] != UNSHAPED

    @property
    def listeners(self) -> int:
        return len(self.peers) if self.listening is None else self.listening

    @property
    def megabits(self) -> list[int]:
        """The links of the coordinator, the peers and the dedicated reducers, in that order."""
        usual = self.peers[0]
        return [self.coordinator or usual, *self.peers, *[usual] * self.reducers]

    def __str__(self) -> str:
        work, usual = self.work, self.peers[0]
        parts = [
            f"{len(self.peers)} peers " + (f"at {usual} Mbit/s" if self.shaped else "on loopback"),
            *(f"one at {rate}" for rate in self.peers if rate != usual),
            self.coordinator and f"coordinator at {self.coordinator}",
            f"{self.listeners or 'none'} listening",
            self.reducers and f"{self.reducers} dedicated reducers",
            self.round_trip and f"{self.round_trip * 1000:g} ms round trip",
            size(work.nbytes) + (f" in {work.tensors} tensors" if work.tensors > 1 else ""),
            work.weighted and "unequal weights",
            work.compression != "none" and work.compression,
            self.tls and "TLS",
        ]
        return ", ".join(str(part) for part in parts if part)


_SLOW, _FAST = (100,) * 4, (1000,) * 4


def _compressed(compression: str, steps: int, target: float | None = None) -> Row:
    return Row(Work(16 * MIB, compression=compression), steps, target, _SLOW, gloo_steps=1)


TABLES: dict[str, dict[str, Row]] = {
    "shaped": {
        "star-wide-100m": Row(Work(4 * MIB), 4, 1.35, _SLOW, coordinator=1000, listening=0),
        "star-wide-1g": Row(Work(16 * MIB), 8, 1.25, _FAST, coordinator=10_000, listening=0),
        "star-100m": Row(Work(4 * MIB), 2, None, _SLOW, listening=0),
    },
    "sharded": {
        "1g-4": Row(Work(16 * MIB), 8, 0.95, _FAST),
        "1g-8": Row(Work(16 * MIB), 6, 0.95, _FAST * 2),
        "100m-4": Row(Work(4 * MIB), 4, 0.95, _SLOW),
        "100m-8": Row(Work(4 * MIB), 4, 0.95, _SLOW * 2),
        "reducers": Row(Work(4 * MIB), 4, 1.3, _SLOW, reducers=4),
        "slow-peer": Row(Work(4 * MIB), 2, 1.3, (100, 100, 100, 25)),
        "far": Row(Work(MIB), 6, 1.5, _SLOW * 2, round_trip=0.04),
        "wide": Row(Work(4 * MIB), 4, None, _SLOW, coordinator=1000),
        "mixed": Row(Work(4 * MIB), 4, None, _SLOW, listening=2),
    },
    "loopback": {
        "star-4kib": Row(Work(4 * KIB), 300, 3, listening=0),
        "star-4mib": Row(Work(4 * MIB), 30, listening=0),
        "star-tensors": Row(Work(4 * MIB, tensors=300, weighted=True), 30, listening=0),
        "star-100mib": Row(Work(100 * MIB), 4, 1 / 2.5, listening=0),
        "loop-4mib": Row(Work(4 * MIB), 30),
        "loop-100mib": Row(Work(100 * MIB), 4, 1 / 1.3),
    },
    "compressed": {
        "bf16": _compressed("bf16", 2),
        "fp16": _compressed("fp16", 2),
        "int8": _compressed("int8", 4, 3.3),
        "topk": _compressed("topk:0.01", 12, 15),
    },
}
TABLES["tls"] = {
    f"tls-{name}": TABLES[table][name]._replace(target=None, tls=True)
    for table, name in (("sharded", "100m-4"), ("sharded", "1g-4"), ("loopback", "loop-100mib"))
}
ROWS = {name: row for table in TABLES.values() for name, row in table.items()}
