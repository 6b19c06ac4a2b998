"""Tells whether a training loop has passed over batches, or something has read ahead of it.

Both fetch several batches before the loop trains on one, so no count tells them apart. The code
that fetches does. A reader that runs ahead takes its first batch in another statement than the
rest. A loop that passes over a batch comes back to the same statement, with nothing in between
that could have kept the batch.
"""

import dis
import inspect
from dataclasses import dataclass, field
from types import CodeType, FrameType

from gradnet.errors import ConfigError

_LOADERS = ("gradnet.torch.", "torch.utils.data.")
_FRAMEWORKS = ("accelerate.", "lightning.", "pytorch_lightning.")
"""After their first fetch, these hand on one batch for each that they fetch."""
_JUMPS = frozenset(dis.hasjrel)
_EXITS = ("YIELD_VALUE", "RETURN_VALUE")


@dataclass(frozen=True)
class Site:
    """Where a frame stands. One call may run at several offsets, so sites compare by line."""

    code: CodeType
    line: int
    offset: int = field(compare=False)
    module: str = field(compare=False)

    @property
    def in_generator(self) -> bool:
        return bool(self.code.co_flags & inspect.CO_GENERATOR)

    @property
    def in_for(self) -> bool:
        """Whether it is the head of a `for`, or a `yield from`."""
        done = [each for each in dis.get_instructions(self.code) if each.offset <= self.offset]
        return done[-1].opname in ("FOR_ITER", "SEND")


Stack = list[Site]
"""The outermost frame comes first."""


def stack_of(frame: FrameType | None) -> Stack:
    sites = []
    while frame:
        if not (module := frame.f_globals.get("__name__", "")).startswith(_LOADERS):
            sites.append(Site(frame.f_code, frame.f_lineno, frame.f_lasti, module))
        frame = frame.f_back
    return sites[::-1]


def batches_ahead(fetches: list[Stack], use: Stack) -> int | None:
    """How many batches are fetched beyond the one that the loop holds. `None` if it can't be told.

    Args:
        fetches: The stack of each fetch so far.
        use: The stack from which the loop now trains on a batch for the first time.
    """
    first, last = fetches[0], fetches[-1]
    ahead, depth = fetches.index(last), _depth_of_loop(last, use)
    if depth is None:
        return None
    if ahead < len(fetches) - 1 and not _came_round(last[depth:], use[depth]):
        return None
    if not ahead or first[: depth + 1] == last[: depth + 1]:
        return ahead
    if last[depth].in_for and all(site.in_generator for site in last[depth + 1 :]):
        raise ConfigError(
            "a batch was taken with next() before a `for` over the same iterator, and gradnet "
            "can't tell which of the two the loop trains on. To look at a batch, take it from "
            "another iterator, as in next(iter(loader)); to read ahead, fetch with next() only"
        )
    body = _loop_around(use[depth])
    if body and any(site.code is use[depth].code and site.offset in body for site in first):
        return None  # Each turn of the loop fetches in several statements.
    return ahead


def _depth_of_loop(fetch: Stack, use: Stack) -> int | None:
    """The innermost frame that both fetches batches and trains on them."""
    depth = None
    for index, (ours, theirs) in enumerate(zip(fetch, use, strict=False)):
        if ours.code is theirs.code:
            depth = index
        if ours != theirs:
            break
    return depth


def _came_round(fetch: Stack, use: Site) -> bool:
    """Whether each fetch from this stack, which begins at the loop, was a new turn of the loop."""
    loop = fetch[0]
    for site, callee in zip(fetch, [*fetch[1:], None], strict=True):
        if site.module.startswith(_FRAMEWORKS):
            continue
        iterates = not callee or callee.in_generator or callee.code.co_name == "__next__"
        if iterates and not (site.in_for or _calls_next(site)):  # As in list(loader).
            return False
        if site is not loop and not _hands_on(site):
            return False
    body = _loop_around(loop)
    return not body or use.offset in body


def _calls_next(site: Site) -> bool:
    return any(
        each.argval == "next" and each.positions and each.positions.lineno == site.line
        for each in dis.get_instructions(site.code)
    )


def _hands_on(site: Site) -> bool:
    """Whether the frame is sure to yield or return before it can fetch again."""
    targets: list[int] = []
    for each in dis.get_instructions(site.code):
        if each.offset <= site.offset:
            continue
        if each.opname in _EXITS:
            return all(site.offset < target <= each.offset for target in targets)
        if each.opcode in _JUMPS:
            targets.append(each.argval)
    return False


def _loop_around(site: Site) -> range:
    """The offsets of the innermost loop that holds `site`; none, outside any loop."""
    loops = [
        (each.argval, each.offset)
        for each in dis.get_instructions(site.code)
        if each.opcode in _JUMPS and each.argval <= site.offset < each.offset
        if each.opname != "JUMP_BACKWARD_NO_INTERRUPT"  # It ends a handler, and no loop.
    ]
    return range(*max(loops, default=(0, 0)))
