"""The weights of several layers as one matrix, each left where it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np

from tflrun.kernels.expr import Code, Load, Value
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Stacked(Value):
    """The rows of its inputs, one input after the other. Each is a view or a narrow constant of [rows, depth]."""

    @classmethod
    def of(cls, parts: Sequence[Value]) -> Self:
        return cls((sum(part.shape[0] for part in parts), parts[0].columns), parts[0].dtype, tuple(parts))

    @property
    def starts(self) -> list[int]:
        """The first row of each part."""
        return list(accumulate((part.shape[0] for part in self.inputs[:-1]), initial=0))

    @property
    def data(self) -> np.ndarray | None:
        """A copy, made at each call."""
        arrays = [array for part in self.inputs if (array := part.data) is not None]
        return np.concatenate(arrays) if len(arrays) == len(self.inputs) else None

    def code(self, width: int, columns: int, target: Target) -> Code:
        lines = [f"if (row >= {start}) return x{i}(row - {start}, col);" for i, start in enumerate(self.starts)]
        loads = {f"x{i}": Load(part, width, columns) for i, part in enumerate(self.inputs)}
        return Code("\n".join([*lines[:0:-1], "return x0(row, col);"]), loads=loads)

    def own_work(self, width: int) -> float:
        return len(self.inputs) + max(part.work(width) for part in self.inputs)
