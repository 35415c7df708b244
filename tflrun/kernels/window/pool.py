"""Pooling over small windows."""

from dataclasses import dataclass

import numpy as np

from tflrun.kernels.expr import Code, Load, Value, source
from tflrun.kernels.target import Target
from tflrun.kernels.window.geometry import Window


@dataclass(frozen=True, eq=False)
class Pool(Value):
    """`combine` is a vector expression of `a` and `b`, and `conclude` one of `result` and `count`."""

    window: Window
    initial: np.generic
    combine: str
    conclude: str = "result"

    def code(self, width: int, columns: int, target: Target) -> Code:
        loop = "UNROLL" if self.window.taps <= 9 else ""
        defines: dict[str, int | str] = {"COMBINE": self.combine, "CONCLUDE": self.conclude, "LOOP": loop}
        loads = {"x": Load(self.inputs[0], width, columns)}
        return Code(
            source("window/pool"), {**defines, **self.window.defines()}, loads, scalars={"initial": self.initial}
        )

    def own_work(self, width: int) -> float:
        return 12 + self.window.taps * (self.inputs[0].work(width) + 2 + width)
