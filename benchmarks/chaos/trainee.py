"""What every kind of peer shares: the task, and the report of each result that it gets."""

import logging
import time
import zlib
from collections.abc import Iterable
from ctypes import c_int
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

import gradnet
from benchmarks.chaos.runs import Setup

PEERS = ("a", "b", "c", "d")
SAMPLES = 2003  # No multiple of a batch, so that every epoch has a ragged tail.
BATCH = 16
FEATURES = 54
CLASSES = 10
MOMENTUM, DECAY = 0.9, 1e-3
_PAUSE = 0.005  # Stands for more computing, so that faults also strike between exchanges.

Rows = NDArray[np.int64]


class NodeSetup(NamedTuple):
    """What the process of a peer or a dedicated reducer is told."""

    name: str
    url: str
    """Of its relay to the coordinator."""
    options: dict[str, Any]
    """`listen`, `advertise` and `bandwidth` if it reduces, and `tls_fingerprint`."""
    port: c_int
    """In shared memory: where it listens."""

    def announce(self, url: str | None) -> None:
        if url:
            self.port.value = int(url.rpartition(":")[2])


class Report(NamedTuple):
    """A result, as one peer saw it."""

    name: str
    began: float
    """When the peer began the work that this result answers."""
    ended: float
    worked: bytes
    """How often it has computed on each sample since then, by `pack`."""
    included: bool
    resynced: bool
    step: int
    epoch: int
    """Complete epochs after this step."""
    digest: str
    model: str
    """A hash of all that must be equal on every peer, with the result applied."""
    summed: bytes
    """How often each sample is in the result, read from the result itself, by `pack`."""
    loss: float | None
    contributors: list[str]

    @property
    def kept(self) -> bool:
        """Whether it has done work, and all of that is in the result."""
        if not (self.worked and self.included):
            return False
        return bool((unpack(self.summed) >= unpack(self.worked)).all())


def pack(counts: NDArray[Any]) -> bytes:
    """Empty if all are 0, and always so short that a report fits in one write to a pipe."""
    whole = np.rint(counts).astype(np.uint8)
    if not np.allclose(counts, whole, atol=0.01):
        raise ValueError("a result holds fractions of samples, so some weight is wrong")
    return zlib.compress(whole.data, 1) if whole.any() else b""


def unpack(counts: bytes) -> NDArray[np.int64]:
    whole = zlib.decompress(counts) if counts else bytes(SAMPLES)
    return np.frombuffer(whole, np.uint8).astype(np.int64)


def own_rows(name: str) -> Rows:
    """The rows that a peer trains on if the run has no leases. No other peer has them."""
    return np.arange(PEERS.index(name), SAMPLES, len(PEERS))


class Trainee:
    def __init__(self, node: NodeSetup, setup: Setup, goal: c_int, pipe: "Connection") -> None:
        """`goal`, in shared memory, is a number of epochs with leases, and else of steps."""
        logging.getLogger("gradnet").setLevel(logging.INFO)
        self.node, self.setup, self._goal, self._pipe = node, setup, goal, pipe
        self.done = False
        rng = np.random.default_rng(0)
        self._x = rng.standard_normal((SAMPLES, FEATURES), np.float32)
        self._labels = (self._x @ rng.standard_normal((FEATURES, CLASSES))).argmax(axis=1)
        self._direction = rng.standard_normal((FEATURES + CLASSES) * setup.hidden)
        self._rng = np.random.default_rng()
        self._began, self._worked = time.monotonic(), np.zeros(SAMPLES, np.int64)
        # With `target_weight` the machines are unequal, which is what it is for.
        self._pause = _PAUSE * (1 + setup.target * PEERS.index(node.name) / 2)

    def draw(self) -> Rows:
        return self._rng.choice(own_rows(self.node.name), BATCH)

    def work_on(self, rows: Rows) -> tuple[NDArray[np.float32], Rows]:
        """Their inputs and labels."""
        np.add.at(self._worked, rows, 1)
        time.sleep(self._pause)
        return self._x[rows], self._labels[rows]

    def probe(self, gradients: Iterable[NDArray[Any]]) -> float:
        """A projection. That of a result must be the weighted mean of those of its parts."""
        return float(np.concatenate(list(gradients), axis=None) @ self._direction)

    def check(self, result: gradnet.Result, gradients: Iterable[NDArray[Any]]) -> None:
        """Raises unless an exact result agrees with the probes that its contributors reported."""
        if self.setup.codec == "none" and not result.skipped:
            error = abs(self.probe(gradients) - result.scalars["probe"])
            if not error <= 1e-4 * result.grad_norm:
                raise ValueError(f"step {result.step} is not the mean of its contributions")

    def report(
        self, result: gradnet.Result, epoch: int, shares: NDArray[Any], state: Iterable[Any]
    ) -> None:
        """`shares` is each sample's part of the result's weight, and `state` the model's arrays."""
        ended, hashed = time.monotonic(), xxhash.xxh3_64()
        for array in state:
            hashed.update(array.data)
        report = Report(
            name=self.node.name,
            began=self._began,
            ended=ended,
            worked=pack(self._worked),
            included=result.included,
            resynced=result.resynced,
            step=result.step,
            epoch=epoch,
            digest=result.digest,
            model=hashed.hexdigest(),
            summed=b"" if result.skipped else pack(shares * result.weight),
            loss=result.scalars.get("loss"),
            contributors=result.contributors,
        )
        self._pipe.send(report)  # Shorter than PIPE_BUF, so whole or not at all.
        self._began, self._worked = time.monotonic(), np.zeros_like(self._worked)
        self.done = (epoch if self.setup.leases else result.step) >= self._goal.value
