"""Dead-code elimination, and the check of a graph's dataflow."""

from dataclasses import replace

from tflrun.core.ir import Graph
from tflrun.errors import ModelError


def prune(graph: Graph) -> Graph:
    needed, remaining = set(graph.outputs), []
    for op in reversed(graph.operators):
        if any(operand.index in needed for operand in op.outputs):
            needed.update(operand.index for operand in op.inputs)
            remaining.append(op)
    return replace(graph, operators=tuple(reversed(remaining)))


def verify(graph: Graph) -> None:
    """Every tensor must be written once, before it is read."""
    produced = graph.producers()
    given = (
        x
        for x in graph.operands.values()
        if x.is_variable or (x.index not in produced and (x.is_constant or not x.size))
    )
    ready, written = {operand.index for operand in given} | set(graph.inputs), set(graph.inputs)
    if len(written) < len(graph.inputs):
        raise ModelError("a tensor is listed twice among the inputs")
    for op in graph.operators:
        for operand in op.inputs:
            if operand.index not in ready:
                raise ModelError(f"{op} reads tensor {operand.index} ('{operand.name}'), which nothing has written yet")
        for operand in op.outputs:
            if operand.index in written and not operand.is_variable:
                raise ModelError(f"{op} writes tensor {operand.index} ('{operand.name}'), which is already written")
            written.add(operand.index)
            ready.add(operand.index)
    if missing := sorted(set(graph.outputs) - ready):
        raise ModelError(f"nothing writes the output tensor {missing[0]}")
