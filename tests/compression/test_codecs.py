"""Each codec against a reference in float64 that shares no code with it."""

import math

import ml_dtypes
import numpy as np
import pytest

from gradnet.tensors.codecs import _indices_of_largest, codec_for, noise_for
from tests.compression.support import CODECS, QUANTIZERS

LENGTHS = [1, 2, 255, 256, 257, 1001, 8192]
BITS = {"bf16": 8, "fp16": 11}

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def encode(name, rows, noise=None):
    codec = codec_for(name, rows.dtype)
    data = np.empty((len(rows), codec.size(rows.shape[1], rows.itemsize)), np.uint8)
    with np.errstate(all="ignore"):
        codec.encode(rows, data, noise)
    return data


def decode(name, data, like, noise=None):
    codec, out = codec_for(name, like.dtype), np.full_like(like, 7)
    with np.errstate(all="ignore"):
        (codec.decode if noise is None else codec.decode_result)(data, out)
    return out


def round_trip(name, rows, noise=None):
    return decode(name, encode(name, rows, noise), rows, noise)


def sample(dtype, length, largest=1.0, rows=3):
    """Magnitudes over several powers of ten, up to `largest`."""
    rng = np.random.default_rng(length)
    values = rng.standard_normal((rows, length)) * 10 ** rng.uniform(-3, 0, (rows, length))
    return (values / np.abs(values).max() * float(largest)).astype(dtype)


def spacing(name, row):
    """The distance between the codec's levels at each value of a float64 row."""
    if name in ("int8", "int4"):
        size, parts = (256, 127) if name == "int8" else (128, 7)
        groups = np.split(np.abs(row), range(size, len(row), size))
        return np.concatenate([np.full(len(group), group.max() / parts) for group in groups])
    exponents = np.frexp(row)[1]
    if name == "fp16":  # Below its normal numbers, the levels are evenly spaced.
        exponents = np.maximum(exponents, math.frexp(np.abs(row).max())[1] - 28)
    return np.ldexp(1.0, exponents - BITS[name])


def largest_of(row, fraction):
    kept = np.argsort(np.abs(row))[-math.ceil(fraction * len(row)) :]
    return np.where(np.isin(np.arange(len(row)), kept), row, 0)


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("noise", [None, noise_for(5)], ids=["nearest", "dithered"])
def test_a_quantizer_errs_by_half_a_level_or_with_noise_by_one(name, noise, dtype):
    info = np.finfo(dtype)
    for length in LENGTHS:
        for largest in (1.0, 3e-20, 7e20, info.tiny * 1e13, info.max):
            rows = sample(dtype, length, largest)
            found = round_trip(name, rows, noise)
            for row, back in zip(rows.astype(np.float64), found, strict=True):
                levels = np.abs(back - row) / spacing(name, row)
                # A row's largest value is never rounded up to a power of two, which might overflow.
                top = np.abs(row) > np.abs(row).max() * (1 - 2.0 ** -BITS.get(name, 60))
                assert (levels <= np.where(top | (noise is not None), 1.001, 0.501)).all()


@pytest.mark.parametrize(("name", "half"), [("bf16", ml_dtypes.bfloat16), ("fp16", np.float16)])
def test_values_that_the_short_type_has_arrive_unchanged(name, half, dtype):
    rows = sample(dtype, 1001).astype(half).astype(dtype)
    for noise in (None, noise_for(3)):
        np.testing.assert_array_equal(round_trip(name, rows, noise), rows)


def test_int4_has_the_bytes_that_journals_hold(dtype):
    data = encode("int4", np.array([[3.5, -0.5, 0, -3.5, 1]], dtype))
    assert data.tobytes() == dtype(3.5).tobytes() + bytes([0x97, 0x2F, 0x00])


@pytest.mark.parametrize("name", QUANTIZERS)
def test_dithered_errors_cancel_over_the_steps(name, dtype):
    rows = sample(dtype, 1001, 0.7, rows=1)
    mean = np.mean([round_trip(name, rows, noise_for(s)) for s in range(300)], 0, np.float64)
    assert (np.abs(mean - rows) < spacing(name, rows[0].astype(np.float64)) / 50).all()


