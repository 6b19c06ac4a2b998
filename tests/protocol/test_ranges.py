"""Ranges behave as the sets of numbers that they stand for."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from gradnet.protocol.ranges import common, count, merged, without

any_ranges = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 8))).map(
    lambda pairs: tuple((start, start + length) for start, length in pairs)
)


def as_set(ranges):
    return {number for start, stop in ranges for number in range(start, stop)}


@settings(max_examples=300, derandomize=True)
@given(any_ranges, any_ranges)
def test_each_operation_gives_the_sets_answer_in_sorted_and_separate_ranges(one, other):
    for result, expected in [
        (merged(one + other), as_set(one) | as_set(other)),
        (without(one, other), as_set(one) - as_set(other)),
        (common(one, other), as_set(one) & as_set(other)),
    ]:
        assert as_set(result) == expected
        assert count(result) == len(expected)
        assert all(a < b for a, b in pairwise(bound for pair in result for bound in pair))
