"""The ways in which scatters and windows make one number of two."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tflrun.core.ir import Operator


class Combination(NamedTuple):
    """`expression` takes the vectors `a`, which has what came before, and `b`."""

    function: np.ufunc
    expression: str

    def neutral(self, dtype: np.dtype) -> float:
        if self.function.identity is not None:
            return self.function.identity
        low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return low if self.function is np.fmax else high

    def on(self, dtype: np.dtype) -> "Combination":
        return ANY if self is SUM and dtype.kind == "b" else self


SUM = Combination(np.add, "a + b")
PRODUCT = Combination(np.multiply, "a * b")
MAXIMUM = Combination(np.fmax, "a < b ? b : a")
MINIMUM = Combination(np.fmin, "b < a ? b : a")
ALL = Combination(np.logical_and, "a & b")
ANY = Combination(np.logical_or, "a | b")
BODIES = {
    "STABLEHLO_ADD": SUM,
    "STABLEHLO_MULTIPLY": PRODUCT,
    "STABLEHLO_MAXIMUM": MAXIMUM,
    "STABLEHLO_MINIMUM": MINIMUM,
}


def body_of(op: Operator, known: Mapping[str, Combination]) -> Combination | None:
    """What the body of `op` does, if it is just one of the `known` operators."""
    steps = [step for graph in op.graphs for step in graph.operators]
    return known.get(steps[0].name) if len(steps) == 1 else None
