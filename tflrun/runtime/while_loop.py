"""The turns of a loop: deciding on each, counting them ahead, and repeating one plan with little work on the host."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np

from tflrun.compiler.passes.prune import prune
from tflrun.core import limits
from tflrun.core.ir import Graph, Operator
from tflrun.errors import Invalid, OperatorError
from tflrun.opencl.executor import Executor
from tflrun.opencl.tensor import Lease, Resident
from tflrun.ops import REGISTRY, reference
from tflrun.runtime.backend import Slot, Tensor, agreed

SHAPE_ELEMENTS = 64  # the host may work out shapes and decisions whose tensors are no larger
_BURST = 64  # turns of a counting loop between two waits, which are when Ctrl-C acts


class Count:
    """The turns of a loop that merely counts. `graph` leads from the counters to the decision and the next counters."""

    def __init__(self, graph: Graph, start: list[np.ndarray]) -> None:
        self._graph = graph
        self._known = 0, True, start  # turns, whether another follows, counters: one value, so Ctrl-C cannot tear it

    @classmethod
    def of(cls, turn: Graph, carried: Mapping[int, int], start: Mapping[int, np.ndarray]) -> Self | None:
        """None unless the first output follows, by exact arithmetic, from inputs that have a constant `start`."""
        counters: list[int] = []
        while True:
            part = prune(replace(turn, outputs=(turn.outputs[0], *(carried[index] for index in counters))))
            table = {x.index: x for op in part.operators for x in op.inputs + op.outputs}
            further = [index for index in turn.inputs if index in table and index not in counters]
            if not further:
                break
            if any(index not in start or index not in carried for index in further):
                return None
            counters += further
        exact = all(x.dtype.kind in "iub" and x.size <= SHAPE_ELEMENTS for x in table.values())
        if not exact or not all(REGISTRY[op.name].folds for op in part.operators):
            return None
        return cls(replace(part, operands=table, inputs=tuple(counters)), [start[index] for index in counters])

    def up_to(self, most: int) -> int:
        """How many turns the loop makes, if it makes the first. A fault ends the count: the device reports it."""
        turns, goes_on, counters = self._known
        with suppress(OperatorError):
            while turns < most and goes_on:
                decision, *counters = reference.run(self._graph, counters)
                self._known = turns, goes_on, counters = turns + 1, bool(decision), counters
        return min(turns, most)


def goes_on(decision: Tensor) -> bool:
    answer = agreed(decision, "condition")
    if answer.size != 1 or answer.dtype != np.bool_:
        raise Invalid(f"its condition is {answer.dtype}{list(answer.shape)}")
    return answer.item()


def allow_turn(op: Operator, done: int, most: int) -> None:
    if done >= most:
        limits.enforce("loop_iterations", done + 1, f"{op} needs {{}} turns or more")


def repeat(op: Operator, decision: Slot, lease: Lease, done: int, most: int, count: Count | None) -> list[Resident]:
    """Make the remaining turns with the plan that left the decision and, in `lease`, the loop's tensors."""
    executor = decision.runner
    assert isinstance(executor, Executor)
    while goes_on(decision):
        allow_turn(op, done, most)
        times = max(count.up_to(min(done + _BURST, most)) - done, 1) if count else 1
        lease, done = executor.advance(lease, times), done + times
    return executor.kept.results(lease)
