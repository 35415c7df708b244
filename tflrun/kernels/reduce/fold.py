"""Reductions along one axis."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, epilogue_inputs, source
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target

_SHORT = 32  # a work-item may combine this many elements inside another kernel


@dataclass(frozen=True, eq=False)
class Fold(Value):
    """Reduces [outer, length, inner] to [outer, inner] by `combine`, an associative expression of `a` and `b`."""

    combine: str
    initial: np.generic

    @classmethod
    def of(cls, x: Value, combine: str, initial: float) -> Self:
        return cls((x.shape[0], x.shape[2]), x.dtype, (x,), combine, x.dtype.type(initial))

    @property
    def length(self) -> int:
        return self.inputs[0].shape[1]

    @property
    def is_anchor(self) -> bool:
        return self.length > _SHORT

    def load(self, width: int) -> Load:
        """The read of the input, whose rows run along the reduction if that is the last axis."""
        return Load(self.inputs[0], width, max(self.length, 1) if self.columns == 1 else self.columns)

    def code(self, width: int, columns: int, target: Target) -> Code:
        if self.length == 0:
            return Code("return (VEC(T))initial;", scalars={"initial": self.initial})
        block = self.length if self.length <= 256 else math.isqrt(self.length)
        defines: dict[str, int | str] = {
            "LENGTH": self.length,
            "INNER": columns,
            "BLOCK": block,
            "COMBINE": self.combine,
        }
        defines["LOOP"] = "UNROLL" if self.work(width) < 400 and not target.generic else "OVERLAPPED"
        return Code(source("reduce/fold"), defines, {"x": self.load(width)}, scalars={"initial": self.initial})

    def own_work(self, width: int) -> float:
        x = self.inputs[0]
        once = sum(node.row_work for node in epilogue_inputs(x) if self.columns == 1 and node.columns == self.length)
        return once + self.length * (x.work(width) - once + width + (10 if self.is_anchor else 0))


@dataclass(frozen=True, eq=False)
class Chain(Value):
    """A `Fold` of at least one element, strictly from left to right, for a scalar `combine` whose roundings count."""

    combine: str

    widest = 1

    @classmethod
    def of(cls, x: Value, combine: str) -> Self:
        return cls((x.shape[0], x.shape[2]), x.dtype, (x,), combine)

    def code(self, width: int, columns: int, target: Target) -> Code:
        defines: dict[str, int | str] = {"LENGTH": self.inputs[0].shape[1], "COMBINE": self.combine}
        return Code(source("reduce/chain"), defines, {"x": Load(self.inputs[0], 1, columns)})

    def own_work(self, width: int) -> float:
        return self.inputs[0].shape[1] * (self.inputs[0].work(1) + 10)


@dataclass(frozen=True, eq=False)
class Reduce(Kernel):
    main: Fold
    width: int
    lanes: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Fold) and main.is_anchor:
            width = min(common_width(main.columns), 16 // main.dtype.itemsize, 4)
            for lanes in (4, 16, 32, 64, 128, 256):
                if lanes <= min(target.caps.group_size, 2 * main.length):
                    yield cls(value, output, main, width, lanes)

    def _tiles(self, target: Target) -> int:
        return ceil_div(self.main.size // self.width, target.caps.group_size // self.lanes)

    @property
    def _batch(self) -> int:
        """Loads that a work-item has in flight."""
        return min(
            ceil_div(self.main.length, self.lanes),
            int(np.clip(160 // (self.main.inputs[0].work(self.width) + 1), 1, 8)),
        )

    def cost(self, target: Target) -> float:
        fold, rounds = self.main, ceil_div(self.main.length, self.lanes)
        adjacent = (
            self.lanes if fold.columns == 1 else min(target.caps.group_size // self.lanes * self.width, fold.columns)
        )
        sectors = target.caps.group_size * self.width / min(adjacent, 8)
        busy = rounds * max(3 * (fold.inputs[0].work(self.width) + 6), sectors) + 40 * self.lanes.bit_length()
        busy += 3 * self.epilogue(target).work(self.width)
        return float(cost.gpu_time(target, self._tiles(target), busy, ceil_div(rounds, self._batch) * cost.TRIP_CYCLES))

    def body(self, target: Target) -> Body:
        fold = self.main
        defines: dict[str, int | str] = {"OUTER": fold.shape[0], "LENGTH": fold.length, "INNER": fold.columns}
        defines |= {"LANES": self.lanes, "BATCH": self._batch, "COMBINE": fold.combine}
        code = Code(source("reduce/reduce"), defines, {"x": fold.load(self.width)}, scalars={"initial": fold.initial})
        return Body(code, self._tiles(target), self.width, fold.columns, 16 * target.caps.group_size)
