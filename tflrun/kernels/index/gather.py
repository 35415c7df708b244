"""Reading rows at positions that come from data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tflrun.kernels.expr import Code, Load, Position, Value, View, apply, constant, source
from tflrun.kernels.strides import row_major
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Gather(Value):
    """From x [*lengths, columns] and indices [rows, len(lengths)] to [rows, columns].

    An index out of range reads nothing and sets the error `flag`.
    """

    flag: View | None  # None for indices that are known to be in range

    @property
    def sets_error_flag(self) -> bool:
        return self.flag is not None

    def code(self, width: int, columns: int, target: Target) -> Code:
        x, indices = self.inputs
        defines: dict[str, int | str] = {
            "CHECKED": self.sets_error_flag,
            "AXES": indices.columns,
            "LENGTHS": ", ".join(map(str, x.shape[:-1])),
        }
        loads = {"x": Load(x, width, columns), "indices": Load(indices, 1, indices.columns)}
        return Code(source("index/gather"), defines, loads, {"flag": self.flag} if self.flag else {})

    def own_work(self, width: int) -> float:
        x, indices = self.inputs
        return 50 + x.work(width) + indices.columns * (indices.work(1) + 4)


@dataclass(frozen=True, eq=False)
class Overlay(Value):
    """From base [rows, columns], x [any, columns] and an index for each row: that row of x, or below 0 that of base."""

    def code(self, width: int, columns: int, target: Target) -> Code:
        base, x, indices = self.inputs
        loads = {"base": Load(base, width, columns), "x": Load(x, width, columns), "indices": Load(indices, 1, 1)}
        return Code("const int index = indices(row, 0);\nreturn index < 0 ? base(row, col) : x(index, col);", {}, loads)

    def own_work(self, width: int) -> float:
        base, x, indices = self.inputs
        return 20 + base.work(width) + x.work(width) + indices.work(1)


def counting(length: int) -> Value:
    return Position.along((length,), 0)


def as_rows(x: Value, axes: int = 1) -> Value:
    """A matrix whose rows run over the first `axes`."""
    return x.reshape((math.prod(x.shape[:axes]), math.prod(x.shape[axes:])))


def take(x: Value, indices: Value) -> Value:
    """What `indices`, which must be in range, name along the first axis."""
    table = as_rows(x)
    rows = Gather((indices.size, table.columns), x.dtype, (table, indices.reshape((indices.size, 1))), None)
    return rows.reshape(indices.shape + x.shape[1:])


def overlay(base: Value, x: Value, indices: Value) -> Value:
    """`base`, with a row of the matrix `x` wherever `indices`, which cover its first axes, are not negative."""
    rows = base.reshape((indices.size, x.columns))
    return Overlay(rows.shape, base.dtype, (rows, x, indices)).reshape(base.shape)


def windows(x: Value, sizes: Sequence[int], count: int, starts: Mapping[int, Value]) -> Value:
    """[count, *sizes]: windows that lie within `x`. `starts` has for some axes where each begins."""
    outer = max((axis + 1 for axis, size in enumerate(sizes) if size != x.shape[axis]), default=0)
    table, units = as_rows(x, outer), row_major(x.shape[:outer])
    rows = counting(table.shape[0]).restride((count, *sizes[:outer]), (0, *units))
    for axis, start in starts.items():
        if sizes[axis] != x.shape[axis]:
            rows = apply(f"x0 + x1 * {units[axis]}", np.int32, rows, start.reshape((count, *[1] * outer)))
    return take(table, rows).reshape((count, *sizes))


def placed(base: Value, x: Value, starts: Mapping[int, Value], steps: Sequence[int]) -> Value:
    """`base`, with element i of `x` at start + i * step on each axis. The axes without a start are alike in both."""
    if not x.size or not starts:
        return x if x.size else base
    outer = base.shape[: max(starts) + 1]
    rows: Value = constant(0, np.int32)
    for axis, (n, step) in enumerate(zip(x.shape, steps[: len(outer)])):
        start = starts[axis].reshape(()) if axis in starts else constant(0, np.int32)
        distance = apply("(uint)x0 - (uint)x1", np.uint32, Position.along(outer, axis), start)
        index = f"x0 < 0 || x1 % {step} || x1 / {step} >= {n} ? -1 : x0 * {n} + (int)(x1 / {step})"
        rows = apply(index, np.int32, rows, distance, cost=6)
    return overlay(base, as_rows(x, len(outer)), rows)
