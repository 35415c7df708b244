"""Takes the input projections out of a recurrence: one product over all steps replaces a product in each."""

from collections.abc import Collection
from dataclasses import replace
from itertools import count

from tflrun.compiler.passes.prune import prune
from tflrun.core.ir import Graph, Operator

_MOST_ELEMENTS = 16 << 20  # of the projections of a sequence, in a whole batch


def _picks_steps(op: Operator, sequences: Collection[int]) -> bool:
    along_time = not op.options.get("axis") and not op.options.get("batch_dims")
    return op.name == "GATHER" and along_time and op.inputs[0].index in sequences and op.inputs[1].size == 1


def hoist_projections(body: Graph, invariant: Collection[int], batch: int) -> tuple[Graph, Graph]:
    """The graph to run before the loop, and the body, which reads the outputs of that. Both are specialised.

    FULLY_CONNECTED(GATHER(x, i)) becomes GATHER(FULLY_CONNECTED(x), i) if x is one of the `invariant` inputs.
    """
    producers, operands, fresh = body.producers(), dict(body.operands), count(max(body.operands) + 1)
    hoisted, operators = list[Operator](), list(body.operators)
    for position, op in enumerate(body.operators):
        gather = producers.get(op.inputs[0].index) if op.name == "FULLY_CONNECTED" else None
        if not gather or not _picks_steps(gather, invariant) or not all(x.is_constant for x in op.inputs[1:]):
            continue
        sequence, step = gather.inputs
        shape = (sequence.shape[0], *op.output.shape)
        if len(op.outputs) == 1 and 0 < batch * shape[0] * op.output.size <= _MOST_ELEMENTS:
            operands[index] = projections = replace(op.output, index=(index := next(fresh)), shape=shape)
            rows = replace(sequence, quantization=op.inputs[0].quantization)
            hoisted.append(replace(op, operands=(rows, *op.operands[1:]), outputs=(projections,)))
            operators[position] = replace(gather, operands=(projections, step), outputs=op.outputs)

    def graph(operators: list[Operator], inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Graph:
        made = prune(replace(body, operands=operands, operators=tuple(operators), outputs=outputs))
        read = made.consumers()
        return replace(made, inputs=tuple(index for index in inputs if index in read))

    results = tuple(op.output.index for op in hoisted)
    return graph(hoisted, body.inputs, results), graph(operators, body.inputs + results, body.outputs)
