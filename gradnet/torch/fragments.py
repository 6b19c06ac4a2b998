"""How DiLoCo cuts a model into fragments, and a round into the turns of those."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from gradnet.torch.site.cuts import Cut, cut_of, local

_EVEN_ROWS = 16  # With so many rows for each fragment, one more hardly matters.


class Fragment(NamedTuple):
    """Every `of`-th row of every tensor, from row `number` on.

    So fragments are even, whatever the tensors' sizes are and whichever of them are frozen. And any
    one fragment is a fair sample of the model.
    """

    number: int = 0
    of: int = 1

    def part(self, tensor: Tensor) -> Tensor:
        """A view, which may be empty. Of a sharded tensor, it is that of this rank's piece."""
        if self.of == 1:
            return local(tensor)
        tensor = tensor if tensor.dim() else tensor[None]
        dim, first, cut = _dimension(self.of, tensor.shape), self.number, cut_of(tensor)
        if cut and cut.dim == dim:
            first = (first - cut.own.start) % self.of
        return local(tensor)[(*[slice(None)] * dim, slice(first, None, self.of))]

    def cuts(self, tensors: Mapping[str, Tensor]) -> dict[str, Cut]:
        """How the `part` of each sharded tensor is divided among the ranks."""
        cuts = {name: cut for name, tensor in tensors.items() if (cut := cut_of(tensor))}
        for name, cut in cuts.items():
            if cut.dim == _dimension(self.of, tensors[name].shape):
                cuts[name] = cut.strided(*self)
        return cuts

    @property
    def key(self) -> str:
        """Under which its tensors travel. Error feedback keeps a residual for each name."""
        return f"fragment {self.number}" if self.of > 1 else "parameters"


WHOLE = Fragment()


@lru_cache(maxsize=4096)
def _dimension(fragments: int, shape: tuple[int, ...]) -> int:
    """A tensor with few rows is cut along a longer dimension."""
    lengths = [min(length, _EVEN_ROWS * fragments) for length in shape]
    return lengths.index(max(lengths))


class Timetable(NamedTuple):
    """The run's steps exchange the fragments in turn, so a step's number tells all peers which."""

    local_steps: int
    fragments: int

    def fragment_in(self, step: int) -> Fragment:
        return Fragment((step - 1) % self.fragments, self.fragments)

    def due_at(self, step: int) -> int:
        """The `global_step` at which peers hand in for the run's `step`."""
        return step * self.local_steps // self.fragments

    def steps_after(self, step: int) -> int:
        """The local steps from handing in for `step` to handing in for the next."""
        return self.due_at(step + 1) - self.due_at(step)
