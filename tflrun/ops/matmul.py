"""BATCH_MATMUL, as a convolution with a group for each matrix on the right."""

import math
from typing import Any

import numpy as np

from tflrun.errors import Invalid, require
from tflrun.ir import Operator, Shape
from tflrun.kernels.conv.value import Convolution
from tflrun.kernels.values import Value, constant
from tflrun.kernels.window import Window
from tflrun.ops.registry import FLOAT, Lowering, define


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
    try:
        return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)
    except ValueError:
        raise Invalid(problem) from None


def _reference(op: Operator, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _flipped(a.astype(np.float64), op.options.get("adj_x", False)) @ _flipped(b, op.options.get("adj_y", False))


def _lower(op: Operator, ctx: Lowering, a: Value, b: Value) -> Value:
    a, b = _flipped(a, op.options.get("adj_x", False)), _flipped(b, not op.options.get("adj_y", False))
    (*batch, rows, columns), depth = op.output.shape, a.columns
    if depth == 0:
        return constant(0, a.dtype).broadcast(op.output.shape)
    groups = 1 if b.size == columns * depth else math.prod(batch)
    a = a.broadcast((*batch, rows, depth))
    pixels = a.size // (groups * depth)
    x = a.reshape((groups, pixels, depth)).transpose((1, 0, 2)).reshape((pixels, 1, 1, groups * depth))
    weights = (b if groups == 1 else b.broadcast((*batch, columns, depth))).reshape((groups * columns, depth))
    bias = constant(np.zeros(groups * columns, a.dtype))
    products = Convolution((pixels, 1, 1, groups * columns), a.dtype, (x, weights, bias), Window())
    return ctx.store(products).reshape((pixels, groups, columns)).transpose((1, 0, 2))


def _refuses(op: Operator) -> str | None:
    return None if op.inputs[1].dtype == np.float32 else f"float32 by {op.inputs[1].dtype.name}"


define("BATCH_MATMUL", FLOAT, _infer, _reference, _lower, inputs=(2, 2), refuses=_refuses)
