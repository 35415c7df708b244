"""ATTENTION: (q, k, v, mask), read in the option `shapes`. The output reads the result along `result`.

MASK sums its operands into one additive mask, which all the layers that use the same ones share. Each has a pair in
`terms`: a float is multiplied by the first, and a bool stands for the first if it is set and else for the second.
"""

import numpy as np

from tflrun.core.ir import Operator
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.expr import Value, apply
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


def _mask(op: Operator, *arrays: np.ndarray) -> np.ndarray:
    total = np.zeros(op.output.shape, np.float32)
    for x, axes, pair in zip(arrays, op.options["layouts"], np.array(op.options["terms"], np.float32)):
        x = gathered(x, axes, op.output.shape)
        total += np.where(x, *pair) if x.dtype == bool else np.maximum(x, LOWEST) * pair[0]
    return np.maximum(total, op.options["floor"])


def _lower_mask(op: Operator, ctx: Lowering, *values: Value) -> Value:
    terms = []
    for x, axes, (a, b) in zip(values, op.options["layouts"], np.array(op.options["terms"], np.float32)):
        expression = "x0 ? a : b" if x.dtype == bool else "MAX(x0, -FLT_MAX) * a"
        terms.append(apply(expression, np.float32, viewed(x, axes, op.output.shape), a=a, b=b))
    total = " + ".join(f"x{i}" for i in range(len(terms)))
    return apply(f"MAX({total}, lowest)", np.float32, *terms, lowest=np.float32(op.options["floor"]))


define_fused(MASK, _mask, _lower_mask)
