"""The logistic function and tanh to the last bit of LiteRT's: Eigen's for floats, and gemmlowp's for int16."""

import math
from functools import cache

import numpy as np

from tflrun.core import fixed_point
from tflrun.kernels.expr import View, constant

_ONE = 2**15 - 1
_F = np.float32


def tanh(x: np.ndarray) -> np.ndarray:
    x = np.clip(x, _F(-7.90738964), _F(7.90738964))
    square = x * x
    above = np.polyval(np.array([1.394553628e-8, 2.102733560e-5, 3.520756727e-3, 1.340216100e-1], _F), square)
    below = np.polyval(np.array([8.015776984e-7, 3.326951409e-4, 2.597254514e-2, 4.673548340e-1, 1], _F), square)
    return (square * x * above + x) / below


def logistic(x: np.ndarray) -> np.ndarray:
    """e / (1 + e), where e is the square of exp(x / 2) = 2**m * exp(r)."""
    half = np.clip(x, _F(-104), _F(16.6355324)) * _F(0.5)
    m = np.floor(half * _F(1.44269504) + _F(0.5))
    r = m * _F(2.12194440e-4) + (half - m * _F(0.693359375))
    square = r * r
    even, odd = square * _F(4.18986678e-2) + _F(0.499991417), square * _F(8.33471306e-3) + _F(0.166668773)
    e = np.square(np.ldexp(square * (r * odd + even) + (r + 1), m.astype(np.int32)))
    return e / (1 + e)


def _times(a: np.ndarray | int, b: np.ndarray | int) -> np.ndarray:
    return fixed_point.high_mul(a, b, 15)


def _exp_negative(x: np.ndarray, fraction_bits: int) -> np.ndarray:
    """exp(x) in Q0.15 for x <= 0: a Taylor series on the last quarter, times a factor for each higher bit."""
    quarter = 1 << (fraction_bits - 2)
    last = (x & (quarter - 1)) - quarter
    t = (last << (15 - fraction_bits)) + (1 << 12)  # the distance from -1/8
    t2 = _times(t, t)
    tail = _times(fixed_point.shift_round(_times(t2, t2), 2) + _times(t2, t), round(2**15 / 3))
    centre = round(math.exp(-1 / 8) * 2**15)
    result = np.minimum(centre + _times(centre, t + fixed_point.shift_round(tail + t2, 1)), _ONE)
    for bit in range(17 - fraction_bits):
        factor = round(math.exp(-(2.0 ** (bit - 2))) * 2**15)
        result = np.where((last - x) & (quarter << bit), _times(result, factor), result)
    return np.where(x == 0, _ONE, result)


def _twice_reciprocal(x: np.ndarray) -> np.ndarray:
    """2 / (1 + x) from Q0.15 to Q2.13, by three Newton steps."""
    half = (x + _ONE + 1) >> 1
    estimate = round(48 / 17 * 2**13) + _times(half, round(-32 / 17 * 2**13))
    for _ in range(3):
        estimate = estimate + 4 * _times(estimate, (1 << 13) - _times(half, estimate))
    return estimate


def _all_shorts() -> np.ndarray:
    return np.arange(1 << 16).astype(np.int16).astype(np.int64)


@cache
def logistic_table() -> View:
    """From Q3.12 to Q0.15. As in `tanh_table`, the index is the bits of an int16."""
    x = _all_shorts()
    positive = np.minimum(2 * _twice_reciprocal(_exp_negative(-np.abs(x), 12)), _ONE)
    return constant(np.select([x > 0, x < 0], [positive, _ONE - positive], 1 << 14), np.int16)


@cache
def tanh_table(fraction_bits: int) -> View:
    x = _all_shorts()
    magnitude = 4 * (_twice_reciprocal(_exp_negative(-np.abs(x), fraction_bits - 1)) - (1 << 13))
    return constant(np.sign(x) * np.minimum(magnitude, _ONE), np.int16)


def look_up(table: View, x: np.ndarray) -> np.ndarray:
    assert table.data is not None
    return table.data[x].astype(np.int64)
