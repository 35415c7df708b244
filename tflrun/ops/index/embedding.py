"""Rows of a table, chosen by their numbers. A quantised table stays so in memory, and only those rows are scaled."""

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.elementwise.narrow import floats
from tflrun.kernels.expr import Value, apply, constant
from tflrun.ops import quantized as q
from tflrun.ops.index.gather import check_indices, gather_nd, lower_gather_nd
from tflrun.ops.linear.operands import block_size, check_blocks, scales_of, stored_scales
from tflrun.ops.registry import MOVABLE, Lowering, declared_type, define


def _scaled(op: Operator) -> bool:
    return op.output.dtype != op.inputs[1].dtype


def _refuses(op: Operator) -> str | None:
    table, result = op.inputs[1], op.output.dtype.name
    if _scaled(op):
        known = q.is_byte(table) and result in ("float32", "float16")
    else:
        known = not (table.packed or block_size(table))
    return None if known else f"a table of {table.packed or table.dtype.name} to {result}"


def _infer(op: Operator) -> Shape:
    indices, table = op.inputs
    check_indices(op, 0)
    require(
        indices.rank == 1 and table.rank >= 2 and table.size, f"{indices.describe()} cannot index {table.describe()}"
    )
    if block_size(table):
        check_blocks(table)
    elif _scaled(op):
        q.check_scales(table, per_channel=True, pruned=True)
        assert table.quantization is not None
        count, axis = len(scales_of(table)), table.quantization.axis
        require(
            count == 1 or (count, axis) == (table.shape[0], 0), "the table must have one scale, or one for each row"
        )
        require(not table.quantization.zero_points.any(), "the table must have the zero point 0")
    return indices.shape + table.shape[1:]


def _scales(op: Operator) -> np.ndarray:
    """[rows, runs of a row that share a scale], or one for all."""
    scales = stored_scales(op.inputs[1])
    return scales.reshape(op.inputs[1].shape[0] if len(scales) > 1 else 1, -1)


def _reference(op: Operator, indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    rows = gather_nd(op, table, indices[:, None])
    if not _scaled(op):
        return rows
    scales = _scales(op)[indices] if len(_scales(op)) > 1 else _scales(op)
    return rows.view(np.int8).reshape(len(rows), scales.shape[1], -1) * scales[..., None].astype(np.float32)


def _lower(op: Operator, ctx: Lowering, indices: Value, table: Value) -> Value:
    """LiteRT reads a uint8 table as int8."""
    indices = indices.reshape((indices.size, 1))
    rows = lower_gather_nd(op, ctx, table, indices)
    if not _scaled(op):
        return rows
    scales: Value = constant(_scales(op))
    if scales.shape[0] > 1:
        scales = ctx.store(lower_gather_nd(op, ctx, scales, indices))
    runs = rows.reshape((indices.size, scales.columns, rows.columns // scales.columns))
    expression = "as_char(x0) * x1" if op.output.dtype == np.float32 else "float_to_half(as_char(x0) * x1)"
    return apply(expression, op.output.dtype, runs, floats(scales).reshape((*scales.shape, 1)))


define(
    "EMBEDDING_LOOKUP",
    MOVABLE,
    _infer,
    _reference,
    _lower,
    inputs=(2, 2),
    main=1,
    weights=(1,),
    result_type=declared_type,
    refuses=_refuses,
)
