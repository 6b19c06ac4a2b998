"""Sends gradients while the backward pass is still running.

What `step` will hand in is a guess, made from what the loop did the last time: how often each
parameter gets a gradient, the weight, and the loss scale. The peer checks every byte against the
real gradient (`peer/early.py`). So nothing here can change a result, and a wrong guess costs time.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradnet.peer.early import EarlyGradient
from gradnet.protocol.messages import INLINE_BYTES
from gradnet.tensors.layout import Layout, TensorSpec
from gradnet.torch.accumulation import WeightedSums
from gradnet.torch.replica import Replica
from gradnet.torch.session import Session

_BUCKETS = 64  # Gradients are passed on in about so many lots.
_LONGEST_REST = 64
COMPUTING_FRACTION = 0.2
"""A backward pass computes on the CPU if its thread runs for more than this part of its time."""


class HandedIn(NamedTuple):
    """The form of a contribution."""

    layout: Layout
    phase: str
    accumulated: bool
    """It is a weighted mean over calls of `step`, and not `.grad` itself."""


class _Parameter(NamedTuple):
    name: str
    place: int
    """In the layout's `specs`."""
    spec: TensorSpec
    passes: int
    """How often a gradient is added to it before `step`."""


@dataclass
class _Habit:
    """What the loop did for one kind of call of `step`."""

    handed_in: HandedIn
    parameters: dict[Tensor, _Parameter]
    """In the order in which their gradients become final."""
    occasional: set[Tensor]
    """Those that only some steps use."""
    weight: float = 0.0
    weight_is_known: bool = True
    """`add_weight` or a sampler had told it before the backward pass."""
    factor: float = 1.0
    """By which gradients were multiplied after the backward pass, as to undo a loss scale."""
    computes_on_cpu: bool = False


@dataclass
class _Call:
    """The backward passes towards one call of `step`."""

    passes: dict[Tensor, int] = field(default_factory=dict)
    known_weight: float | None = None
    """As it stood when the first gradient was final. `None` until then."""
    weight: float = 0.0
    guessed: bool = False
    early: EarlyGradient | None = None
    bucket: list[tuple[_Parameter, Tensor | None]] = field(default_factory=list)
    bucket_bytes: int = 0
    remaining: int = 0
    first_clocks: tuple[float, float] | None = None
    last_clocks: tuple[float, float] = (0.0, 0.0)
    """The time, and the thread's CPU time, at the first and last gradient on the CPU."""

    @property
    def computes_on_cpu(self) -> bool:
        if not self.first_clocks:
            return False
        (began, cpu_began), (ended, cpu_ended) = self.first_clocks, self.last_clocks
        return cpu_ended - cpu_began > COMPUTING_FRACTION * (ended - began)


