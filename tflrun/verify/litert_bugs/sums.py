"""LiteRT adds up long float sums one by one in the type of their terms, where tflrun's formulas use a wider one."""

import math
from collections.abc import Callable

import numpy as np

from tflrun.core.ir import Operator
from tflrun.ops import reference
from tflrun.ops.index import scatter
from tflrun.ops.reduce import pool
from tflrun.verify.compare import FLOAT16_TOLERANCE, OPERATOR_TOLERANCE, relative_error
from tflrun.verify.litert_bugs.base import Arrays, KnownBug

TERMS: dict[str, Callable[[Operator], int]] = {  # of the longest sum that runs in another order than LiteRT's
    **dict.fromkeys(("SUM", "MEAN"), lambda op: op.inputs[0].size // op.output.size),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"), lambda op: op.output.shape[-1]),
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D"), pool.global_taps),
    "CUMSUM": lambda op: op.inputs[0].shape[op.inputs[1].value.item()],
    "UNSORTED_SEGMENT_SUM": lambda op: op.inputs[1].size,
    "SCATTER_ND": lambda op: math.prod(op.inputs[0].shape[:-1]),
    "STABLEHLO_SCATTER": scatter.summed_rows,
}


def long_sum(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    """It counts only if LiteRT has used up half the tolerance, and is no further off than its roundings can explain."""
    if results[0].dtype != np.float32 or (terms := TERMS[op.name](op)) < 1024:
        return None
    error = relative_error(results[0], reference.evaluate(op, inputs)[0])
    if not OPERATOR_TOLERANCE / 2 < error <= terms * 2.0**-24:
        return None
    return KnownBug(f"LiteRT's float32 sums of {terms} terms are off by {error:.2g}")


def has_float16_arithmetic() -> bool:
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return not {"AVX512_SPR", "ASIMDHP"}.isdisjoint([*extensions.get("baseline", ()), *extensions.get("found", ())])


def float16_products(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    """On a processor with float16 arithmetic, XNNPACK's accumulators are float16 too. The bounds are as above."""
    if any(x.dtype != np.float16 for x in (*inputs[:2], results[0])) or not has_float16_arithmetic():
        return None
    channels = results[0].shape[-1]
    terms = inputs[1].size // channels if op.name != "BATCH_MATMUL" else math.prod(inputs[1].shape[-2:]) // channels
    error = relative_error(results[0], reference.evaluate(op, inputs)[0])
    if not FLOAT16_TOLERANCE / 2 < error <= math.sqrt(terms) * 2.0**-10:  # the roundings of products have random signs
        return None
    return KnownBug(f"LiteRT's float16 sums of {terms} products are off by {error:.2g}")
