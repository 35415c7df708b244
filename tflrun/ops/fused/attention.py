"""ATTENTION: (q, k, v, mask), read in the option `shapes`. The output reads the result along `result`.

MASK applies its operands in turn to a score of 0. That gives one additive mask, which all the layers that use the same
ones share. Each has a pair in `terms`. A float is multiplied by the first and added. A bool that differs from the
second replaces the score by the first.
"""

import numpy as np

from tflrun.core.ir import Operator
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.expr import Value, apply, constant
from tflrun.ops.fused.layouts import gathered, viewed
from tflrun.ops.registry import Lowering, define_fused

ATTENTION, MASK = "ATTENTION", "MASK"
LOWEST = float(np.finfo(np.float32).min)


def causal_pattern(queries: int, keys: int) -> np.ndarray:
    """Which keys each query sees."""
    return np.tri(queries, keys, keys - queries, bool)


def _reference(op: Operator, *arrays: np.ndarray) -> np.ndarray:
    o = op.options
    q, k, v, *masks = map(gathered, arrays, o["layouts"], o["shapes"])
    k, v = (np.repeat(x.astype(np.float64), len(q) // len(x), axis=0) for x in (k, v))
    scores = (q @ k.swapaxes(1, 2) * o["scale"] + sum(masks)).astype(np.float32)
    if o["causal"]:
        scores = np.where(causal_pattern(*scores.shape[1:]), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True, initial=LOWEST), dtype=np.float64)
    return gathered(weights @ v / weights.sum(axis=2, keepdims=True), o["result"], op.output.shape)


def _lower(op: Operator, ctx: Lowering, *values: Value) -> Value:
    o = op.options
    q, k, v, *masks = map(viewed, values, o["layouts"], o["shapes"])
    result = Attention.of(q, k, v, masks[0] if masks else None, o["scale"], o["causal"])
    return viewed(ctx.store(result), o["result"], op.output.shape)


define_fused(ATTENTION, _reference, _lower)


def _lowest_sum(factor: float) -> np.float32:
    """LiteRT's ADD stops at the lowest float, and the scores are scaled after that."""
    return np.float32(LOWEST) * np.float32(min(abs(factor), 1))


def _mask(op: Operator, *arrays: np.ndarray) -> np.ndarray:
    total = np.zeros(op.output.shape, np.float32)
    for x, axes, (a, keeps) in zip(arrays, op.options["layouts"], op.options["terms"]):
        x = gathered(x, axes, op.output.shape)
        if keeps is None:
            total = np.maximum(total + x * np.float32(a), _lowest_sum(a))
        else:
            total = np.where(x == keeps, total, np.float32(a))
    return np.maximum(total, op.options["floor"])


def _lower_mask(op: Operator, ctx: Lowering, *values: Value) -> Value:
    total: Value = constant(np.float32(0))
    for x, axes, (a, keeps) in zip(values, op.options["layouts"], op.options["terms"]):
        x = viewed(x, axes, op.output.shape)
        if keeps is None:
            total = apply("MAX(x1 + x0 * a, low)", np.float32, x, total, a=np.float32(a), low=_lowest_sum(a))
        else:
            total = apply("x0 ? x1 : a" if keeps else "x0 ? a : x1", np.float32, x, total, a=np.float32(a))
    return apply("MAX(x0, lowest)", np.float32, total, lowest=np.float32(op.options["floor"]))


define_fused(MASK, _mask, _lower_mask)
