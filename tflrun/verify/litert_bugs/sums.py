"""LiteRT adds up long float sums one by one in float32, where tflrun's formulas use float64."""

import math
from collections.abc import Callable

import numpy as np

from tflrun.core.ir import Operator
from tflrun.ops import reference
from tflrun.ops.index import scatter
from tflrun.ops.reduce import pool
from tflrun.verify.compare import OPERATOR_TOLERANCE, relative_error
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
