"""BATCH_MATMUL, as a convolution with a group for each matrix on the right."""

import math
from typing import Any

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import Invalid, require
from tflrun.kernels.expr import Value, constant
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.window.geometry import Window
from tflrun.ops.linear import weighted
from tflrun.ops.linear.operands import check_channels, refuses_types
from tflrun.ops.linear.product import Product, arranged
from tflrun.ops.registry import FLOAT, Lowering, declared_type, define


def _flipped(x: Any, wanted: bool) -> Any:
    rank = len(x.shape)
    return x.transpose((*range(rank - 2), rank - 1, rank - 2)) if wanted else x


def _infer(op: Operator) -> Shape:
    a, b = op.inputs
    problem = f"the shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied"
    require(min(a.rank, b.rank) >= 2, problem)
    rows, depth = a.shape[-2:][:: -1 if op.options.get("adj_x") else 1]
    other_depth, columns = b.shape[-2:][:: -1 if op.options.get("adj_y") else 1]
    require(depth == other_depth, problem)
    check_channels(op, columns)
    try:
        return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)
    except ValueError:
        raise Invalid(problem) from None


def _reference(op: Operator, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = _flipped(a, op.options.get("adj_x", False)), _flipped(b, op.options.get("adj_y", False))
    return weighted.evaluate(op, np.matmul, a, b)


def _lower(op: Operator, ctx: Lowering, a: Value, b: Value) -> Value:
    a, b = _flipped(a, op.options.get("adj_x", False)), _flipped(b, not op.options.get("adj_y", False))
    (*batch, rows, columns), depth = op.output.shape, a.columns
    if depth == 0:
        zero = op.output.zero_point if op.output.dtype == np.int8 else 0
        return constant(zero, op.output.dtype).broadcast(op.output.shape)
    matrices = (1,) * (len(batch) + 2 - len(b.shape)) + b.shape[:-2]
    own = [axis for axis, length in enumerate(matrices) if length > 1]
    shared = [axis for axis in range(len(batch) + 1) if axis not in own]
    order, groups = (*shared, *own, len(batch) + 1), math.prod(matrices)
    pixels = op.output.size // (groups * columns)
    x = a.broadcast((*batch, rows, depth)).transpose(order).reshape((pixels, 1, 1, groups * depth))
    product = Product(Convolution, Window(), x, arranged(ctx, b, (groups * columns, depth)))
    results = ctx.store(weighted.lowered(op, ctx, product, groups=groups))
    return results.reshape([op.output.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


define(
    "BATCH_MATMUL",
    (*FLOAT, "int8", "int16"),
    _infer,
    _reference,
    _lower,
    inputs=(2, 2),
    weights=(1,),
    result_type=declared_type,
    refuses=refuses_types,
    remark="As in LiteRT, an integer input by a matrix with a scale for each channel gives zeros.",
)
