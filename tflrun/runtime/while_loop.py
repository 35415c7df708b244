"""WHILE loops that are not unrolled: the host reads each predicate, or counts the iterations ahead."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from tflrun.compiler.passes.prune import prune
from tflrun.core import limits
from tflrun.core.ir import Graph, Operator
from tflrun.errors import InputError, Invalid, OperatorError
from tflrun.opencl.tensor import Tensor
from tflrun.ops import REGISTRY, reference

if TYPE_CHECKING:
    from tflrun.runtime.stages import Stage, StagedGraph

SHAPE_ELEMENTS = 64  # the host may work out shapes and predicates whose tensors are no larger
_BURST = 64  # iterations of a counting loop between two waits, which are when Ctrl-C acts
_CACHED_PLANS = 128  # the iterations of a loop may each have shapes of their own


def uniform(tensor: Tensor, name: str) -> np.ndarray:
    """The value that all samples have."""
    values = tensor.read()
    if len(values) > 1 and any(sample.tobytes() != values[0].tobytes() for sample in values[1:]):
        raise InputError(f"tensor '{name}' decides a shape or a branch, so it must be the same for the whole batch")
    return values[0, ...].copy()


class TripCount:
    """The iterations of a counting loop. `graph` leads from the counters to the predicate and the next counters."""

    def __init__(self, graph: Graph, start: list[np.ndarray]) -> None:
        self._graph = graph
        self._known = 0, True, start  # iterations, the predicate, counters: one value, so Ctrl-C cannot tear it

    @classmethod
    def of(cls, body: Graph, carried: Mapping[int, int], start: Mapping[int, np.ndarray]) -> Self | None:
        """None unless the first output follows, by exact arithmetic, from inputs that have a constant `start`."""
        counters: list[int] = []
        while True:
            pruned = prune(replace(body, outputs=(body.outputs[0], *(carried[index] for index in counters))))
            table = {x.index: x for op in pruned.operators for x in op.inputs + op.outputs}
            further = [index for index in body.inputs if index in table and index not in counters]
            if not further:
                break
            if any(index not in start or index not in carried for index in further):
                return None
            counters += further
        exact = all(x.dtype.kind in "iub" and x.size <= SHAPE_ELEMENTS for x in table.values())
        if not exact or not all(REGISTRY[op.name].constant_foldable for op in pruned.operators):
            return None
        return cls(replace(pruned, operands=table, inputs=tuple(counters)), [start[index] for index in counters])

    def up_to(self, most: int) -> int:
        """How many iterations the loop makes, if it makes the first. An error ends the count: the device reports it."""
        done, goes_on, counters = self._known
        with suppress(OperatorError):
            while done < most and goes_on:
                predicate, *counters = reference.run(self._graph, counters)
                self._known = done, goes_on, counters = done + 1, bool(predicate), counters
        return min(done, most)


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
        )
        self._start = {index: x.value for index, x in constants.items() if x.size <= SHAPE_ELEMENTS}

    def run(self, predicate: Tensor, *start: Tensor) -> list[Tensor]:
        tensors, done, most = dict(zip(self._graph.inputs, start)), 0, limits.limit("loop_iterations")
        steady, count = None, None  # the stage that all further iterations run, and their number
        while _holds(predicate):
            if done >= most:
                limits.enforce("loop_iterations", done + 1, f"{self._op} needs {{}} iterations or more")
            if steady is None:
                iterations, (predicate, *carried) = 1, self.body.run(tensors)
                steady = self._steady_stage()
                count = self._count if steady and not done else None  # after other plans, it would be wrong
            else:
                iterations = max(count.up_to(min(done + _BURST, most)) - done, 1) if count else 1
                predicate, *carried = map(steady.executor.run(tensors, iterations).__getitem__, self._graph.outputs)
            tensors.update(zip(self._carried, carried))
            done += iterations
        return [tensors[index] for index in self._carried]

    def _steady_stage(self) -> "Stage | None":
        """The last iteration's stage, if it was the only one and computes each carried tensor in its old shape."""
        stage, *later = self.body.ran
        computed = not later and set(self._graph.outputs) == set(stage.runnable.outputs)
        kinds = {(x.index, x.shape, x.dtype) for x in map(stage.graph.operands.__getitem__, self._carried)}
        results = (stage.graph.operands[index] for index in self._graph.outputs[1:])
        same = computed and kinds == {(i, y.shape, y.dtype) for i, y in zip(self._carried, results)}
        return stage if same and self._carried else None

    @cached_property
    def _count(self) -> TripCount | None:
        return TripCount.of(self.body.ran[0].runnable, self.body.ran[0].carried, self._start)


def _holds(predicate: Tensor) -> bool:
    answer = uniform(predicate, "condition")
    if answer.size != 1 or answer.dtype != np.bool_:
        raise Invalid(f"its condition is {answer.dtype}{list(answer.shape)}")
    return answer.item()
