"""Rows of a table, chosen by their numbers."""

from tflrun.errors import require
from tflrun.ir import Operator, Shape
from tflrun.ops.indexing import check_indices, gather_nd, lower_gather_nd
from tflrun.ops.registry import FLOAT, define


def _infer_lookup(op: Operator) -> Shape:
    indices, table = op.inputs
    check_indices(op, 0)
    require(
        indices.rank == 1 and table.rank >= 2 and table.size, f"{indices.describe()} cannot index {table.describe()}"
    )
    return indices.shape + table.shape[1:]


define(
    "EMBEDDING_LOOKUP",
    (*FLOAT, "int8", "int32"),
    _infer_lookup,
    lambda op, indices, table: gather_nd(op, table, indices[:, None]),
    lambda op, ctx, indices, table: lower_gather_nd(op, ctx, table, indices.reshape((indices.size, 1))),
    inputs=(2, 2),
    main=1,
    refuses=lambda op: None if op.output.dtype == op.inputs[1].dtype else f"a table of {op.inputs[1].dtype.name}",
)
