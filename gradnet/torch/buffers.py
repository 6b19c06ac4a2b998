"""A model's buffers, such as BatchNorm's statistics: forward passes change them on each peer.

Running statistics take the weighted mean. A mean of any other buffer, such as a queue, a codebook
or a counter, would be nonsense. As under DDP, those all take one peer's values: the values of the
peer whose note the commit carries.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradnet.protocol.fields import MAX_FIELD_BYTES
from gradnet.tensors.layout import Array, Bytes
from gradnet.tensors.state import checksum_of, flatten_state, pack_state, unpack_state
from gradnet.tensors.torch_views import as_tensor
from gradnet.tensors.tree import NonGradient
from gradnet.torch import broadcast
from gradnet.torch.names import plain_name

Change = Tensor | tuple[Tensor, Tensor] | None
"""A buffer's new value, or the flat indices and the new values of the elements that changed."""

_STATISTIC = re.compile(r"(running|moving)_(mean|var|variance|std)")
"""Statistics go by name, because scripted and home-made norm layers have no class in common."""
_BROADCAST = "(broadcast)"  # In a note, it stands for changes that are too large for it.


class ModelBuffers:
    """The persistent buffers. Only changes travel, so a constant table or mask costs no bytes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules: list[nn.Module] = []
        self._registered = 0  # How many buffers those had when they were last searched.
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        self._averaged: dict[str, torch.Size | None] = {}  # Statistics, and their shapes if known.
        self._votes = False
        self._may_broadcast = False
        self.agreed: dict[str, Tensor | None] = {}
        """The group's values after the last step. A buffer that has yet to be filled is `None`."""
        self._resumed = False  # `agreed` comes from a checkpoint.
        self._training = False
        self._loaded = False  # The model was loaded, and has not been trained since.
        self._broadcasts = False  # The last broadcast was of this peer's values.
        self.rescan()
        self.adopt()

    @property
    def tensor_names(self) -> list[str]:
        """The names of the tensors that `changes` gives. Only `rescan` changes them."""
        return [*self._averaged, *(broadcast.TENSOR_NAMES if self._may_broadcast else ())]

    def rescan(self) -> None:
        """Take in layers that were added, replaced or removed. All peers must do so at one step."""
        self._find_buffers()
        self._averaged = {
            name: _shape_for_mean(self._own(name)) for name in self._owners if self._has_mean(name)
        }
        keys = {key for name, (_, key) in self._owners.items() if name not in self._averaged}
        self._may_broadcast = bool(keys - {"num_batches_tracked"})

    def put_floats_to_the_vote(self) -> None:
        """The run has rules against faulty peers, so no float buffer takes one peer's values."""
        self._votes = True

    def adopt(self) -> None:
        """Take the model's present values for the group's, unless a checkpoint has named those.

        Once training has begun, what is loaded into the model alone may hold this peer's own
        changes, as when weights are swapped out and back. It then counts as such a change, and
        reaches the group with the next step that isn't skipped.
        """
        self._loaded = True
        if not (self._resumed or self._training):
            self.agreed = self.copies()

    def begin_training(self) -> None:
        self._training, self._loaded = True, False
        if self._registered != self._count_registered():  # A forward pass may register one.
            self._find_buffers()
        # The model may have been moved or cast.
        self.agreed = self.agreed | {name: self._pair(name)[1] for name in self._owners}

    def expect_checkpoint(self) -> None:
        """The optimizer is being loaded. Adopt the model's buffers, loaded before or after it."""
        self._training = self._resumed = False
        if self._loaded:
            self.adopt()

    def resume(self, agreed: Mapping[str, Tensor | None]) -> None:
        """Take the group's values from a checkpoint whose model has moved on from them."""
        self.agreed |= {name: _copy(agreed[name]) for name in agreed.keys() & self._owners.keys()}
        self._resumed = True

    def changes(self) -> tuple[dict[str, NonGradient], dict[str, Any]]:
        """The tensors to hand in, and what to put in the note. `apply` takes the group's."""
        moves, changes = self._own_changes()
        tensors = dict.fromkeys(self.tensor_names) | moves
        note: dict[str, Any] = changes
        if self._may_broadcast and _size(changes) > MAX_FIELD_BYTES:
            data = _packed(changes)
            note = {_BROADCAST: broadcast.header_of(data, sent=self._broadcasts)}
            if self._broadcasts:
                tensors |= broadcast.tensors_of(data)
        return {name: NonGradient(array) for name, array in tensors.items()}, note

    def apply(self, moves: Mapping[str, Array | None], others: Mapping[str, Any]) -> None:
        """Move the group's values on by a step's result, and drop this peer's own changes.

        `others` is from the commit's note, or is the `agreed` of the peer that gave its state.
        """
        postponed: Mapping[str, Change] = {}
        if _BROADCAST in others:
            others, postponed = self._receive(moves, others[_BROADCAST])
        for name, move in moves.items():
            agreed = self.agreed.get(name)
            if agreed is not None and move is not None and agreed.shape == move.shape:
                agreed.copy_(agreed.cpu().double() + as_tensor(move))
        if others.keys() - self._owners.keys():
            self._register(others)
        for name, change in others.items():
            self.agreed[name] = _after(change, self.agreed.get(name))
        self._training, self._loaded, self._resumed = True, False, False
        for name in self._owners.keys() - postponed.keys():
            self._write(name)

    def copies(self) -> dict[str, Tensor | None]:
        return {name: _copy(self._own(name)) for name in self._owners}

    def loaded_values(self) -> dict[str, Tensor | None]:
        """Copies of all, if the model was loaded and has not been trained since."""
        return self.copies() if self._loaded else {}

    def start_from(self, values: Mapping[str, Tensor | None]) -> None:
        """Make these values the group's and the model's."""
        self.agreed |= values
        self.show(values)

    def show_where_fitting(self, values: Mapping[str, Tensor | None]) -> None:
        """As `show`, but a buffer that has grown stays so: its module may remember the size."""
        for name in values.keys() & self._owners.keys():
            own, value = self._own(name), values[name]
            if own is not None and value is not None and own.shape == value.shape:
                self._assign(name, value)

    def show(self, values: Mapping[str, Tensor | None]) -> None:
        """Give the model these values. The group's stay as they are."""
        for name in values.keys() & self._owners.keys():
            self._assign(name, values[name])

    @contextlib.contextmanager
    def rewound(self, earlier: Mapping[str, Tensor | None]) -> Iterator[None]:
        """Inside, the model has the `earlier` values that it handed in. It has trained on since.

        That progress is kept in a statistic, and in any buffer for which the group took this peer's
        values. Otherwise a peer that always has a step under way would never change a buffer.
        """
        later = {n: t for n, t in self.copies().items() if not _equal(t, earlier.get(n))}
        self.show({name: earlier.get(name) for name in later})
        try:
            yield
        finally:
            for name in later.keys() & self._owners.keys():
                if name in self._averaged or _equal(self._own(name), earlier.get(name)):
                    self._assign(name, later[name])

    def undo_overflow(self) -> None:
        """Reset buffers that a batch made non-finite, lest they spoil the batches added to it."""
        for name in self._owners:
            own, agreed = self._pair(name)
            if own is not None and agreed is not None and _spoilt(agreed, own):
                self._write(name)

    def _find_buffers(self) -> None:
        """A new buffer counts as this peer's change, unless the group has a value for it."""
        self._modules = list(self._model.modules())
        self._registered = self._count_registered()
        before, self._owners = self._owners, _owners_in(self._model)
        for name in before.keys() - self._owners.keys():
            del self.agreed[name]
        for name in self._owners:
            if name not in before and self.agreed.setdefault(name, None) is not None:
                self._write(name)

    def _has_mean(self, name: str) -> bool:
        return _is_statistic(name) or (self._votes and _shape_for_mean(self._own(name)) is not None)

    def _count_registered(self) -> int:
        return sum(len(module._buffers) for module in self._modules)

    def _own_changes(self) -> tuple[dict[str, Array | None], dict[str, Change]]:
        """How far each statistic has moved, and the changes of the buffers that have no mean."""
        moves, changes = {}, dict[str, Change]()
        for name in self._owners:
            own, agreed = self._pair(name)
            if own is None or agreed is None or own.shape != agreed.shape:
                if own is not agreed:
                    changes[name] = own
            elif torch.equal(own, agreed):
                continue
            elif self._averaged.get(name) == own.shape:
                moves[name] = _move(agreed, own)
            elif (change := _change(agreed, own)) is not None:
                changes[name] = change
        return moves, changes

    def _receive(
        self, means: Mapping[str, Array | None], header: Mapping[str, Any]
    ) -> tuple[Mapping[str, Change], Mapping[str, Change]]:
        """The changes that a broadcast brought, and those that this peer keeps for the next step.

        Only a commit tells whose values count. So that peer's first large change is postponed: it
        keeps its values, and broadcasts from the next step on.
        """
        _, own = self._own_changes()
        self._broadcasts = checksum_of(_packed(own)) == header["checksum"]
        if (data := broadcast.data_in(means, header)) is not None:
            return unpack_state(data), {}
        return {}, own if self._broadcasts else {}

    def _register(self, changes: Mapping[str, Change]) -> None:
        """Make room for buffers that the group's forward passes have registered."""
        modules = {plain_name(path): module for path, module in self._model.named_modules()}
        for name in changes.keys() - self._owners.keys():
            path, _, key = name.rpartition(".")
            if path in modules and not hasattr(modules[path], key):
                modules[path].register_buffer(key, None)
        self._find_buffers()

    def _write(self, name: str) -> None:
        """Give the model the group's value."""
        _, self.agreed[name] = self._pair(name)  # In the model's dtype and on its device.
        self._assign(name, self.agreed[name])

    def _assign(self, name: str, value: Tensor | None) -> None:
        own, (module, key) = self._own(name), self._owners[name]
        if value is None:
            if own is not None:
                setattr(module, key, None)
        elif own is None or own.shape != value.shape:
            device = _device_of(module, self._model) if own is None else own.device
            setattr(module, key, value.to(device, copy=True))
        elif not torch.equal(own, value := value.to(own)):
            if own.is_inference() or 0 in own.stride():  # These can't be written in place.
                setattr(module, key, value.clone())
            else:
                own.copy_(value)

    def _own(self, name: str) -> Tensor | None:
        """Its `.data`, since a write mustn't invalidate a graph that is kept across a step."""
        buffer: Tensor | None = getattr(*self._owners[name], None)  # A module may assign a new one.
        return None if buffer is None or nn.parameter.is_lazy(buffer) else buffer.data

    def _pair(self, name: str) -> tuple[Tensor | None, Tensor | None]:
        own, agreed = self._own(name), self.agreed[name]
        if own is None or agreed is None or own.shape != agreed.shape:
            return own, agreed
        return own, agreed.to(own)


