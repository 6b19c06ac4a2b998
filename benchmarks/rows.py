"""The networks and vectors with which averaging is timed, and their targets.

A row has default settings, and so encryption between hosts, unless it states otherwise.
"""

from typing import Literal, NamedTuple

from benchmarks.figures import KIB, MIB, size
from benchmarks.network import Firewall
from benchmarks.worker import Work

UNSHAPED = 0


class Row(NamedTuple):
    work: Work
    steps: int
    """Timed in each round."""
    target: float | None = None
    """The least speed, as a multiple of Gloo's. Behind a firewall, of the best plan's."""
    peers: tuple[int, ...] = (UNSHAPED,) * 4
    """Each one's link, in Mbit/s."""
    coordinator: int | None = None
    """Its link, if unlike the first peer's. Dedicated reducers always have the first peer's."""
    clear_text: bool = False
    listen: Literal["none", "127.0.0.1:0"] | None = None
    """The peers' setting, if any."""
    reducers: int = 0
    round_trip: float = 0
    firewall: Firewall | None = None
    """Its hosts are numbered as in `megabits`. Gloo can't run behind it."""
    gloo_steps: int | None = None
    """In place of `steps`, where Gloo is far slower."""
    rounds: int = 3
    warm_up: float = 1
    """For at least so many seconds after its first step, each system's steps aren't timed."""

    @property
    def shaped(self) -> bool:
        return self.peers[0] != UNSHAPED

    @property
    def megabits(self) -> list[int]:
        """The links of the coordinator, the peers and the dedicated reducers, in that order."""
        usual = self.peers[0]
        return [self.coordinator or usual, *self.peers, *[usual] * self.reducers]

    def __str__(self) -> str:
        work, usual = self.work, self.peers[0]
        settings = [
            self.clear_text and "clear text",
            self.listen and f"listen={self.listen}",
            work.compression != "none" and f"compression={work.compression}",
        ]
        parts = [
            f"{len(self.peers)} peers " + (f"at {usual} Mbit/s" if self.shaped else "on loopback"),
            *(f"one at {rate}" for rate in self.peers if rate != usual),
            self.coordinator and f"coordinator at {self.coordinator}",
            self.reducers and f"{self.reducers} dedicated reducers",
            self.round_trip and f"{self.round_trip * 1000:g} ms round trip",
            self.firewall and f"{len(self.firewall.dial_out_only)} only dialling out",
            self.firewall and f"{len(self.firewall.blocked_pairs)} pair blocked",
            size(work.nbytes) + (f" in {work.tensors} tensors" if work.tensors > 1 else ""),
            work.dtype != "float32" and work.dtype,
            work.weighted and "unequal weights",
            *(settings if any(settings) else ["defaults"]),
        ]
        return ", ".join(str(part) for part in parts if part)


_100M, _1G, _10G = (100,) * 4, (1000,) * 4, (10_000,) * 4


def _slow(work: Work, steps: int, target: float | None = None) -> Row:
    """At 100 Mbit/s the links set the pace, so two short rounds give a steady figure."""
    return Row(work, steps, target, _100M, rounds=2, gloo_steps=1)


_ONE_MACHINE = {
    "4mib": Row(Work(4 * MIB), 30, 1.5, warm_up=0.5),
    "100mib": Row(Work(100 * MIB), 3, 2),
    "tensors": Row(Work(4 * MIB, tensors=300, weighted=True), 30, 1, warm_up=0.5),
}

TABLES: dict[str, dict[str, Row]] = {
    "links": {
        "100m-4": _slow(Work(4 * MIB), 3, 1.05),
        "100m-8": _slow(Work(4 * MIB), 2, 0.95)._replace(peers=_100M * 2, warm_up=8),
        "1g-4": Row(Work(16 * MIB), 4, 0.9, _1G),
        "1g-4-clear": Row(Work(16 * MIB), 4, None, _1G, clear_text=True),
        "1g-8-clear": Row(Work(16 * MIB), 4, 1, _1G * 2, clear_text=True),
        "1g-bf16": Row(Work(16 * MIB, dtype="bfloat16"), 4, 1, _1G, clear_text=True),
        "10g-4": Row(Work(16 * MIB), 6, None, _10G),
        "10g-4-clear": Row(Work(16 * MIB), 6, None, _10G, clear_text=True),
    },
    "networks": {
        "blocked": _slow(Work(4 * MIB), 3, 1 / 1.15)._replace(
            firewall=Firewall(dial_out_only=(4,), blocked_pairs=((1, 2),)), warm_up=6
        ),
        "wide": _slow(Work(4 * MIB), 2, 1.35)._replace(coordinator=1000),
        "reducers": _slow(Work(4 * MIB), 2, 1.3)._replace(reducers=4),
        "slow-peer": _slow(Work(2 * MIB), 1, 1.3)._replace(peers=(100, 100, 100, 25)),
        "far": _slow(Work(MIB), 3, 1.5)._replace(peers=_100M * 2, round_trip=0.04, warm_up=20),
        "star-100m": _slow(Work(4 * MIB), 1)._replace(listen="none"),
    },
    "local": {
        "local-4kib": Row(Work(4 * KIB), 100, 3, warm_up=0.5),
        **{f"local-{name}": row for name, row in _ONE_MACHINE.items()},
        **{
            f"listen-{name}": row._replace(listen="127.0.0.1:0", target=None)
            for name, row in _ONE_MACHINE.items()
        },
    },
    "compressed": {
        "bf16": _slow(Work(4 * MIB, compression="bf16"), 2),
        "fp16": _slow(Work(4 * MIB, compression="fp16"), 2),
        "int8": _slow(Work(4 * MIB, compression="int8"), 4, 3.3),
        "topk": _slow(Work(16 * MIB, compression="topk:0.01"), 12, 15)._replace(rounds=1),
    },
}
ROWS = {name: row for table in TABLES.values() for name, row in table.items()}
