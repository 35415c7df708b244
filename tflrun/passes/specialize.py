"""Fixing a graph for given input shapes: infer every shape and fold what is constant."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tflrun import reference
from tflrun.errors import UnsupportedError, require
from tflrun.ir import Graph, Operand, Operator, Shape
from tflrun.kernels.values import MAX_ELEMENTS
from tflrun.ops import REGISTRY
from tflrun.passes.prune import verify


class Specialized(NamedTuple):
    """`graph` has the operators whose shapes are known. The rest wait for the values of the tensors in `pending`."""

    graph: Graph
    pending: tuple[int, ...]


def _lack(op: Operator) -> str | None:
    if (definition := REGISTRY.get(op.name)) is None:
        return op.name
    problem = next((x.unsupported for x in (*op.inputs, *op.outputs) if x.unsupported), None)
    if problem is None and (main := op.optional(definition.main)) and main.dtype.name not in definition.dtypes:
        problem = main.dtype.name
    if problem is None and op.outputs and all(op.optional(i) for i in range(definition.inputs[0])):
        problem = definition.refuses(op)
    return problem and f"{op.name} ({problem})"


def check_support(graph: Graph) -> None:
    """Refuse a graph with one message that lists everything that it needs and tflrun lacks, or if it is malformed."""
    lacking = {lack for op in graph.operators if (lack := _lack(op))}
    edges = (graph.operands[index] for index in graph.inputs + graph.outputs)
    lacking |= {f"an input or output of type {x.unsupported}" for x in edges if x.unsupported}
    if lacking:
        raise UnsupportedError(f"the model needs operators or types that tflrun lacks: {', '.join(sorted(lacking))}")
    verify(graph)
    for op in graph.operators:
        least, most = REGISTRY[op.name].inputs
        with reference.blaming(op):
            require(
                least <= len(op.operands) <= most and None not in op.operands[:least], f"it has {len(op.inputs)} inputs"
            )
            require(op.outputs, "it has no output")
            REGISTRY[op.name].precheck(op)


def _inferred(op: Operator) -> Operator:
    definition = REGISTRY[op.name]
    dtype: np.dtype | list[np.dtype] = op.inputs[definition.main].dtype
    if definition.result_type:
        dtype = definition.result_type(op)
    else:
        require(
            all(x.dtype == dtype for x in op.outputs),
            f"its input is {dtype}, but its output {op.output.dtype.name}",
        )
    shapes = definition.infer(op)
    shapes = shapes if isinstance(shapes, list) else [shapes]
    require(len(shapes) == len(op.outputs), f"it has {len(op.outputs)} outputs instead of {len(shapes)}")
    dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shapes)
    outputs = tuple(replace(x, shape=s, dtype=t, data=None) for x, s, t in zip(op.outputs, shapes, dtypes))
    for operand in (*op.inputs, *outputs):
        require(operand.size <= MAX_ELEMENTS, f"the tensor {operand.describe()} has more than {MAX_ELEMENTS} elements")
    return replace(op, outputs=outputs)


def specialize(graph: Graph, shapes: Mapping[int, Shape], known: Mapping[int, np.ndarray]) -> Specialized:
    """`shapes` has the shape of each input. `known` has values of tensors, which then count as constants."""
    operands: dict[int, Operand] = {}
    for index, operand in graph.operands.items():
        if index in shapes:
            operands[index] = replace(operand, shape=shapes[index], data=known.get(index))
        elif operand.data is not None:
            operands[index] = operand
    produced = graph.producers()
    for index, operand in graph.operands.items():
        if index not in operands and index not in produced and (operand.is_variable or not operand.size):
            operands[index] = replace(operand, data=np.full(operand.shape, operand.zero_point, operand.dtype))

    operators, pending = [], list[int]()
    for op in graph.operators:
        if any(operand.index not in operands for operand in op.inputs):
            continue
        definition = REGISTRY[op.name]
        op = replace(op, operands=tuple(x and operands[x.index] for x in op.operands))
        if unknown := [x.index for i in definition.host_inputs if (x := op.optional(i)) and x.data is None]:
            pending += unknown
            continue
        with reference.blaming(op):
            op = _inferred(op)
        if definition.shape_only or all(operand.data is not None for operand in op.inputs):
            results = reference.evaluate(op, [x.data if x else None for x in op.operands])
            operands |= {x.index: replace(x, data=result) for x, result in zip(op.outputs, results)}
        else:
            operands |= {x.index: replace(x, data=known.get(x.index)) for x in op.outputs}
            if any(x.index not in known for x in op.outputs):
                operators.append(op)
    return Specialized(replace(graph, operands=operands, operators=tuple(operators)), tuple(dict.fromkeys(pending)))