def _owners_in(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Each persistent buffer's module and key. Unlike `named_buffers`, it lists unfilled ones."""
    owners, seen = {}, set()
    for path, module in model.named_modules():
        for key, buffer in module._buffers.items():
            if key not in module._non_persistent_buffers_set and buffer not in seen:
                owners[plain_name(f"{path}.{key}")] = module, key
                if buffer is not None:
                    seen.add(buffer)
    return owners


def _is_statistic(name: str) -> bool:
    return bool(_STATISTIC.fullmatch(name.rpartition(".")[2]))


def _shape_for_mean(statistic: Tensor | None) -> torch.Size | None:
    """`None` if no move can be added to it."""
    if statistic is None or not statistic.is_floating_point() or not statistic.isfinite().all():
        return None
    return statistic.shape


def _device_of(module: nn.Module, model: nn.Module) -> torch.device:
    tensors = itertools.chain(module.parameters(), module.buffers(), model.parameters())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _copy(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None else buffer.clone()


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second.to(first))


def _move(before: Tensor, after: Tensor) -> Array | None:
    """In float64, so that adding it back gives exactly the new value."""
    before, after = before.cpu().double(), after.cpu().double()
    changed = _changed(before, after)
    return torch.where(changed, after - before, 0.0).numpy() if changed.any() else None


def _change(before: Tensor, after: Tensor) -> Change:
    """In its shorter form: a step changes only a few entries of a queue or a memory bank.

    `None` if it brings a NaN, which would stay with all peers for good.
    """
    if after.numel() == 1:  # Such as every BatchNorm's counter.
        return None if after.is_floating_point() and after.isnan() else after
    changed = _changed(before, after)
    if not (count := int(changed.sum())) or (changed & after.isnan()).any():
        return None
    if count * (8 + after.element_size()) >= after.nbytes:
        return after
    indices = changed.flatten().nonzero().flatten()
    return indices, after.flatten()[indices]


def _after(change: Change, before: Tensor | None) -> Tensor | None:
    if not isinstance(change, tuple):
        return _copy(change)
    if before is None:  # This peer has removed the buffer already.
        return None
    indices, values = change
    after = before.contiguous()
    after.view(-1)[indices.to(after.device)] = values.to(after)
    return after


def _size(changes: Mapping[str, Change]) -> int:
    parts = (change if isinstance(change, tuple) else [change] for change in changes.values())
    return sum(tensor.nbytes for part in parts for tensor in part if tensor is not None)


def _packed(changes: Mapping[str, Change]) -> Bytes:
    return pack_state(flatten_state(dict(sorted(changes.items()))))


def _changed(before: Tensor, after: Tensor) -> Tensor:
    return (before != after) & ~(before.isnan() & after.isnan())


def _spoilt(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape:
        return not after.isfinite().all()
    return bool((_changed(before, after) & ~after.isfinite()).any())
