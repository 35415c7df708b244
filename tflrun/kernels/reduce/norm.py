"""Layer, RMS and group normalisation as one value, and its kernel for GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, epilogue_inputs, source
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target

_BATCH = 8  # vectors that a work-item loads at a time


@dataclass(frozen=True, eq=False)
class Norm(Value):
    """Each float32 row, less its mean if `centred`, over the root of `epsilon` plus the mean of the squares of that."""

    centred: bool
    epsilon: float

    @classmethod
    def of(cls, x: Value, centred: bool, epsilon: float) -> Self:
        return cls(x.shape, x.dtype, (x,), centred, epsilon)

    is_anchor = True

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


@dataclass(frozen=True, eq=False)
class RowNorm(Kernel):
    """`lanes` work-items share a row. They read it once if it fits their registers, and else once for each pass."""

    main: Norm
    width: int
    lanes: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Norm) and not target.caps.cpu:
            runs = [x.widest for x in epilogue_inputs(main.inputs[0]) if x.widest > 1]
            width = min(common_width(main.columns, *runs), target.caps.vector_width)
            for lanes in (1, 2, 4, 8, 16, 32, 64, 128, 256):
                if lanes <= target.caps.group_size and (lanes == 1 or lanes * width < 2 * main.columns):
                    yield cls(value, output, main, width, lanes)

    @property
    def _vectors(self) -> int:
        """Of a row, for each work-item."""
        return ceil_div(self.main.columns, self.lanes * self.width)

    def _tiles(self, target: Target) -> int:
        return ceil_div(self.main.rows, target.caps.group_size // self.lanes)

    def cost(self, target: Target) -> float:
        sums, x, epilogue = 1 + self.main.centred, self.main.inputs[0], self.epilogue(target)
        reads = 1 if self._vectors <= _BATCH else sums + 1
        work = self._vectors * (reads * x.work(self.width) + 5 * self.width + epilogue.work(self.width))
        busy = work * (2 if self.lanes * self.width >= 32 else 6)
        exchanges = sums * (25 * self.lanes.bit_length() + 100 * (self.lanes > 32))
        waiting = reads * ceil_div(self._vectors, _BATCH) * cost.TRIP_CYCLES + exchanges
        return float(cost.gpu_time(target, self._tiles(target), busy, waiting))

    def body(self, target: Target) -> Body:
        norm, batches = self.main, ceil_div(self._vectors, _BATCH)
        defines = {"ROWS": norm.rows, "COLUMNS": norm.columns, "CENTRED": norm.centred, "LANES": self.lanes}
        defines |= {"BATCHES": batches, "BATCH": ceil_div(self._vectors, batches)}
        loads = {"x": Load(norm.inputs[0], self.width, norm.columns)}
        code = Code(source("reduce/row_norm"), defines, loads, scalars={"epsilon": np.float32(norm.epsilon)})
        return Body(code, self._tiles(target), self.width, norm.columns, 4 * target.caps.group_size)
