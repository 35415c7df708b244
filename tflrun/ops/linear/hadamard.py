"""The Walsh-Hadamard transform that ai-edge-quantizer puts before a quantised layer, to spread its outliers.

The sums are made in LiteRT's order, since their last bit can decide a quantisation step in that layer.
"""

import math

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant
from tflrun.ops.registry import FLOAT, Lowering, define, flexible_options

_SIGNS = np.array([[1], [-1]], np.float32)


def _size(op: Operator) -> int:
    """LiteRT reads the other option, `random_binary_vector`, and never uses it."""
    with flexible_options(op) as given:
        return int(given["hadamard_size"])


def _infer(op: Operator) -> Shape:
    x, size = op.inputs[0], _size(op)
    require(x.rank in (2, 3), f"the input {list(x.shape)} must have two or three axes")
    fits = size > 0 and size.bit_count() == 1 and x.shape[-1] % size == 0
    require(fits, f"the size {size} must be a power of two that divides {x.shape[-1]}")
    return x.shape


def _pairings(op: Operator) -> list[Shape]:
    """For each round, a shape whose middle axis has the two numbers that become their sum and their difference."""
    return [(op.output.size >> bit + 1, 2, 1 << bit) for bit in range(_size(op).bit_length() - 1)]


def _norm(op: Operator) -> np.float32:
    return np.float32(1 / math.sqrt(_size(op)))


def _reference(op: Operator, x: np.ndarray) -> np.ndarray:
    for shape in _pairings(op):
        x = x.reshape(shape)
        x = x[:, :1] + _SIGNS * x[:, 1:]
    return x * _norm(op)


def _lower(op: Operator, ctx: Lowering, x: Value) -> Value:
    for shape in _pairings(op):
        first, second = (x.reshape(shape).slice(1, start, 1).broadcast(shape) for start in (0, 1))
        x = ctx.store(apply("x0 + x2 * x1", np.float32, first, second, constant(_SIGNS), cost=1))
    return apply("x0 * norm", np.float32, x.reshape(op.output.shape), cost=1, norm=_norm(op))


define("aeq.hadamard_rotation", FLOAT, _infer, _reference, _lower, builtin=False)
