"""Lists in a loop's body, such as the outputs of a Keras GRU.

TensorFlow's converter sets item i by joining the rows before i, the item, and the rows from i + 1. Those slices have
other shapes in each iteration, and would need a plan for each. An update of one row needs the same plan in all.
"""

from collections.abc import Mapping
from dataclasses import replace

from tflrun.compiler.passes.prune import prune
from tflrun.core.ir import Graph, Operand, Operator
from tflrun.ops.index.slices import ONE_ROW
from tflrun.ops.quantized import same_quantization

Producers = Mapping[int, Operator]


def update_rows(graph: Graph) -> Graph:
    producers = graph.producers()
    return prune(replace(graph, operators=tuple(_update(op, producers) or op for op in graph.operators)))


def _made_by(x: Operand, name: str, count: int, producers: Producers) -> Operator | None:
    """The tensor's producer, if it has that name and input count, works along axis 0 and has no activation."""
    op = producers.get(x.index)
    if op is None or op.name != name or not len(op.operands) == len(op.inputs) == count or op.options.get("axis"):
        return None
    return op if op.activation == "NONE" else None


def _is_all(x: Operand, number: int) -> bool:
    return x.is_constant and x.dtype.kind == "i" and bool((x.value == number).all())


def _leading(vector: Operand, others: int, producers: Producers) -> Operand | None:
    """The number that the vector starts with, if all its further entries are `others`."""
    if joined := _made_by(vector, "CONCATENATION", 2, producers):
        if not _is_all(joined.inputs[1], others):
            return None
        vector = joined.inputs[0]
    reshaped = _made_by(vector, "RESHAPE", 2, producers)
    shape = reshaped.inputs[1] if reshaped else None
    return reshaped.inputs[0] if reshaped and shape and shape.shape == (1,) and _is_all(shape, 1) else None


def _is_one_row(item: Operand, producers: Producers) -> bool:
    """Whether the tensor has exactly one row, whatever shapes the graph's inputs are given."""
    while converted := _made_by(item, "QUANTIZE", 1, producers) or _made_by(item, "DEQUANTIZE", 1, producers):
        item = converted.inputs[0]
    if expanded := _made_by(item, "EXPAND_DIMS", 2, producers):
        return _is_all(expanded.inputs[1], 0)
    shape = reshaped.inputs[1].data if (reshaped := _made_by(item, "RESHAPE", 2, producers)) else None
    return shape is not None and shape.ndim == 1 and shape[:1].tolist() == [1]


def _update(op: Operator, producers: Producers) -> Operator | None:
    if not op.outputs or _made_by(op.output, "CONCATENATION", 3, producers) is None:
        return None
    (before, after), item = (_made_by(x, "SLICE", 3, producers) for x in op.inputs[::2]), op.inputs[1]
    if not before or not after or not _is_all(before.inputs[1], 0) or not _is_all(after.inputs[2], -1):
        return None
    rows, size = before.inputs[0], before.inputs[2]
    row, following = _leading(size, -1, producers), _leading(after.inputs[1], 0, producers)
    added = following and _made_by(following, "ADD", 2, producers)
    if not row or not added or added.inputs[0].index != row.index or not _is_all(added.inputs[1], 1):
        return None
    if after.inputs[0].index != rows.index or not _is_one_row(item, producers):
        return None
    if not all(x.dtype == op.output.dtype and same_quantization(x, op.output) for x in (rows, *op.inputs)):
        return None
    return replace(op, name="DYNAMIC_UPDATE_SLICE", operands=(rows, item, size), options={ONE_ROW: True})
