"""Aggregation, norms and clipping against decimal arithmetic, which has no range to leave."""

import sys
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradnet.tensors.layout import largest_value, wide
from tests.tensors.aggregation import RULES, aggregate, in_shards
from tests.tensors.strategies import DTYPES, groups, weights_of

each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


def exact(array):
    return np.array([Decimal(x) for x in np.ravel(array).astype(np.float64).tolist()], object)


def exact_norm(tensors):
    return sum((x * x for tensor in tensors for x in exact(tensor)), Decimal(0)).sqrt()


def rounding(dtype):
    """The relative and the absolute error of one rounding, doubled."""
    info = ml_dtypes.finfo(dtype)
    return Decimal(float(info.eps)), Decimal(float(info.smallest_subnormal))


def reference(rule, tensors, weights):
    """The true result for one tensor, and how far a sum in at least float32 may be from it."""
    shares = {
        name: Decimal({"sum": 1, "mean": int(w > 0)}.get(rule, w)) for name, w in weights.items()
    }
    total = 1 if rule == "sum" else sum(shares.values())
    terms = [exact(t) * shares[name] / total for name, t in tensors.items() if t is not None]
    true, dtype = sum(terms), tensors["a"].dtype
    (eps, tiny), (wide_eps, wide_tiny) = rounding(dtype), rounding(wide(dtype))
    summing = (len(tensors) + 1) * (sum(map(abs, terms)) * wide_eps + wide_tiny)
    return true, summing + abs(true) * eps / 2 + tiny


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=100)
@given(trees=groups(), streamed=st.booleans(), data=st.data())
def test_finite_input_gives_the_true_result_unless_that_overflows(rule, trees, streamed, data):
    weights = data.draw(weights_of(trees))
    reducer = in_shards([1]) if streamed else None
    result = aggregate(trees, weights, aggregation=rule, reducer=reducer)

    may_overflow = False
    for index, (given_, got) in enumerate(zip(trees["a"], result.gradients, strict=True)):
        assert (got.shape, got.dtype) == (given_.shape, given_.dtype)
        true, error = reference(rule, {name: tree[index] for name, tree in trees.items()}, weights)
        may_overflow |= any(abs(true) + error > Decimal(largest_value(got.dtype)))
        assert not got.any() if result.skipped else all(abs(exact(got) - true) <= error)
    assert not result.skipped or (rule == "sum" and may_overflow)


@settings(max_examples=150)
@given(trees=groups(), bound=st.floats(1e-6, 1e6) | st.sampled_from([1e-6, 1e38, 1e300]))
def test_the_norm_is_true_and_clipping_scales_by_bound_over_norm(trees, bound):
    plain, clipped = aggregate(trees), aggregate(trees, gradient_clipping=bound)
    norm = exact_norm(plain.gradients)
    assert clipped.grad_norm == plain.grad_norm
    reported, true_norm = (min(float(x), sys.float_info.max) for x in (plain.grad_norm, norm))
    assert reported == pytest.approx(true_norm, rel=1e-6, abs=1e-315)

    factor = min(1, Decimal(bound) / norm) if norm else 1
    for before, after in zip(plain.gradients, clipped.gradients, strict=True):
        true, (eps, tiny) = exact(before) * factor, rounding(after.dtype)
        assert all(abs(exact(after) - true) <= abs(true) * (eps + Decimal("1e-6")) + tiny)
        assert norm * Decimal("1.00001") > bound or after.tobytes() == before.tobytes()


@each_dtype
@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_mean_of_the_largest_value_is_that_value(dtype, count):
    largest = np.array([largest_value(dtype)], dtype)
    weights = {f"p{n}": 0.1 * (n + 1) for n in range(count)}
    result = aggregate(dict.fromkeys(weights, largest), weights)
    assert float(result.gradients[0]) == pytest.approx(largest_value(dtype), rel=1e-6)


@each_dtype
def test_a_sum_that_overflows_only_on_the_way_is_right(dtype):
    largest = np.array([largest_value(dtype)], dtype)
    result = aggregate({"a": largest, "b": largest, "c": -largest}, aggregation="sum")
    assert result.gradients.tobytes() == largest.tobytes()


@each_dtype
def test_a_sum_that_fits_only_once_clipped_is_right(dtype):
    gradient = (np.array([0.6, -0.8]) * largest_value(dtype)).astype(dtype)
    result = aggregate(dict.fromkeys("abcd", gradient), aggregation="sum", gradient_clipping=10)
    assert result.gradients.astype(float).tolist() == pytest.approx([6, -8], rel=0.01)
    assert result.grad_norm == pytest.approx(4 * largest_value(dtype), rel=0.01)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision_is_summed_in_float32(name):
    one, large = np.ones(1, DTYPES[name]), np.full(1, 2048, DTYPES[name])
    result = aggregate({"a": large, "b": one, "c": -large}, aggregation="sum")
    assert result.gradients[0] == 1


def test_a_share_too_small_for_float32_still_counts():
    trees = {"a": np.zeros(1, np.float32), "b": np.full(1, 1e38, np.float32)}
    result = aggregate(trees, {"a": 1e50, "b": 1.0})
    assert result.gradients[0] == pytest.approx(1e-12, rel=1e-6, abs=0)


def test_a_step_in_which_nobody_has_any_tensor_gives_none():
    result = aggregate({"a": [None], "b": [None]}, gradient_clipping=1)
    assert (result.gradients, result.grad_norm) == ([None], 0)
