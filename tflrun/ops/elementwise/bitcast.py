"""The same bytes as another type, lowest byte first."""

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.codegen.emitter import c_type
from tflrun.kernels.expr import Position, Value, apply
from tflrun.ops.registry import MOVABLE, declared_type, define

_TYPES = (*MOVABLE, "uint16", "uint32", "uint64", "float64", "complex64")


def _infer(op: Operator) -> Shape:
    x, old, new = op.inputs[0], op.inputs[0].dtype.itemsize, op.output.dtype.itemsize
    if new <= old:
        return x.shape if new == old else (*x.shape, old // new)
    require(x.shape[-1:] == (new // old,), f"the last axis of {x.describe()} must have the length {new // old}")
    return x.shape[:-1]


def _renamed(x: Value, dtype: np.dtype) -> Value:
    return apply(f"as_{c_type(dtype)}(x0)", dtype, x, cost=0)


def reinterpreted(x: Value, dtype: np.dtype) -> Value:
    """A narrower type adds a last axis. A wider type needs one that it fills, and leaves it with length 1."""
    old, new = x.dtype.itemsize, dtype.itemsize
    x, word = _renamed(x, np.dtype(f"u{old}")), np.dtype(f"u{new}")
    if new < old:
        x = apply(f"x0 >> {8 * new} * x1", word, x.reshape((*x.shape, 1)), Position.along((old // new,), 0))
    elif new > old:
        parts = [x.slice(len(x.shape) - 1, i, 1) for i in range(new // old)]
        joined = " | ".join(f"({c_type(word)})x{i} << {8 * old * i}" for i in range(len(parts)))
        x = apply(joined, word, *parts, cost=2 * len(parts))
    return _renamed(x, dtype)


define(
    "BITCAST",
    _TYPES,
    _infer,
    lambda op, x: x.ravel().view(op.output.dtype),
    lambda op, ctx, x: reinterpreted(x, op.output.dtype),
    result_type=declared_type,
    refuses=lambda op: None if op.output.dtype.name in _TYPES else f"to {op.output.dtype.name}",
)
