"""A peer that trains a two-layer network on leased samples, and reports every result it gets."""

import ctypes
import logging
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

import gradnet
from benchmarks.chaos.seat import Seat

SAMPLES = 2003  # No multiple of a batch, so that every epoch has a ragged tail.
BATCH = 16
FEATURES = 54
CLASSES = 10
_PAUSE = 0.005  # Stands for more computing, so that faults also strike between exchanges.

Arrays = dict[str, NDArray[np.float32]]


class Report(NamedTuple):
    """A result, as one peer saw it."""

    name: str
    began: float
    """When the peer began the work that this result answers."""
    ended: float
    offered: int
    """How many samples it handed in; none for a result from `missed()`."""
    included: bool
    resynced: bool
    step: int
    epoch: int
    """Complete epochs after this step."""
    digest: str
    model: str
    """A hash of the weights and their momentum, with the result applied."""
    samples: list[int]
    """Those in the result, read from the gradient itself. One that counts twice is here twice."""
    loss: float | None


class Model:
    def __init__(self, hidden: int) -> None:
        rng = np.random.default_rng()  # No seed: equal weights have to come from the group.
        shapes = {"inner": (FEATURES, hidden), "outer": (hidden, CLASSES)}
        self._state: Arrays = {}
        for name, shape in shapes.items():
            self._state[name] = rng.standard_normal(shape, np.float32) / shape[0] ** 0.5
            self._state[f"{name} momentum"] = np.zeros(shape, np.float32)

    def state_dict(self) -> Arrays:
        return self._state

    def load_state_dict(self, state: Arrays) -> None:
        self._state = {name: state[name].copy() for name in self._state}

    def gradients(self, x: Any, labels: Any) -> tuple[Arrays, float]:
        """Those of the mean cross-entropy, and that loss."""
        inner, outer = self._state["inner"], self._state["outer"]
        hidden = np.maximum(x @ inner, 0)
        logits = hidden @ outer
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        error = (np.exp(logits) - np.eye(CLASSES, dtype=np.float32)[labels]) / len(x)
        gradients = {"inner": x.T @ (error @ outer.T * (hidden > 0)), "outer": hidden.T @ error}
        return gradients, -float(logits[np.arange(len(x)), labels].mean())

    def update(self, gradients: Arrays) -> None:
        for name in ("inner", "outer"):
            weights, momentum = self._state[name], self._state[f"{name} momentum"]
            momentum *= 0.9
            momentum += gradients[name] + 1e-3 * weights
            weights -= 0.005 * momentum

    def hash(self) -> str:
        hashed = xxhash.xxh3_64()
        for array in self._state.values():
            hashed.update(array.data)
        return hashed.hexdigest()


def gradient_bytes(hidden: int) -> int:
    return 4 * ((FEATURES + CLASSES) * hidden + SAMPLES)


def train(seat: Seat, hidden: int, epochs: ctypes.c_int, reports: "Connection") -> None:
    """Train until `epochs`, a number in shared memory, are complete."""
    logging.getLogger("gradnet").setLevel(logging.INFO)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((SAMPLES, FEATURES), np.float32)
    labels = (x @ rng.standard_normal((FEATURES, CLASSES))).argmax(axis=1)
    model = Model(hidden)

    def apply(result: gradnet.Result, offered: int) -> None:
        ended, samples = time.monotonic(), []
        if not result.skipped:
            model.update(result.gradients)
            counts = np.rint(result.gradients["seen"] * result.weight).astype(int)
            samples = np.repeat(np.arange(SAMPLES), counts).tolist()
        report = Report(
            *(seat.name, began, ended, offered, result.included, result.resynced, result.step),
            *(peer.epoch, result.digest, model.hash(), samples, result.scalars.get("loss")),
        )
        reports.send(report)  # Shorter than PIPE_BUF, so whole or not at all.

    with gradnet.connect(seat.url, name=seat.name, state=model, **seat.options) as peer:
        if peer.listen_url:
            seat.announce(peer.listen_url)
        while peer.epoch < epochs.value:
            began = time.monotonic()
            if lease := peer.lease(SAMPLES, BATCH):
                rows = lease.indices
                gradients, loss = model.gradients(x[rows], labels[rows])
                seen = (np.bincount(rows, minlength=SAMPLES) / len(rows)).astype(np.float32)
                time.sleep(_PAUSE)
                result = peer.aggregate(
                    gradients | {"seen": seen},
                    weight=len(rows),
                    leases=[lease],
                    scalars={"loss": loss},
                )
            else:
                result = peer.aggregate(None, weight=0)
            apply(result, len(lease))
            for result in peer.missed():
                apply(result, 0)
