"""LiteRT's fixed-point arithmetic in NumPy. `kernels/codegen/fixed_point.cl` is its twin on the device."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

INT32_MAX = 2**31 - 1
_ROOT_HALF = round(2**30.5)  # in Q0.31


def round_away(x: ArrayLike) -> np.ndarray:
    """Round to the nearest whole number, ties away from zero."""
    x = np.asarray(x)
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def limits(dtype: DTypeLike) -> tuple[int, int]:
    info = np.iinfo(np.dtype(dtype).name)
    return int(info.min), int(info.max)


def saturate(x: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(np.clip(x, *limits(dtype))).astype(dtype)


def multiplier(ratio: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Write `ratio` as m * 2**(e - 31) and return (m, e)."""
    fraction, e = np.frexp(np.asarray(ratio, np.float64))
    m = round_away(fraction * 2**31).astype(np.int64)
    carry = m == 2**31
    m, e = np.where(carry, m // 2, m), e + carry
    vanishes = e < -31
    return np.where(vanishes, 0, m).astype(np.int32), np.where(vanishes, 0, e).astype(np.int32)


def high_mul(a: ArrayLike, b: ArrayLike, bits: int = 31) -> np.ndarray:
    """The rounded product of two fixed-point numbers with `bits` fractional bits."""
    product = np.asarray(a, np.int64) * np.asarray(b, np.int64)
    return np.minimum((product + (1 << (bits - 1))) >> bits, (1 << bits) - 1)


def shift_round(x: ArrayLike, shift: ArrayLike) -> np.ndarray:
    """x / 2**shift, ties away from zero."""
    x, shift = np.asarray(x, np.int64), np.asarray(shift, np.int64)
    return np.sign(x) * ((np.abs(x) + ((1 << shift) >> 1)) >> shift)


def rescale(x: ArrayLike, m: ArrayLike, e: ArrayLike) -> np.ndarray:
    """x * m * 2**(e - 31) with LiteRT's two roundings. A shift by 32 or more wraps, as on x86-64 and in OpenCL."""
    e = np.asarray(e, np.int64)
    shifted = (np.asarray(x, np.int64) << np.maximum(e, 0) % 32).astype(np.int32)
    return shift_round(high_mul(shifted, m), np.maximum(-e, 0))


def reciprocal(x: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """For positive x = (1 + f) * 2**k, return 1 / (1 + f) in Q0.31 (three Newton steps) and k."""
    x = np.asarray(x, np.int64)
    k = np.frexp(x.astype(np.float64))[1].astype(np.int64) - 1
    half = np.where(k <= 30, x << np.maximum(30 - k, 0), x >> np.maximum(k - 30, 0))
    estimate = 1515870810 + high_mul(half, -1010580540)  # 48/17 - 32/17 * half, in Q2.29
    for _ in range(3):
        estimate = estimate + 4 * high_mul(estimate, (1 << 29) - high_mul(half, estimate))
    return np.minimum(2 * estimate, INT32_MAX), k


def exp_negative(x: ArrayLike) -> np.ndarray:
    """exp(x) for x <= 0, from Q5.26 to Q0.31: a Taylor series on the last quarter, times a factor per bit."""
    x = np.asarray(x, np.int64)
    quarter = 1 << 24
    last = (x & (quarter - 1)) - quarter
    t = (last << 5) + (1 << 28)  # the distance from -1/8
    t2 = high_mul(t, t)
    t3, t4 = high_mul(t2, t), high_mul(t2, t2)
    series = t + shift_round(high_mul(shift_round(t4, 2) + t3, round(2**31 / 3)) + t2, 1)
    centre = round(math.exp(-1 / 8) * 2**31)
    result = centre + high_mul(centre, series)
    for bit in range(7):
        factor = round(math.exp(-(2.0 ** (bit - 2))) * 2**31)
        result = np.where((last - x) & (quarter << bit), high_mul(result, factor), result)
    return np.where(x == 0, INT32_MAX, result)


def to_int32(x: np.ndarray) -> np.ndarray:
    """Floats cut towards zero. What does not fit, NaN too, becomes the lowest integer, as on x86-64."""
    return np.where(np.abs(x) < 2**31, x, -(2**31)).astype(np.int32)


def inverse_root(x: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """1 / sqrt(x) as (m, e), by five Newton steps in Q3.28. Below 2, x counts as 1."""
    x = np.asarray(x, np.int64)
    pairs = (29 - np.frexp(np.maximum(x, 1))[1]) >> 1  # of bits, by which x moves into [2**27, 2**29)
    half = shift_round(np.where(pairs < 0, x >> -2 * np.minimum(pairs, 0), x << 2 * np.maximum(pairs, 0)) >> 1, 1)
    root = np.full(x.shape, 1 << 28)
    for _ in range(5):
        cube = np.minimum(high_mul(high_mul(root, root), root) << 6, INT32_MAX)
        root = np.minimum((high_mul(3 << 27, root) - high_mul(half, cube)) << 3, INT32_MAX)
    m, e = high_mul(root, _ROOT_HALF), pairs - 11
    return np.where(x < 2, INT32_MAX, m << np.maximum(e, 0)), np.where(x < 2, 0, np.minimum(e, 0))


def logarithm(x: ArrayLike) -> np.ndarray:
    """log(x) for x >= 1, from Q12.19 to Q5.26: a multiple of log(2) / 2, and a rational function of the rest."""
    x = np.asarray(x, np.int64)
    zeros, lower_zeros = (31 - np.frexp(value)[1].astype(np.int64) for value in (x, high_mul(x, _ROOT_HALF)))
    r = np.minimum(np.minimum(2 * high_mul(x << zeros, _ROOT_HALF), x << lower_zeros), INT32_MAX)
    power = np.maximum(((11 - zeros) << 25) + (1 << 23), ((12 - lower_zeros) << 25) - (1 << 23))
    centre = round(2**30.75)
    p, q = (r + centre + 1) >> 1, 2 * (r - centre)
    square = high_mul(q, q)
    above = high_mul(q, r) + high_mul(high_mul(q, square), 117049297)
    below = high_mul(p, 1057819769 + q + high_mul(127690142, square)) + high_mul(638450708, q)
    inverse, _ = reciprocal((below + 2**31) >> 1)
    return 2 * (high_mul(power, round(math.log(2) * 2**31)) + high_mul(shift_round(above, 6), inverse))
