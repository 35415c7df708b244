"""Ordering by score. A key holds a score above the complement of an index: larger keys come first, and no two tie."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target
from tflrun.kernels.values import Code, Load, Position, Value, View, apply, source


def keys(scores: Value, axis: int) -> Value:
    """Keys for the elements along `axis`. Both zeros are equal, and NaN is below everything."""
    rank = "isnan(x0) ? 0 : float_rank(x0)" if scores.dtype.kind == "f" else "(uint)(int)x0 ^ 0x80000000u"
    return apply(f"upsample((uint)({rank}), ~(uint)x1)", np.uint64, scores, Position.along(scores.shape, axis), cost=4)


def key_index(key: Value, dtype: np.dtype | type = np.int32) -> Value:
    return apply("(int)~(uint)x0", dtype, key)


@dataclass(frozen=True, eq=False)
class Sorted(Value):
    """The distinct keys of [outer, length, inner] in falling order along the middle axis."""

    @classmethod
    def of(cls, x: Value) -> Self:
        return cls(x.shape, x.dtype, (x,))

    @property
    def heavy(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class RankSort(Kernel):
    """Each key counts the larger ones to find its place: quadratic, but parallel, and so best for short lists."""

    @classmethod
    def candidates(cls, value: Value, output: View, core: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(core, Sorted):
            yield cls(value, output, core)

    def cost(self, target: Target) -> float:
        work, tiles = self.core.shape[1] * (self.core.inputs[0].work(1) + 3), ceil_div(self.core.size, 256)
        if target.caps.cpu:
            return cost.cpu_time(target, tiles, min(256, self.core.size) * work / 3)
        return float(cost.gpu_time(target, tiles, 3 * work, cost.TRIP_CYCLES))

    def body(self, target: Target) -> Body:
        _, length, inner = self.core.shape
        defines = {"SIZE": self.core.size, "LENGTH": length, "INNER": inner, "SPAN": 256}
        code = Code(source("sort"), defines, {"x": Load(self.core.inputs[0], 1, inner)})
        return Body(code, ceil_div(self.core.size, 256), 1, inner)
