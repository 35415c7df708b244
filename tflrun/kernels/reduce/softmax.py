"""Softmax along the last axis."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.core import fixed_point
from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Softmax(Value):
    """For 8-bit input, `exponentials` has exp(-beta * d) in Q0.31 for each distance d from the row's maximum."""

    beta: float = 1.0
    exponentials: View | None = None

    is_anchor = True


@dataclass(frozen=True, eq=False)
class RowSoftmax(Kernel):
    """With one lane this is the plain kernel: one row for each work-item."""

    main: Softmax
    lanes: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Softmax):
            for lanes in (1, 4, 16, 64, 256):
                if lanes <= min(target.caps.group_size, main.columns):
                    yield cls(value, output, main, lanes)

    def _rounds(self, target: Target) -> int:
        return ceil_div(2048, self.main.columns) if target.caps.cpu else 1

    def _tiles(self, target: Target) -> int:
        return ceil_div(
            self.main.size // self.main.columns, target.caps.group_size // self.lanes * self._rounds(target)
        )

    def cost(self, target: Target) -> float:
        rounds = ceil_div(self.main.columns, self.lanes)
        work = rounds * (3 * self.main.inputs[0].work(1) + 40 + self.epilogue(target).work(1))
        if target.caps.cpu:
            return cost.cpu_time(target, self._tiles(target), work * self._rounds(target))
        busy = work * (3 if self.lanes >= 8 else 6) + 60 * self.lanes.bit_length()
        return float(cost.gpu_time(target, self._tiles(target), busy, (1 + rounds / 2) * cost.TRIP_CYCLES))

    def body(self, target: Target) -> Body:
        main, table = self.main, self.main.exponentials
        defines = {"ROWS": main.size // main.columns, "COLUMNS": main.columns, "LANES": self.lanes}
        defines |= {"ROUNDS": self._rounds(target), "FIXED_POINT": table is not None}
        if table is not None:
            defines["LOWEST"], defines["HIGHEST"] = fixed_point.limits(main.dtype)
        loads = {"x": Load(main.inputs[0], 1, main.columns)}
        pointers = {} if table is None else {"exponentials": table}
        code = Code(source("reduce/softmax"), defines, loads, pointers, {"beta": np.float32(main.beta)})
        return Body(code, self._tiles(target), 1, main.columns, 8 * target.caps.group_size)
