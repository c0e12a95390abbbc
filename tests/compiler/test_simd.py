import numpy as np
import pytest

from histomode._compiler import simd
from histomode._compiler.jit import kernel


@simd.simd_intrinsic
def emit_float_operations(code, first, second, scale, out):
    zero = code.constant(0)
    a, b = first.vector(zero, 16), second.vector(zero, 16)
    results = [
        (a + b) * scale - 0.5,
        a / b,
        a.minimum(b),
        a.maximum(0),
        a.multiply_add(second[zero], b),
        (a > b).select(a, -1),
        (a * a).resize(8),
    ]
    for row, result in enumerate(results):
        out[code.constant(16 * row)] = result


@kernel
def run_float_operations(first, second, scale, out):
    emit_float_operations(first, second, scale, out)


@simd.simd_intrinsic
def emit_division(code, dividends, divisors, out):
    with code.loop(code.constant(0), out.size, out.lanes) as index:
        (out[index],) = simd.divide_rounding([dividends.vector(index)], divisors.vector(index))


@kernel
def run_division(dividends, divisors, out):
    emit_division(dividends, divisors, out)


@kernel
def run_pack_flag_bits(flags, start, stop, expected):
    return simd.pack_flag_bits(flags, start, stop, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_vectors_match_numpy(dtype):
    a, b = np.random.default_rng(0).uniform(-9, 9, (2, 16)).astype(dtype)
    actual = np.empty((7, 16), dtype)
    run_float_operations(a, b, 1.5, actual)
    expected = [(a + b) * 1.5 - 0.5, a / b, np.minimum(a, b), a.clip(0), a * b[0] + b]
    expected += [np.where(a > b, a, -1), np.floor(a * a)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_divide_rounding_matches_integer_arithmetic(dtype):
    random = np.random.default_rng(0)
    dividends = random.integers(0, np.iinfo(dtype).max // 2, 4096)
    divisors = random.integers(1, 300, 4096)
    actual = np.empty(4096, dtype)
    run_division(dividends.astype(dtype), divisors.astype(dtype), actual)
    np.testing.assert_array_equal(actual, (2 * dividends + divisors) // (2 * divisors))


@pytest.mark.parametrize(("start", "stop"), [(0, 100), (3, 20), (60, 100), (100, 100)])
@pytest.mark.parametrize("expected", [False, True])
def test_pack_flag_bits_matches_reference(start, stop, expected):
    flags = np.random.default_rng(0).integers(0, 3, 100, np.uint8)
    reference = sum(1 << bit for bit, flag in enumerate(flags[start:stop][:64]) if bool(flag) == expected)
    assert run_pack_flag_bits(flags, start, stop, expected) % 2**64 == reference
