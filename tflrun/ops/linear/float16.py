"""The float16 forms that LiteRT has only in XNNPACK, its default delegate: computed in float32, and rounded once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflrun.core.ir import Operand, Operator
from tflrun.kernels.expr import Value
from tflrun.ops.elementwise.convert import converted
from tflrun.ops.registry import Definition, Lowering

_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
VIA_FLOAT32 = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "AVERAGE_POOL_2D"),
    *("SUB", "DIV", "SQUARED_DIFFERENCE", *_REDUCTIONS),
    *("RELU", "RELU6", "RELU_N1_TO_1", "ELU", "HARD_SWISH", "PRELU"),
    *("ABS", "CEIL", "EXP", "LOG", "RSQRT", "SQRT", "SQUARE"),
)
_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)


def in_float16(op: Operator) -> bool:
    """Whether this is one of those forms."""
    return op.name in VIA_FLOAT32 and any(x.dtype == _HALF for x in op.inputs[:1])


def _widened(op: Operator) -> Operator:
    """For int8 weights XNNPACK quantises the input asymmetrically, whatever the file says."""

    def retyped(x: Operand) -> Operand:
        return replace(x, dtype=_SINGLE, stored=None) if x.dtype == _HALF else x

    op = replace(op, options={**op.options, "asymmetric_quantize_inputs": True})
    return replace(op, operands=tuple(x and retyped(x) for x in op.operands), outputs=tuple(map(retyped, op.outputs)))


def _mixture(op: Operator) -> str | None:
    """Only axes, a bias and the weights of a dynamic-range FULLY_CONNECTED may have another type than the input."""
    second = {"FULLY_CONNECTED": np.int8}.get(op.name, np.int32 if op.name in _REDUCTIONS else _HALF)
    others = (x for x in (*op.inputs[1:2], *op.outputs) if x.dtype != _HALF and (x in op.outputs or x.dtype != second))
    return next((f"float16 with {x.packed or x.dtype.name}" for x in others), None)


def extended(plain: Definition) -> Definition:
    """An operator of one output that takes float16 as well."""

    def refuses(op: Operator) -> str | None:
        return _mixture(op) or plain.refuses(_widened(op)) if in_float16(op) else plain.refuses(op)

    def infer(op: Operator) -> Any:
        return plain.infer(_widened(op) if in_float16(op) else op)

    def reference(op: Operator, *arrays: np.ndarray | None) -> Any:
        if not in_float16(op):
            return plain.reference(op, *arrays)
        wide = (x.astype(_SINGLE) if x is not None and x.dtype == _HALF else x for x in arrays)
        return np.asarray(plain.reference(_widened(op), *wide), _SINGLE)

    def lower(op: Operator, ctx: Lowering, *values: Value | None) -> Value | Sequence[Value]:
        assert plain.lower is not None
        if not in_float16(op):
            return plain.lower(op, ctx, *values)
        results = plain.lower(
            _widened(op), ctx, *(converted(x, _SINGLE) if x and x.dtype == _HALF else x for x in values)
        )
        return converted(results if isinstance(results, Value) else results[0], _HALF)

    return replace(
        plain, dtypes=(*plain.dtypes, "float16"), refuses=refuses, infer=infer, reference=reference, lower=lower
    )
