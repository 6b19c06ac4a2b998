"""A model's buffers, such as BatchNorm's statistics: forward passes change them on each peer."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gradnet.tensors.layout import Array
from gradnet.tensors.torch_views import as_tensor
from gradnet.tensors.tree import NonGradient


class ModelBuffers:
    """The persistent buffers. Only changes travel, so a constant table or mask costs no bytes."""

    def __init__(self, model: nn.Module) -> None:
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        for name, _ in model.named_buffers():
            path, _, key = name.rpartition(".")
            if key not in (module := model.get_submodule(path))._non_persistent_buffers_set:
                self._owners[name] = module, key
        self.agreed: dict[str, Tensor] = {}
        """The group's values after the last step."""
        self._resumed = False  # `agreed` comes from a checkpoint.
        self._training = False
        self._loaded = False  # The model was loaded, and has not been trained since.
        self.adopt()

    def adopt(self) -> None:
        """Take the model's present values for the group's, unless a checkpoint has named those.

        Once training has begun, what is loaded into the model alone may hold this peer's own
        changes, as when weights are swapped out and back. It then counts as such a change.
        """
        self._loaded = True
        if not (self._resumed or self._training):
            self.agreed = {name: self._own(name).detach().clone() for name in self._owners}

    def begin_training(self) -> None:
        self._training, self._loaded = True, False
        # The model may have been moved or cast.
        self.agreed = {name: self._pair(name)[1] for name in self._owners}

    def expect_checkpoint(self) -> None:
        """The optimizer is being loaded. Adopt the model's buffers, loaded before or after it."""
        self._training = self._resumed = False
        if self._loaded:
            self.adopt()

    def resume(self, agreed: Mapping[str, Tensor]) -> None:
        """Take the group's values from a checkpoint whose model has moved on from them."""
        self.agreed |= {name: agreed[name].clone() for name in agreed.keys() & self._owners.keys()}
        self._resumed = True

    def changes(self) -> tuple[dict[str, NonGradient], dict[str, Tensor]]:
        """How far each float buffer has moved, and the new values of those that have no mean.

        A move is in float64, so that adding it back gives exactly the new value.
        """
        moves, others = {}, {}
        for name in self._owners:
            own, agreed = self._pair(name)
            if own.is_floating_point():
                moves[name] = NonGradient(None)
            if torch.equal(own, agreed):
                continue
            if not own.is_floating_point() or own.shape != agreed.shape:
                others[name] = own
                continue
            before, after = agreed.cpu().double(), own.cpu().double()
            changed = _changed(before, after)
            if (changed & ~before.isfinite()).any() and not _spoilt(before, after):
                others[name] = own  # It began at infinity, as a running minimum does.
            elif changed.any():
                moves[name] = NonGradient(torch.where(changed, after - before, 0.0).numpy())
        return moves, others

    def apply(self, moves: Mapping[str, Array | None], others: Mapping[str, Tensor]) -> None:
        """Move the group's values on by a step's result, and drop this peer's own changes."""
        for name, agreed in self.agreed.items():
            if name in others:
                self.agreed[name] = others[name].to(agreed, copy=True)
            elif (move := moves.get(name)) is not None:
                agreed.copy_(agreed.cpu().double() + as_tensor(move))
        self.restore()

    def restore(self) -> None:
        self.begin_training()
        self._resumed = False
        for name, owner in self._owners.items():
            own, agreed = self._pair(name)
            if own.shape != agreed.shape:
                setattr(*owner, agreed.clone())
            elif not torch.equal(own, agreed):  # A constant may be a view that can't be written.
                own.copy_(agreed)

    def undo_overflow(self) -> None:
        """Reset buffers that a batch made non-finite, lest they spoil the batches added to it."""
        for name in self._owners:
            own, agreed = self._pair(name)
            if own.is_floating_point() and own.shape == agreed.shape and _spoilt(agreed, own):
                own.copy_(agreed)

    def _own(self, name: str) -> Tensor:
        buffer: Tensor = getattr(*self._owners[name])  # A module may assign a new tensor.
        return buffer

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        own = self._own(name).detach()
        return own, self.agreed[name].to(own)


def _changed(before: Tensor, after: Tensor) -> Tensor:
    return (before != after) & ~(before.isnan() & after.isnan())


def _spoilt(before: Tensor, after: Tensor) -> bool:
    return bool((_changed(before, after) & ~after.isfinite()).any())
