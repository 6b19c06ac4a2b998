"""Tensors that are no gradients, such as a model's buffers."""

import numpy as np
import pytest

from gradnet.tensors.tree import NonGradient
from tests.tensors.aggregation import RULES, aggregate, in_shards

SIZE = 9_001
REDUCERS = {"inline": None, "streamed": in_shards([1])}


@pytest.fixture(params=REDUCERS.values(), ids=REDUCERS)
def reducer(request):
    return request.param


def tree(gradient, buffer, dtype=np.float32):
    large = NonGradient(None if buffer is None else np.full(SIZE, buffer, dtype))
    return {"a": large, "g": np.array(gradient, np.float32), "z": NonGradient(np.ones(3, dtype))}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("rule", RULES)
def test_it_takes_the_mean_by_samples_under_every_aggregation(reducer, rule, dtype):
    trees = {"a": tree([1, 1], 4, dtype), "b": tree([3, 3], 8, dtype)}
    result = aggregate(trees, {"a": 1.0, "b": 3.0}, reducer=reducer, aggregation=rule)
    # For `weighted_mean` these weights are the config's, and both peers send the same.
    expected = np.full(SIZE, 6 if rule == "weighted_mean" else 7, dtype)
    np.testing.assert_array_equal(result.gradients["a"], expected, strict=True)
    assert result.gradients["g"][0] == {"mean": 2, "sum": 4}.get(rule, 2.5)


def test_it_is_outside_the_norm_and_is_not_clipped(reducer):
    result = aggregate({"a": tree([3, 4], 100)}, reducer=reducer, gradient_clipping=1)
    assert result.grad_norm == 5
    np.testing.assert_allclose(result.gradients["g"], [0.6, 0.8], rtol=1e-6)
    assert (result.gradients["a"] == 100).all()


def test_none_counts_as_zero_unless_nobody_has_more(reducer):
    some = aggregate({"a": tree([1], None), "b": tree([1], 8)}, reducer=reducer)
    assert (some.gradients["a"] == 4).all()
    assert aggregate({"a": tree([1], None)}, reducer=reducer).gradients["a"] is None


def test_nan_in_it_leaves_the_whole_contribution_out(reducer):
    result = aggregate({"a": tree([1], np.nan), "b": tree([3], 8)}, reducer=reducer)
    assert (result.contributors, result.gradients["g"][0]) == (["b"], 3)
