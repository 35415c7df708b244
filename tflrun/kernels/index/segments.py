"""Scattering without atomics: rows are sorted by where they go, and each row of the result collects its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tflrun.kernels.expr import Code, Load, Value, View, apply, constant, data_of, source
from tflrun.kernels.index.gather import counting
from tflrun.kernels.index.sort import key_index, search, sort
from tflrun.kernels.reduce.fold import Fold
from tflrun.kernels.target import Target

_LONG = 2048  # no work-item combines more rows than about this one by one


@dataclass(frozen=True, eq=False)
class Segments(Value):
    """Row i of base [rows, columns], combined with the rows of x from bounds[i] up to bounds[i + 1].

    `combine` is a vector expression of `a` and `b`. With a `block`, a fourth input has each so many rows combined.
    """

    combine: str
    block: int = 0

    def code(self, width: int, columns: int, target: Target) -> Code:
        bounds, *matrices = self.inputs
        loads = {name: Load(x, width, columns) for name, x in zip(("base", "x", "blocks"), matrices)}
        defines: dict[str, int | str] = {"COMBINE": self.combine, "BLOCK": self.block}
        return Code(source("index/segments"), defines, {"bounds": Load(bounds, 1, 1), **loads})

    def own_work(self, width: int) -> float:
        bounds, base, x, *blocks = self.inputs
        iterations = max(min(x.size / self.size, 2 * self.block or math.inf), 1)
        each = x.work(width) + sum(block.work(width) for block in blocks) + width + 10
        return 2 * bounds.work(1) + base.work(width) + iterations * each


def combined(
    base: Value, x: Value, bounds: Value, combine: str, neutral: float, store: Callable[[Value], View]
) -> Value:
    """`Segments` for an associative `combine`, in a time that stays short when one segment has most of the rows."""
    rows, columns = x.shape
    if rows <= _LONG:
        return Segments(base.shape, base.dtype, (bounds, base, x), combine)
    block = max(math.isqrt(rows), 128)
    whole = x.slice(0, 0, rows - rows % block).reshape((rows // block, block, columns))
    return Segments(base.shape, base.dtype, (bounds, base, x, store(Fold.of(whole, combine, neutral))), combine, block)


class Groups(NamedTuple):
    """The rows whose target is i are order[bounds[i]] up to order[bounds[i + 1]], in their first order."""

    order: Value
    bounds: Value


def grouped(targets: Value, count: int, store: Callable[[Value], View]) -> Groups:
    """`targets` is a list of numbers below `count`, with -1 for a row that goes nowhere."""
    if (known := data_of(targets)) is not None:
        order = np.argsort(known, kind="stable")
        return Groups(constant(order, np.int32), constant(known[order].searchsorted(np.arange(count + 1)), np.int32))
    keys = apply("~((ulong)(x0 + 1) << 32 | (uint)x1)", np.uint64, targets, counting(targets.size))
    ordered = sort(keys, store)
    rising = apply("(int)(~x0 >> 32) - 1", np.int32, ordered)
    return Groups(key_index(ordered), store(search(rising, "<", counting(count + 1))))
