"""Sets of whole numbers, as sorted and separate `(start, stop)` pairs."""

from collections.abc import Iterable

Range = tuple[int, int]
Ranges = tuple[Range, ...]


def merged(ranges: Iterable[Range]) -> Ranges:
    """The union of ranges that may overlap and come in any order."""
    result: list[Range] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def without(ranges: Iterable[Range], others: Iterable[Range]) -> Ranges:
    if not (ranges := merged(ranges)):
        return ()
    result, cuts = [], list(reversed(merged(others)))
    for start, stop in ranges:
        while cuts and cuts[-1][0] < stop:
            if cuts[-1][0] > start:
                result.append((start, cuts[-1][0]))
            start = max(start, cuts[-1][1])
            if start > stop:
                break  # The cut reaches into the next range.
            cuts.pop()
        if start < stop:
            result.append((start, stop))
    return tuple(result)


def common(ranges: Ranges, others: Ranges) -> Ranges:
    return without(ranges, without(ranges, others))


def count(ranges: Iterable[Range]) -> int:
    return sum(stop - start for start, stop in ranges)