class Overlap:
    """`known_weight` gives the weight of the batches since the last `step`, or 0."""

    def __init__(
        self,
        session: Session,
        replica: Replica,
        sums: WeightedSums,
        known_weight: Callable[[], float],
    ) -> None:
        self._session = session
        self._replica = replica
        self._sums = sums
        self._known_weight = known_weight
        # By the phase of the step before, and the batches that the wrapper has accumulated.
        self._habits: dict[tuple[str, int], _Habit] = {}
        self._kind = "", 0
        self._call = _Call()
        self._rest = 0  # So many guesses must be right, unsent, before the next is sent.
        self._next_rest = 1
        self._lock = threading.Lock()  # Each device has a thread for its part of a backward pass.

    @property
    def final_pass(self) -> int:
        """The backward pass whose gradients it may send for the next step; 0 for none."""
        habit, peer = self._habits.get(self._kind), self._session.membership.peer
        if not (habit and peer):
            return 0
        if self._replica.site.sharded and habit.handed_in.accumulated:
            return 0  # The sums are in pieces, and can't be added to a whole gradient.
        if habit.computes_on_cpu and peer.exchanges_in_memory:
            return 0  # Both need the same cores, so overlap would only add its own work.
        return next((each.passes for each in habit.parameters.values()), 1)

    def accumulated(self, parameter: Tensor) -> None:
        """A backward pass has added to this parameter's `.grad`."""
        self.read_clocks(parameter)
        self.add(parameter, parameter.grad)

    def read_clocks(self, parameter: Tensor) -> None:
        """Call it on the thread of the backward pass."""
        if parameter.is_cpu:
            call = self._call
            call.last_clocks = time.perf_counter(), time.thread_time()
            call.first_clocks = call.first_clocks or call.last_clocks

    def add(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """Count a pass for `parameter`, and send its whole `gradient` if that is final."""
        with self._lock:
            call, habit = self._call, self._habits.get(self._kind)
            passes = call.passes[parameter] = call.passes.pop(parameter, 0) + 1
            if not habit or not (expected := habit.parameters.get(parameter)):
                return
            if passes > expected.passes:
                self._withdraw()
            elif passes == expected.passes:
                if call.known_weight is None:
                    self._begin(call, habit, parameter, sends=gradient is not None)
                self._add_to_bucket(call, habit, parameter, gradient)

    def discard(self) -> None:
        """The loop has cleared its gradients."""
        self._withdraw()
        self._call = _Call()

    def learn(self, handed_in: HandedIn | None, weight: float, factor: float) -> None:
        """A call of `step` with batches of `weight` has ended, and may have `handed_in`."""
        call, kind, habit = self._call, self._kind, self._habits.get(self._kind)
        self.discard()
        self._kind = handed_in.phase if handed_in else kind[0], self._session.batches
        if habit:
            self._judge(call, self._was_right(call, habit, handed_in, weight))
        if not handed_in or handed_in.layout.nbytes <= INLINE_BYTES:
            if weight:  # Else it may have been an overflow, which says nothing of the loop.
                self._habits.pop(kind, None)
        elif weight:
            kind = kind[0] or handed_in.phase, kind[1]  # The first step has none before it.
            habit = self._habits[kind] = self._updated(habit, call, handed_in)
            habit.weight, habit.factor, habit.computes_on_cpu = weight, factor, call.computes_on_cpu
            habit.weight_is_known = call.known_weight in (None, weight)

    def _begin(self, call: _Call, habit: _Habit, first: Tensor, sends: bool) -> None:
        call.known_weight = known = self._known_weight()
        call.weight = known if known and habit.weight_is_known else habit.weight
        peer = self._session.membership.peer
        if self._rest or not (sends and self.final_pass and peer and peer.current):
            return
        layout, phase, _ = habit.handed_in
        # A site's gradients come on other threads, and other ranks may have reached any parameter.
        occasional = () if self._replica.site.parallel else habit.occasional
        unreached = [p for p in occasional if p is not first and not _will_be_reached(p)]
        if habit.occasional:
            layout = self._layout_without(habit, {p for p in unreached if p.grad is None})
        order = tuple(each.place for each in habit.parameters.values())
        call.guessed, call.remaining = True, len(habit.parameters)
        call.early = peer.intend(layout, self._session.weight + call.weight, order, phase)
        for parameter in unreached:
            self._add_to_bucket(call, habit, parameter, parameter.grad)

    def _layout_without(self, habit: _Habit, unused: set[Tensor]) -> Layout:
        specs = list(habit.handed_in.layout.specs)
        for parameter in habit.occasional:
            name, index, spec, _ = habit.parameters[parameter]
            absent = parameter in unused and name not in self._sums
            specs[index] = spec._replace(dtype=None, shape=()) if absent else spec
        return Layout(specs)

    def _add_to_bucket(
        self, call: _Call, habit: _Habit, parameter: Tensor, gradient: Tensor | None
    ) -> None:
        if not call.early or not (peer := self._session.membership.peer):
            return
        call.bucket.append((habit.parameters[parameter], gradient))
        call.bucket_bytes += parameter.nbytes
        call.remaining -= 1
        if call.remaining > 0 and call.bucket_bytes * _BUCKETS < call.early.layout.nbytes:
            return
        bucket, call.bucket, call.bucket_bytes = call.bucket, [], 0
        ready = [(each, grad) for each, grad in bucket if grad is not None]
        tensors = {each.name: self._as_handed_in(each, grad, call, habit) for each, grad in ready}
        arrays, wait = self._session.staging.begin_copies(tensors)
        peer.supply(call.early, {each.place: arrays[each.name] for each, _ in ready}, wait)

    @torch.no_grad()
    def _as_handed_in(self, of: _Parameter, gradient: Tensor, call: _Call, habit: _Habit) -> Tensor:
        """The same arithmetic as in `step`, but `.grad` stays as it is."""
        if gradient.dtype == torch.float16 and of.spec.dtype == "float32":
            gradient = gradient.float()
        if habit.factor != 1:
            gradient = gradient * habit.factor
        if habit.handed_in.accumulated:
            total = self._session.weight + call.weight
            return self._sums.mean_with(of.name, gradient, call.weight, total)
        return gradient

    def _withdraw(self) -> None:
        if self._call.early and (peer := self._session.membership.peer):
            peer.withdraw_intent()
        self._call.early = None

    def _was_right(
        self, call: _Call, habit: _Habit, handed_in: HandedIn | None, weight: float
    ) -> bool:
        if not handed_in or (handed_in.phase, weight) != (habit.handed_in.phase, call.weight):
            return False
        peer, expected = self._session.membership.peer, habit.parameters
        if call.guessed and peer and peer.sent_wrong_bytes:
            return False
        return all(expected[p].passes == n for p, n in call.passes.items() if p in expected)

    def _judge(self, call: _Call, right: bool) -> None:
        """Each wrong guess that was sent doubles the rest that follows it."""
        if right:
            self._rest = max(0, self._rest - 1)
            self._next_rest = max(1, self._next_rest - call.guessed)
            return
        self._rest = max(self._rest, self._next_rest)
        if call.guessed:
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST)

    def _updated(self, habit: _Habit | None, call: _Call, handed_in: HandedIn) -> _Habit:
        if not habit or habit.handed_in.phase != handed_in.phase:
            habit = _Habit(handed_in, {}, set())
        known, specs = habit.parameters, handed_in.layout.specs
        passes = {parameter: each.passes for parameter, each in known.items()}
        if habit.handed_in == handed_in and passes == call.passes:
            return habit
        names = {parameter: name for name, parameter in self._replica.parameters.items()}
        indices = {spec.path: index for index, spec in enumerate(specs) if spec.dtype}
        used = {
            parameter: _Parameter(name, index, specs[index], count)
            for parameter, count in call.passes.items()
            if (index := indices.get(("parameters", name := names.get(parameter, "")))) is not None
        }
        occasional = habit.occasional | (known.keys() ^ used.keys() if known else set())
        # Parameters keep their places in the order, unless all of them are there.
        parameters = used if used.keys() >= known.keys() else known | used
        return _Habit(handed_in, parameters, occasional)


def _will_be_reached(parameter: Tensor) -> bool:
    """Whether the backward pass that is running gives it a gradient."""
    if not parameter.requires_grad:
        return False
    return bool(torch._C._will_engine_execute_node(get_gradient_edge(parameter).node))
