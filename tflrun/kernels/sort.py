"""Ordering by score. A key holds a score above the complement of an index: larger keys come first, and no two tie."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target
from tflrun.kernels.values import Code, Load, Position, Value, View, apply, source

_SPAN = 256  # keys in a tile


def keys(scores: Value, axis: int) -> Value:
    """Keys for the elements along `axis`. Both zeros are equal, and NaN is below everything."""
    rank = "isnan(x0) ? 0 : float_rank(x0)" if scores.dtype.kind == "f" else "(uint)(int)x0 ^ 0x80000000u"
    return apply(f"(ulong)({rank}) << 32 | ~(uint)x1", np.uint64, scores, Position.along(scores.shape, axis), cost=4)


def key_index(key: Value, dtype: np.dtype | type = np.int32) -> Value:
    return apply("(int)~(uint)x0", dtype, key)


@dataclass(frozen=True, eq=False)
class Merged(Value):
    """Rows of distinct keys in which each `ways` falling runs of `run` keys have become one run."""

    run: int
    ways: int

    @property
    def heavy(self) -> bool:
        return True


def sort(x: Value, store: Callable[[Value], View]) -> View:
    """Each row of distinct keys in falling order."""
    run, ordered = 1, store(x)
    while run < x.columns:
        ways = min(ceil_div(x.columns, run), 64 if run == 1 else 32)
        ordered, run = store(Merged(x.shape, x.dtype, (ordered,), run, ways)), run * ways
    return ordered


@dataclass(frozen=True, eq=False)
class RankSort(Kernel):
    """Each key finds its place by counting the larger ones in every run."""

    core: Merged

    @classmethod
    def candidates(cls, value: Value, output: View, core: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(core, Merged):
            yield cls(value, output, core)

    def cost(self, target: Target) -> float:
        probes, tiles = self.core.ways * self.core.run.bit_length(), ceil_div(self.core.size, _SPAN)
        work = probes * (self.core.inputs[0].work(1) + 5)
        if target.caps.cpu:
            return cost.cpu_time(target, tiles, min(_SPAN, self.core.size) * work / 3)
        return float(cost.gpu_time(target, tiles, 3 * work, cost.TRIP_CYCLES * (1 + probes / 32)))

    def body(self, target: Target) -> Body:
        core = self.core
        defines = {"SIZE": core.size, "COLUMNS": core.columns, "RUN": core.run, "WAYS": core.ways, "SPAN": _SPAN}
        code = Code(source("sort"), defines, {"x": Load(core.inputs[0], 1, core.columns)})
        return Body(code, ceil_div(core.size, _SPAN), 1, core.columns)
