"""WHILE loops that are not unrolled: the device runs them if their shapes are fixed, and else the host drives them."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tflrun.core import limits
from tflrun.core.ir import Operator
from tflrun.errors import InputError, Invalid
from tflrun.opencl.loop_executor import LoopExecutor
from tflrun.opencl.tensor import Tensor

if TYPE_CHECKING:
    from tflrun.runtime.stages import StagedGraph

_CACHED_PLANS = 128  # the iterations of a loop may each have shapes of their own


def uniform(tensor: Tensor, name: str) -> np.ndarray:
    """The value that all samples have."""
    values = tensor.read()
    if len(values) > 1 and any(sample.tobytes() != values[0].tobytes() for sample in values[1:]):
        raise InputError(f"tensor '{name}' decides a shape or a branch, so it must be the same for the whole batch")
    return values[0, ...].copy()


class Loop:
    """`body` is one iteration. Its outputs are the next predicate and the loop-carried tensors."""

    def __init__(self, op: Operator, staged: Callable[..., "StagedGraph"]) -> None:
        self._op, self._graph = op, (graph := op.graphs[0])
        self._carried = [graph.inputs[position] for position in op.options["loop_carried"]]
        constants = {index: x for index, x in zip(graph.inputs, op.inputs[1:]) if x.is_constant}
        fixed = {index: replace(x, index=index) for index, x in constants.items() if index not in self._carried}
        inputs = tuple(index for index in graph.inputs if index not in fixed)
        self.body = staged(
            replace(graph, operands={**graph.operands, **fixed}, inputs=inputs),
            host_io=graph.outputs[:1],
            carried=dict(zip(self._carried, graph.outputs[1:])),
            capacity=_CACHED_PLANS,
            loops=True,
        )

    def run(self, predicate: Tensor, *start: Tensor) -> list[Tensor]:
        tensors, done, most = dict(zip(self._graph.inputs, start)), 0, limits.limit("loop_iterations")
        while _holds(predicate):
            if done >= most:
                limits.enforce("loop_iterations", done + 1, f"{self._op} needs {{}} iterations or more")
            stage = self.body.first({index: (x.shape[1:], x.dtype) for index, x in tensors.items()})
            if isinstance(stage.executor, LoopExecutor):
                self.body.ran, results = [stage], stage.executor.repeat(tensors, most - done)
                (predicate, *carried), done = map(results.__getitem__, self._graph.outputs), most
            else:
                (predicate, *carried), done = self.body.run(tensors), done + 1
            tensors.update(zip(self._carried, carried))
        return [tensors[index] for index in self._carried]


def _holds(predicate: Tensor) -> bool:
    answer = uniform(predicate, "condition")
    if answer.size != 1 or answer.dtype != np.bool_:
        raise Invalid(f"its condition is {answer.dtype}{list(answer.shape)}")
    return answer.item()
