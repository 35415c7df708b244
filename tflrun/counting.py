"""The turns of a loop that merely counts. The host works them out once, and need not wait for each decision."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from tflrun import reference
from tflrun.ir import Graph
from tflrun.ops import REGISTRY
from tflrun.passes.prune import prune

_COUNTER_ELEMENTS = 64


class Count:
    """`graph` leads from the counters to the decision and the next counters."""

    def __init__(self, graph: Graph, start: list[np.ndarray]) -> None:
        self._graph = graph
        self._known = 0, True, start  # turns, whether another follows, counters: one value, so Ctrl-C cannot tear it

    @classmethod
    def of(cls, turn: Graph, decision: int, carried: Mapping[int, int], start: Mapping[int, np.ndarray]) -> Self | None:
        """None unless the decision follows, by exact arithmetic, from inputs that have a constant `start`."""
        counters: list[int] = []
        while True:
            part = prune(replace(turn, outputs=(decision, *(carried[index] for index in counters))))
            table = {x.index: x for op in part.operators for x in op.inputs + op.outputs}
            further = [index for index in turn.inputs if index in table and index not in counters]
            if not further:
                break
            if any(index not in start or index not in carried for index in further):
                return None
            counters += further
        exact = all(x.dtype.kind in "iub" and x.size <= _COUNTER_ELEMENTS for x in table.values())
        if not exact or not all(REGISTRY[op.name].folds for op in part.operators):
            return None
        return cls(replace(part, operands=table, inputs=tuple(counters)), [start[index] for index in counters])

    def up_to(self, most: int) -> int:
        """How many turns the loop makes, if it makes the first."""
        turns, goes_on, counters = self._known
        while turns < most and goes_on:
            decision, *counters = reference.run(self._graph, counters)
            self._known = turns, goes_on, counters = turns + 1, bool(decision), counters
        return min(turns, most)
