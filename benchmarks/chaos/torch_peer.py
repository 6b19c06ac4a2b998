"""A peer that trains a two-layer network with `DistributedOptimizer` or `DiLoCo`."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import gradnet
from benchmarks.chaos.trainee import BATCH, CLASSES, DECAY, FEATURES, MOMENTUM, SAMPLES, Trainee
from gradnet.torch import DiLoCo, DistributedOptimizer, LeaseSampler
from gradnet.torch.session import Work

LOCAL_STEPS = 3
_BACKWARD_SECONDS = 0.005
_LAYERS = ("layers.0.weight", "layers.2.weight")


class Model(nn.Module):
    running_mean: Tensor

    def __init__(self, hidden: int) -> None:
        super().__init__()
        torch.seed()  # Equal weights have to come from the group.
        self.layers = nn.Sequential(
            nn.Linear(FEATURES, hidden, bias=False),
            nn.ReLU(),
            nn.Linear(hidden, CLASSES, bias=False),
        )
        self.marks = nn.Parameter(torch.zeros(SAMPLES))
        """A batch's gradient marks its samples, so the wrapper adds up those that it uses."""
        self.register_buffer("running_mean", torch.zeros(SAMPLES, dtype=torch.float64))
        """Each sample's part in the results so far. A buffer of this name takes the peers' mean."""


def train(trainee: Trainee) -> None:
    node, setup = trainee.node, trainee.setup
    model, local = Model(setup.hidden), setup.trainer == "diloco"
    layers = {"params": model.layers.parameters(), "weight_decay": DECAY}
    marks = {"params": [model.marks], "lr": float(BATCH), "momentum": 0.0}
    # DiLoCo has its momentum in the outer optimizer.
    inner = torch.optim.SGD([layers, marks], setup.learning_rate, 0.0 if local else MOMENTUM)
    wrap = partial(DiLoCo, local_steps=LOCAL_STEPS) if local else DistributedOptimizer
    with wrap(inner, model, node.url, name=node.name, **node.options) as optimizer:
        if not local:  # So that faults also strike while the last layer's gradient is under way.
            model.get_parameter(_LAYERS[0]).register_hook(lambda _: time.sleep(_BACKWARD_SECONDS))  # type: ignore[no-untyped-call]
        tap = _Tap(trainee, model, optimizer)
        sampler = LeaseSampler(optimizer, SAMPLES, BATCH)
        while not trainee.done:
            for batch in sampler if setup.leases else [trainee.draw().tolist()]:
                tap.report()  # The sampler applies the steps for which this peer has no samples.
                rows = np.array(batch)
                x, labels = map(torch.from_numpy, trainee.work_on(rows))
                loss = nn.functional.cross_entropy(model.layers(x), labels)
                loss.backward()  # type: ignore[no-untyped-call]
                counts = torch.bincount(torch.from_numpy(rows), minlength=SAMPLES)
                model.marks.grad = counts / (BATCH if local else len(rows))
                optimizer.step(weight=len(rows), scalars={"loss": loss})
                optimizer.zero_grad()
                tap.report()
            tap.report()


class _Tap:
    """Watches the results on their way to an optimizer, which shows its caller none of them."""

    def __init__(self, trainee: Trainee, model: Model, optimizer: Any) -> None:
        self._trainee, self._model, self._optimizer = trainee, model, optimizer
        self._unreported: tuple[gradnet.Result, Tensor] | None = None
        session = optimizer._session
        self._exchange, self._missed = session.exchange, session.missed
        session.exchange, session.missed = self.exchange, self.missed
        trainee.node.announce(session.peer.listen_url)

    def exchange(
        self, tensors: Mapping[str, Tensor | None], note: dict[str, Any], turn: int, work: Work
    ) -> Any:
        """Move the marks from the gradients to the buffer, which no codec touches."""
        self.report()
        gradients, before = dict(tensors), self._model.running_mean.clone()
        if (marks := gradients.pop("marks", None)) is not None:
            self._model.running_mean += marks.double() / marks.double().sum()
            layers = (torch.as_tensor(gradients[name]).numpy() for name in _LAYERS)
            work.scalars["probe"] = self._trainee.probe(layers)
        return self._noted(self._exchange(gradients, note, turn, work), before)

    def missed(self) -> Iterator[Any]:
        self.report()
        before = self._model.running_mean.clone()
        for update in self._missed():
            yield self._noted(update, before)
            self.report()
            before = self._model.running_mean.clone()

    def report(self) -> None:
        """Call once the last result has been applied, and before anything else is."""
        if self._unreported:
            (result, shares), self._unreported = self._unreported, None
            saved = self._optimizer.state_dict()
            # Under DiLoCo, the outer optimizer's state is all that there is.
            momenta = saved["gradnet"].get("momenta") or {
                place: slots["momentum_buffer"] for place, slots in saved["state"].items()
            }
            state = [*self._model.state_dict().values(), *(momenta[k] for k in sorted(momenta))]
            arrays = (tensor.numpy() for tensor in state)
            self._trainee.report(result, self._optimizer.epoch, shares.numpy(), arrays)

    def _noted(self, update: Any, before: Tensor) -> Any:
        self._trainee.check(update.result, (update.tensors[name] for name in _LAYERS))
        self._unreported = update.result, self._model.running_mean - before
        return update
