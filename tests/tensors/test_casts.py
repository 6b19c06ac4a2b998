"""Conversions to and from 16 bits, and the arithmetic that uses them, against plain `astype`."""

import contextlib
import ctypes
import ctypes.util
import platform
import sys

import ml_dtypes
import numpy as np
import pytest

from gradnet.tensors import rules
from gradnet.tensors.casts import all_finite, convert, converted, widened
from gradnet.tensors.norms import scale_in_place

each_dtype = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


@contextlib.contextmanager
def flushing_subnormals():
    """What `torch.set_flush_denormal(True)` does to its thread."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the layout of fenv_t is known only for Linux on x86-64")
    libm, before = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    subnormal = np.uint32([1]).view(np.float32)
    libm.fesetenv((ctypes.c_uint32 * 8)(*before[:7], before[7] | 0x8040))
    try:
        assert not (subnormal * 2).view(np.uint32).any()
        yield
    finally:
        libm.fesetenv(before)


each_mode = pytest.mark.parametrize("mode", [contextlib.nullcontext, flushing_subnormals])


def every(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def finite(dtype):
    return every(dtype)[np.isfinite(every(dtype))]


def around_boundaries(dtype):
    """Each value of `dtype` and each point halfway to the next, with their float32 neighbours."""
    values = finite(dtype)[: len(finite(dtype)) // 2].astype(np.float64)
    following = np.append(values[1:], 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values + following) / 2]).astype(np.float32).view(np.int32)
    magnitudes = np.sort(np.abs(points[:, None] + np.int32([-1, 0, 1])), axis=None).view(np.float32)
    return np.stack([magnitudes, -magnitudes], axis=1).ravel()


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    bits = f"u{got.itemsize}"
    np.testing.assert_array_equal(got.view(bits), expected.view(bits))


@each_dtype
@each_mode
def test_every_value_is_widened_as_astype_does(dtype, mode):
    with mode():
        got = widened(every(dtype))
    assert_same_bits(got, every(dtype).astype(np.float32))


@each_dtype
@each_mode
def test_values_around_every_boundary_are_rounded_as_astype_does(dtype, mode):
    values = around_boundaries(dtype)
    expected = values.astype(dtype)
    fits = np.isfinite(expected)  # One value that overflows has its neighbours converted plainly.
    with mode():
        everything, fitting = converted(values, dtype), converted(values[fits], dtype)
    assert_same_bits(everything, expected)
    assert_same_bits(fitting, expected[fits])


@each_dtype
@pytest.mark.parametrize(
    "bits", [0x7F800000, 0xFF800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F7FFFFF]
)
def test_one_nan_or_overflow_among_ordinary_values_is_rounded_as_astype_does(dtype, bits):
    values = np.linspace(-3, 3, 20_000, dtype=np.float32)
    values.view(np.uint32)[12_345] = bits
    assert_same_bits(converted(values, dtype), values.astype(dtype))


@each_dtype
@pytest.mark.parametrize(
    "part",
    [
        np.s_[:],
        np.s_[:, 1:-2],
        np.s_[::2, ::-1],
        np.s_[:, :3],
        np.s_[1, 1:],
        np.s_[:0],
        np.s_[0, 0, ...],
    ],
    ids=str,
)
@pytest.mark.parametrize("order", "CF")
def test_any_view_is_converted_and_nothing_beside_it_is_written(dtype, part, order):
    wide = np.random.default_rng(0).standard_normal((5, 40_001), np.float32).copy(order)
    for values, target in ((wide, dtype), (wide.astype(dtype), np.float32)):
        got, expected = np.ones_like(values, target), np.ones_like(values, target)
        convert(values[part], got[part])
        expected[part] = values[part]
        assert_same_bits(got, expected)


@each_dtype
def test_only_nan_and_infinity_are_not_finite(dtype):
    assert all_finite(finite(dtype))
    assert all_finite(finite(dtype)[:0])
    others = every(dtype)[~np.isfinite(every(dtype))]
    assert not any(map(all_finite, others[:, None]))


@each_dtype
@pytest.mark.parametrize("factor", [0.3, 2.0**-9, 1e-35])
def test_scaling_rounds_once_from_the_wide_product(dtype, factor):
    values = np.tile(finite(dtype), 2)
    product = values.astype(np.float32 if factor > 1e-30 else np.float64) * factor
    scale_in_place(values, factor)
    assert_same_bits(values, product.astype(dtype))


@each_dtype
@pytest.mark.parametrize("weights", [[1, 1, 1, 1], [1, 1, 1], [3, 1, 2], [5]], ids=str)
def test_a_mean_is_summed_in_float32_in_order_and_rounded_once(dtype, weights):
    rng, rule = np.random.default_rng(0), rules.weighted_mean(weights)
    values = finite(dtype)[np.abs(finite(dtype).astype(np.float32)) < 1e37]
    parts = [np.concatenate([np.roll(values, i), rng.permutation(values)]) for i in weights]
    terms = [part.astype(np.float32) * f for part, f in zip(parts, rule.factors, strict=True)]
    out = np.empty_like(parts[0])
    rules.combine(rule, parts, out)
    assert_same_bits(out, (sum(terms[1:], terms[0]) / rule.divisor).astype(dtype))
