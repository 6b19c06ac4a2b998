"""Which tensors a run's gradients have. Contributions fill in each other's `None`s."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce

from gradnet.errors import LayoutError
from gradnet.protocol.messages import Contribute
from gradnet.settings.limits import too_large
from gradnet.tensors.layout import NOTHING, Layout


class Layouts:
    def __init__(self, max_bytes: int) -> None:
        self.settled: Layout | None = None
        """All that committed steps have shown of the tensors."""
        self._max_bytes = max_bytes

    def settle(self, layout: Layout) -> None:
        if layout != NOTHING:
            self.settled = self.settled.union(layout) if self.settled else layout.unfolded()

    def merge(
        self, layout: Layout | None, contributions: dict[str, Contribute]
    ) -> tuple[Layout | None, dict[str, str]]:
        """Merge the contributions into `layout`. Also return why each misfit is one."""
        misfits = {}
        for name, contribution in contributions.items():
            if contribution.empty:
                continue
            try:
                layout = self._grown(layout, contribution.layout) if layout else contribution.layout
            except LayoutError as error:
                misfits[name] = str(error)
        return layout, misfits

    def vote(self, contributions: dict[str, Contribute]) -> dict[str, str]:
        """The misfits under the layout that most contributions fit. A tie goes to the earliest."""
        candidates = dict.fromkeys(c.layout for c in contributions.values() if not c.empty)
        misfits = (self.merge(layout, contributions)[1] for layout in candidates)
        return min(misfits, key=len, default={})

    def _grown(self, layout: Layout, other: Layout) -> Layout:
        """Each gradient is within the limit, yet a result has the tensors of all."""
        grown = layout.union(other)
        if grown.nbytes > self._max_bytes and grown.nbytes > layout.nbytes:
            excess = too_large("gradient", grown.nbytes, self._max_bytes)
            raise LayoutError(f"with the run's other tensors {excess}")
        return grown


def union(contributions: Iterable[Contribute]) -> Layout | None:
    """The layout of the sum of contributions that agree."""
    layouts = [contribution.layout for contribution in contributions if not contribution.empty]
    return reduce(Layout.union, layouts) if layouts else None


def backed(layout: Layout, contributions: dict[str, Contribute]) -> Layout:
    """`layout`, with `None` for each tensor that no more than half of the contributions have."""
    layouts = Counter(contribution.layout for contribution in contributions.values())
    if 2 * layouts[layout] > len(contributions):
        return layout
    return Layout(
        spec
        if 2 * sum(n for each, n in layouts.items() if each.specs[i].dtype) > len(contributions)
        else spec._replace(dtype=None, shape=())
        for i, spec in enumerate(layout.specs)
    )
