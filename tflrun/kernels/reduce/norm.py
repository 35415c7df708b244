"""Layer, RMS and group normalisation as one value."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels.expr import Code, Load, Value, source
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Norm(Value):
    """Each float32 row, less its mean if `centred`, over the root of `epsilon` plus the mean of the squares of that."""

    centred: bool
    epsilon: float

    @classmethod
    def of(cls, x: Value, centred: bool, epsilon: float) -> Self:
        return cls(x.shape, x.dtype, (x,), centred, epsilon)

    @property
    def is_anchor(self) -> bool:
        return True

    @property
    def rows(self) -> int:
        return self.size // self.columns

    def code(self, width: int, columns: int, target: Target) -> Code:
        x, defines = self.inputs[0], {"COLUMNS": columns, "CENTRED": self.centred}
        loads = {"x": Load(x, width, columns), "element": Load(x, 1, columns)}
        return Code(source("reduce/norm"), defines, loads, scalars={"epsilon": np.float32(self.epsilon)})

    def own_work(self, width: int) -> float:
        x = self.inputs[0]
        return (1 + self.centred) * self.columns * (x.work(1) + 6) + x.work(width) + 2 * width + 30