@pytest.mark.parametrize("fraction", [1e-9, 0.01, 0.3, 1.0])
def test_topk_keeps_the_largest_values_exactly(fraction, dtype):
    for length in LENGTHS:
        for largest in (1.0, np.finfo(dtype).tiny * 1e9, np.finfo(dtype).max):
            rows = sample(dtype, length, largest)
            for row, back in zip(rows, round_trip(f"topk:{fraction}", rows), strict=True):
                np.testing.assert_array_equal(back[back != 0], row[back != 0])
                found, best = (np.sort(np.abs(v)) for v in (back, largest_of(row, fraction)))
                np.testing.assert_allclose(found, best, rtol=2**-9)  # Near ties go by index.


@pytest.mark.parametrize(("count", "kept"), [(8192, 256), (8192, 257), (8191, 9), (32, 1)])
def test_topk_chooses_the_same_indices_as_a_plain_sort(dtype, count, kept):
    rows = np.random.default_rng(0).integers(-500, 500, (4, count)).astype(dtype)  # With ties.
    rows[1] = 0
    rows[2, :: count // 8] = 999  # All in one column of the fold.
    expected = np.sort(np.argsort(abs(rows), axis=1, kind="stable")[:, count - kept :], axis=1)
    np.testing.assert_array_equal(_indices_of_largest(rows, kept), expected)


@pytest.mark.parametrize("fraction", [1e-9, 0.002, 0.01, 0.3, 1.0])
def test_a_topk_result_has_the_largest_values_within_a_level_and_gives_back_the_rest(
    fraction, dtype
):
    name = f"topk:{fraction}"
    for length in LENGTHS:
        for largest in (1.0, np.finfo(dtype).tiny * 1e9, np.finfo(dtype).max):
            rows = sample(dtype, length, largest)
            data = encode(name, rows, noise_for(4))
            found, returned = decode(name, data, rows, noise_for(4)), np.zeros_like(rows)
            sent = encode(name, rows[:, ::-1].copy())
            codec_for(name, rows.dtype).give_back(returned, sent, data)
            assert not returned[found != 0].any()
            share = 2.5 * fraction if length == 8192 and fraction == 0.01 else fraction
            for row, back in zip(rows.astype(np.float64), found, strict=True):
                due = (largest_of(row, share) != 0) | (back != 0)
                assert np.abs(back - row)[due].max() <= np.abs(row).max() / 126.9


@pytest.mark.parametrize("name", CODECS)
def test_zeros_stay_zero_and_the_tiniest_values_stay_tiny(name, dtype):
    info = np.finfo(dtype)
    for noise in (None, noise_for(1)):
        assert not round_trip(name, np.zeros((2, 300), dtype), noise).any()
        for largest in (info.smallest_subnormal, info.smallest_subnormal * 100, info.tiny):
            rows = sample(dtype, 300, largest)
            assert np.abs(round_trip(name, rows, noise) - rows).max() <= largest


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_its_row_alone(name, bad, dtype):
    for length in LENGTHS:
        for largest in (1.0, np.finfo(dtype).max):
            rows = sample(dtype, length, largest)
            rows[1, length // 3] = bad
            assert np.isfinite(round_trip(name, rows)).all(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize("name", CODECS)
def test_a_row_gets_the_same_bytes_whatever_rows_are_around_it(name, dtype):
    for length in LENGTHS:
        rows = sample(dtype, length, rows=4)
        rows[2] = 1  # All ties.
        before = rows.copy()
        alone = [encode(name, row[None], noise_for(2))[0] for row in rows]
        np.testing.assert_array_equal(encode(name, rows, noise_for(2)), alone)
        np.testing.assert_array_equal(rows, before)


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("noise", [None, noise_for(5)], ids=["contribution", "result"])
def test_any_bytes_decode_and_each_row_by_itself(name, noise, dtype):
    for length in LENGTHS:
        rows = sample(dtype, length)
        data, expected = encode(name, rows, noise), round_trip(name, rows, noise)
        for seed in range(10):
            data[1] = np.random.default_rng(seed).integers(256, size=data.shape[1])
            np.testing.assert_array_equal(decode(name, data, rows, noise)[::2], expected[::2])
