"""Cutting a graph with many decisions into parts, so that each decision specialises only its own part again."""

from dataclasses import replace

from tflrun.core.ir import Graph, Operator
from tflrun.ops import REGISTRY
from tflrun.ops.control import TRIM


def cut(graph: Graph, decisions: int) -> list[Graph]:
    """Parts that run one after another, each with at most that many operators that may need the host.

    A part gives what later parts read, and those outputs of `graph` that it writes.
    """
    runs: list[list[Operator]] = [[]]
    found = 0
    for op in graph.operators:
        if _may_decide(op, graph):
            if found == decisions:
                runs.append([])
                found = 0
            found += 1
        runs[-1].append(op)
    varying, needed, parts = {*graph.inputs, *graph.producers()}, set(graph.outputs), []
    for run in reversed(runs):
        read = {x.index: graph.operands[x.index] for op in run for x in op.inputs}
        written = {x.index: graph.operands[x.index] for op in run for x in op.outputs}
        inputs = tuple(index for index in read if index in varying and index not in written)
        outputs = tuple(index for index in written if index in needed)
        parts.append(replace(graph, operands=read | written, operators=tuple(run), inputs=inputs, outputs=outputs))
        needed.update(inputs)
    return parts[::-1]


def _may_decide(op: Operator, graph: Graph) -> bool:
    if op.graphs or op.name == TRIM or REGISTRY[op.name].on_host(op):
        return True
    return any(
        (x := op.optional(i)) and not graph.operands[x.index].is_constant for i in REGISTRY[op.name].deciding(op)
    )
