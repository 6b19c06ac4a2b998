"""DiLoCo's state: the group's weights, the outer momentum, and how a model stands to them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradnet.errors import StateError
from gradnet.tensors.layout import Array
from gradnet.torch.backward import as_floats, norms
from gradnet.torch.fragments import WHOLE, Fragment, Timetable
from gradnet.torch.outer_tuner import OuterTuner
from gradnet.torch.replica import ModelHook, Replica
from gradnet.torch.site.cuts import local
from gradnet.torch.site.ranks import Site
from gradnet.torch.staging import gradient_for
from gradnet.torch.tracked import Tracked

_REPLACED = 0.9
"""Between rounds, a tensor counts as loaded if this fraction of it has changed by any means."""
_LEAST_VALUES = 4


class AnchoredReplica(Replica):
    """An anchor is the group's value of a parameter at the last exchange."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        tracked: Tracked,
        site: Site,
        timetable: Timetable,
    ) -> None:
        super().__init__(optimizer, model, tracked, site)
        self._timetable = timetable
        self.anchors: dict[str, Tensor] = {}
        """For each parameter that is or was trained, in at least float32, and placed alike."""
        self.momenta: dict[str, Tensor] = {}
        self.sent: dict[str, Tensor] = {}
        """The fragment that is under way while training goes on, as it was handed in."""
        self.reached = 0
        """The local steps that the inner optimizer's schedulers have behind them."""
        self.tuner = OuterTuner(site)
        self.tuner.cuts = self.cuts(timetable.fragment_in(1))
        # The model's own weights and buffers, while it shows the group's.
        self._set_aside: tuple[dict[str, Tensor], dict[str, Tensor | None]] | None = None
        self._before_load: dict[str, float] | None = None  # The weights' norms before a load.
        self._resumed = False  # The anchors were loaded, so loaded weights go with them.
        for module in (model, *model.children()):
            if not isinstance(module, torch.jit.ScriptModule):
                hook = ModelHook(self._loading)
                self._hooks.append(module.register_load_state_dict_pre_hook(hook))  # type: ignore[no-untyped-call]

    def refresh(self) -> None:
        """A parameter that is replaced starts without an anchor or a momentum."""
        before = self.parameters
        super().refresh()
        self.tuner.cuts = self.cuts(self.fragment_in(1))
        kept = [
            name
            for name, anchor in self.anchors.items()
            if self.parameters.get(name) is before[name] and anchor.shape == before[name].shape
        ]
        self.anchors, self.momenta, self.sent = (
            {name: each[name] for name in kept if name in each}
            for each in (self.anchors, self.momenta, self.sent)
        )

    def fragment_in(self, step: int) -> Fragment:
        return self._timetable.fragment_in(step)

    def take_loaded(self, untouched: Fragment | None) -> dict[str, Tensor]:
        """Copies of the weights that the loop has put in the model, for `start_from`.

        Otherwise the jump would count as training. It is no jump if the loop has swapped the old
        weights back in, or if a forward pass has changed some entries, as `max_norm` does. Changes
        by other means than loading show only in a fragment that training has left `untouched`.
        """
        before, resumed = self._before_load, self._resumed
        self._before_load, self._resumed = None, False
        whole = untouched == WHOLE and not self.sent
        loaded: set[str] = set()
        if before is not None and (whole or not resumed):
            loaded = {name for name, norm in self._norms().items() if norm != before.get(name)}
        loaded = self.site.union(loaded)
        jumped = set() if whole else loaded
        if untouched:
            least = 0 if whole and loaded else _REPLACED
            jumped |= {n for n in self.anchors if self._changed(n, untouched, whole) > least}
            jumped = self.site.union(jumped)
        return {name: self._own(name).clone() for name in jumped}

    @torch.no_grad()
    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in weights.items():
            anchor = local(self.anchors[name])
            anchor.copy_(torch.where(tensor == anchor.to(tensor.dtype), anchor, tensor))
            self._own(name).copy_(tensor)
            self.sent.pop(name, None)

    def anchor(self) -> None:
        """Call before each local update."""
        for name, parameter in self.trained().items():
            trained = parameter.requires_grad or parameter.grad is not None
            if trained and name not in self.anchors:
                self._anchor(name)

    def keep_sent(self, fragment: Fragment) -> None:
        self.sent = {name: self._own(name, fragment).clone() for name in self.anchors}

    def moves(self, fragment: Fragment) -> dict[str, Tensor | None]:
        """The outer gradient, as it is or was `sent`. A parameter that hasn't moved has none."""
        moves = {}
        for name in self.sent or self.anchors:
            anchor, own = fragment.part(self.anchors[name]), self._own(name, fragment)
            moves[name] = anchor.to(own.dtype).to(anchor.dtype) - self.sent.get(name, own)
        moved = self.site.union(name for name, move in moves.items() if move.any())
        return {name: move if name in moved else None for name, move in moves.items()}

    def outer_step(
        self, fragment: Fragment, tensors: Mapping[str, Array | None], rate: float, beta: float
    ) -> None:
        """SGD with Nesterov momentum, as PyTorch defines it. It leaves the model alone."""
        for name, array in tensors.items():
            if array is None:
                continue
            whole = self.anchors[name] if name in self.anchors else self._anchor(name)
            if name not in self.momenta:
                self.momenta[name] = torch.zeros_like(whole)
            anchor, momentum = fragment.part(whole), fragment.part(self.momenta[name])
            if self.sent and name not in self.sent:  # This peer hadn't trained it yet.
                self.sent[name] = anchor.to(self.parameters[name].dtype, copy=True)
            gradient = gradient_for(anchor, array)
            momentum.mul_(beta).add_(gradient)
            anchor.add_(gradient.add_(momentum, alpha=beta), alpha=-rate)

    def merge(self, fragment: Fragment) -> None:
        """Put the way that the fragment has come since it was `sent` on top of its new anchors."""
        for name, sent in self.sent.items():
            anchor, own = fragment.part(self.anchors[name]), self._own(name, fragment)
            own.copy_(anchor + (own.to(anchor) - sent.to(anchor)))
        self.sent = {}

    def return_to_anchors(self, fragment: Fragment = WHOLE) -> None:
        self.sent, self._set_aside = {}, None
        self._show(self.anchors, fragment)

    @contextlib.contextmanager
    def showing_anchors(self, shown_already: bool) -> Iterator[None]:
        """Afterwards the model has its own values again, unless it has returned to the anchors."""
        if self._set_aside is not None:
            yield
            return
        names = () if shown_already else self.anchors
        weights = {name: self._own(name).to("cpu", copy=True) for name in names}
        self._set_aside = weights, self.buffers.copies()
        try:
            if not shown_already:
                self._show(self.anchors)
                self.buffers.show_where_fitting(self.buffers.agreed)
            yield
        finally:
            self.stop_showing_anchors()

    def stop_showing_anchors(self) -> None:
        if self._set_aside:
            (weights, buffers), self._set_aside = self._set_aside, None
            self._before_load = None if weights else self._before_load
            self._show(weights)
            self.buffers.show_where_fitting(buffers)

    @property
    def shows_anchors(self) -> bool:
        return self._set_aside is not None

    def load_outer(
        self,
        anchors: Mapping[str, Tensor],
        momenta: Mapping[str, Tensor],
        sent: Mapping[str, Tensor],
    ) -> None:
        for name, tensor in (*anchors.items(), *momenta.items()):
            if name not in self.parameters or self.parameters[name].shape != tensor.shape:
                raise StateError(f"the model has no parameter {name!r} of {tuple(tensor.shape)}")
        self.anchors, self.momenta = (
            {name: self._like(name, tensor) for name, tensor in tensors.items()}
            for tensors in (anchors, momenta)
        )
        self.sent = {name: tensor.to(self._own(name), copy=True) for name, tensor in sent.items()}
        self._resumed, self._set_aside = True, None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reached": self.reached}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check(state)
        super().load_state_dict({**state, "parameters": state["parameters"] | state["anchors"]})
        self.load_outer(state["anchors"], state["momenta"], {})
        self.tuner.load_state_dict(state["tuner"])
        self.reached = state["reached"]

    def kind(self) -> dict[str, str]:
        local_steps, fragments = self._timetable
        cut = f" in {fragments} fragments" if fragments > 1 else ""
        return super().kind() | {"the wrapper": "DiLoCo", "local_steps": f"{local_steps}{cut}"}

    def _compared_state(self) -> dict[str, Any]:
        """The inner optimizer's state is each peer's own, though a joiner starts from a donor's."""
        return {
            "build": self._build(),
            "parameters": {n: p for n, p in self.parameters.items() if n not in self.anchors},
            "buffers": self.buffers.agreed,
            "anchors": self.anchors,
            "momenta": self.momenta,
            "tuner": self.tuner.shared_state(),
        }

    def _changed(self, name: str, fragment: Fragment, whole: bool) -> float:
        """The fraction of its values that are neither as they were `sent` nor the anchor's."""
        anchor, own = fragment.part(self.anchors[name]), self._own(name, fragment)
        if torch.equal(own, expected := self.sent.get(name, anchor).to(own.dtype)):
            return 0.0
        change, size = (own - expected).abs(), expected.abs().max()
        if not whole and (own.numel() < _LEAST_VALUES or change.max() < size / 2):
            return 0.0  # Such as a decay or a clamp after each step, which is part of training.
        # An optimizer's `eval()` and `train()` leave rounding errors, perhaps on one peer.
        return int((change > 8 * torch.finfo(anchor.dtype).eps * size).sum()) / own.numel()

    def _loading(self) -> None:
        if self._before_load is None:
            self._before_load = self._norms()

    def _norms(self) -> dict[str, float]:
        values = as_floats(norms(self.parameters[name] for name in self.anchors))
        return dict(zip(self.anchors, values, strict=True))

    def _own(self, name: str, fragment: Fragment = WHOLE) -> Tensor:
        """Of the parameter's `.data`, since the loop may hold a graph on it."""
        return fragment.part(self.parameters[name].data)

    def _show(self, weights: Mapping[str, Tensor], fragment: Fragment = WHOLE) -> None:
        for name, tensor in weights.items():
            self._own(name, fragment).copy_(fragment.part(tensor))

    def _anchor(self, name: str) -> Tensor:
        self.anchors[name] = self._like(name, self._own(name))
        return self.anchors[name]

    def _like(self, name: str, values: Tensor) -> Tensor:
        parameter = self.parameters[name]
        wide = torch.promote_types(parameter.dtype, torch.float32)
        made = torch.empty_like(parameter, dtype=wide)
        local(made).copy_(local(values))
        return made
