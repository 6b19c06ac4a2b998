"""A model's buffers, such as BatchNorm's statistics: forward passes change them on each peer."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gradnet.tensors.layout import Array
from gradnet.tensors.tree import Beside
from gradnet.torch.staging import as_tensor


class Buffers:
    """Those in `state_dict()`. Only changes travel, so a constant table or mask costs no bytes."""

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict(keep_vars=True)
        self._homes = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, _ in model.named_buffers()
            if name in saved
        }
        self.agreed: dict[str, Tensor] = {}
        """The group's values after the last step."""
        self.adopt()

    def adopt(self) -> None:
        """Take the model's present values for the group's."""
        self.agreed = {name: self._own(name).detach().clone() for name in self._homes}

    def changes(self) -> tuple[dict[str, Beside], dict[str, Tensor]]:
        """How far each float buffer has moved, and the other buffers that have changed.

        A move is in float64, so that adding it back gives exactly the new value.
        """
        moves, others = {}, {}
        for name in self._homes:
            own, agreed = self._pair(name)
            changed = not torch.equal(own, agreed)
            if own.is_floating_point():
                moves[name] = Beside(_move(agreed, own) if changed else None)
            elif changed:
                others[name] = own
        return moves, others

    def apply(self, moves: Mapping[str, Array | None], others: Mapping[str, Tensor]) -> None:
        """Move the group's values on by a step's result, and drop this peer's own changes."""
        for name, agreed in self.agreed.items():
            if (move := moves.get(name)) is not None:
                agreed.copy_(agreed.cpu().double() + as_tensor(move))
            elif name in others:
                agreed.copy_(others[name])
        self.restore()

    def restore(self) -> None:
        for name in self._homes:
            own, agreed = self._pair(name)
            own.copy_(agreed)

    def _own(self, name: str) -> Tensor:
        buffer: Tensor = getattr(*self._homes[name])  # A module may assign a new tensor.
        return buffer

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        own = self._own(name).detach()
        self.agreed[name] = self.agreed[name].to(own)  # The model may have been moved or cast.
        return own, self.agreed[name]


def _move(before: Tensor, after: Tensor) -> Array:
    before, after = before.cpu().double(), after.cpu().double()
    return torch.where(after == before, 0.0, after - before).numpy()  # Infinities may stay.
