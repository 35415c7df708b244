"""NORM: (x, gain, bias), read as the rows of the option `shape`. The output reads the result along `result`."""

import numpy as np

from tflrun.core.ir import Operator
from tflrun.kernels.expr import Value, apply
from tflrun.kernels.reduce.norm import Norm
from tflrun.kernels.strides import dense
from tflrun.ops.fused.layouts import gathered, viewed
from tflrun.ops.registry import Lowering, define_fused

NORM = "NORM"


def _reference(op: Operator, *arrays: np.ndarray | None) -> np.ndarray:
    o = op.options
    x, gain, bias = (a if a is None else gathered(a, axes, o["shape"]) for a, axes in zip(arrays, o["layouts"]))
    assert x is not None
    x = x - x.mean(axis=1, keepdims=True, dtype=np.float64) * o["centred"]
    y = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + o["epsilon"]) * o["factor"]
    y = y * (1 if gain is None else gain) + (0 if bias is None else bias) + o["offset"]
    return gathered(y, o["result"], op.output.shape)


def _lower(op: Operator, ctx: Lowering, *values: Value | None) -> Value:
    o = op.options
    x, gain, bias = (value and viewed(value, axes, o["shape"]) for value, axes in zip(values, o["layouts"]))
    assert x is not None
    y: Value = Norm.of(x, o["centred"], o["epsilon"])
    if o["factor"] != 1:
        y = apply("x0 * factor", y.dtype, y, cost=1, on_vectors=True, factor=np.float32(o["factor"]))
    y = apply("x0 * x1", y.dtype, y, gain, cost=1, on_vectors=True) if gain else y
    y = apply("x0 + x1", y.dtype, y, bias, cost=1, on_vectors=True) if bias else y
    if o["offset"]:
        y = apply("x0 + offset", y.dtype, y, cost=1, on_vectors=True, offset=np.float32(o["offset"]))
    if o["result"] == dense(y.size):
        return y
    return apply("x0", y.dtype, viewed(ctx.store(y), o["result"], op.output.shape), cost=0)


define_fused(NORM, _reference, _lower)
