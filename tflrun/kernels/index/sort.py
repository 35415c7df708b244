"""Ordering by score. A key holds a score above the complement of an index: larger keys come first, and no two tie."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Position, Value, View, apply, source
from tflrun.kernels.index.gather import take
from tflrun.kernels.reduce.fold import Fold
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target
from tflrun.kernels.window.pad import pad

_SPAN = 256  # keys in a tile
_SHORT = 2048  # a row of this length is sorted in two steps


def keys(scores: Value, axis: int) -> Value:
    """Keys for the elements along `axis`. Both zeros are equal, and NaN is below everything."""
    rank = "isnan(x0) ? 0 : float_rank(x0)" if scores.dtype.kind == "f" else "(uint)(int)x0 ^ 0x80000000u"
    return apply(f"(ulong)({rank}) << 32 | ~(uint)x1", np.uint64, scores, Position.along(scores.shape, axis), cost=4)


def key_index(key: Value, dtype: np.dtype | type = np.int32) -> Value:
    return apply("(int)~(uint)x0", dtype, key)


@dataclass(frozen=True, eq=False)
class Merged(Value):
    """One merge pass over rows of distinct keys: each `ways` descending runs of `run` keys become one run."""

    run: int
    ways: int

    is_anchor = True


def sort(x: Value, store: Callable[[Value], View]) -> View:
    """Each row of distinct keys in descending order."""
    run, ordered = 1, store(x)
    while run < x.columns:
        ways = min(ceil_div(x.columns, run), 64 if run == 1 else 32)
        ordered, run = store(Merged(x.shape, x.dtype, (ordered,), run, ways)), run * ways
    return ordered


def along_rows(x: Value, indices: Value) -> Value:
    """From each row of `x` [rows, length, ...], what its row of `indices` names."""
    rows, length, *rest = x.shape
    flat = apply(f"x0 * {length} + x1", np.int32, Position.along(indices.shape, 0), indices)
    return take(x.reshape((rows * length, *rest)), flat)


def largest(x: Value, count: int, store: Callable[[Value], View]) -> Value:
    """The indices of the `count` largest elements in each row of a matrix, the largest first."""
    rows, length = x.shape
    if x.dtype.itemsize == 8:  # too wide for a key: by the lower halves, then stably by the upper ones
        order = largest(apply("(int)((uint)x0 ^ 0x80000000u)", np.int32, x), length, store)
        return along_rows(order, largest(apply("(int)(x0 >> 32)", np.int32, along_rows(x, order)), count, store))
    if length <= max(_SHORT, 16 * count):
        return key_index(sort(keys(x, 1), store).slice(1, 0, count))
    # The largest elements all lie in the `count` blocks with the largest maxima.
    size = math.isqrt(length // count)
    filled = pad(x, [(0, 0), (0, -length % size)], np.nan if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    blocks = keys(filled, 1).reshape((rows, filled.columns // size, size))
    maxima = store(Fold.of(blocks.reshape((blocks.size // size, size, 1)), "max(a, b)", 0))
    best = key_index(sort(maxima.reshape(blocks.shape[:2]), store).slice(1, 0, count))
    chosen = along_rows(blocks, apply(f"x0 / {size}", np.int32, best))
    return key_index(sort(chosen.reshape((rows, count * size)), store).slice(1, 0, count))


@dataclass(frozen=True, eq=False)
class Search(Value):
    """For each query, how many elements of an ordered list come before it: those for which `element OP query`."""

    operator: str

    widest = 1

    def code(self, width: int, columns: int, target: Target) -> Code:
        ordered, queries = self.inputs
        defines: dict[str, int | str | np.dtype] = {"LENGTH": ordered.size, "BEFORE": self.operator}
        loads = {"ordered": Load(ordered, 1, 1), "queries": Load(queries, 1, columns)}
        return Code(source("index/search"), {**defines, "QUERY": queries.dtype}, loads)

    def own_work(self, width: int) -> float:
        ordered, queries = self.inputs
        return queries.work(1) + ordered.size.bit_length() * (ordered.work(1) + 30)


def search(ordered: Value, operator: str, queries: Value) -> Value:
    return Search(queries.shape, np.dtype(np.int32), (ordered, queries), operator)


@dataclass(frozen=True, eq=False)
class RankSort(Kernel):
    """Each key finds its place by counting the larger ones in every run."""

    main: Merged

    computes = Merged

    def cost(self, target: Target) -> float:
        probes, tiles = self.main.ways * self.main.run.bit_length(), ceil_div(self.main.size, _SPAN)
        work = probes * (self.main.inputs[0].work(1) + 5)
        if target.caps.cpu:
            return cost.cpu_time(target, tiles, min(_SPAN, self.main.size) * work / 3)
        return float(cost.gpu_time(target, tiles, 3 * work, cost.TRIP_CYCLES * (1 + probes / 32)))

    def body(self, target: Target) -> Body:
        main = self.main
        defines = {"SIZE": main.size, "COLUMNS": main.columns, "RUN": main.run, "WAYS": main.ways, "SPAN": _SPAN}
        code = Code(source("index/sort"), defines, {"x": Load(main.inputs[0], 1, main.columns)})
        return Body(code, ceil_div(main.size, _SPAN), 1, main.columns)
