"""Prefix sums."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, constant, source
from tflrun.kernels.reduce.fold import Fold
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target
from tflrun.kernels.window.pad import pad

_BLOCK = 64  # elements that one work-item adds up
_CPU_SPAN = 64  # blocks in a tile


@dataclass(frozen=True, eq=False)
class Scanned(Value):
    """The running sums along the middle axis of x [outer, length, inner], given the sum before each block."""

    exclusive: bool

    is_anchor = True


def running_sums(x: Value, store: Callable[[Value], View], exclusive: bool = False) -> View:
    outer, length, inner = x.shape
    blocks = ceil_div(length, _BLOCK)
    before = constant(0, x.dtype).broadcast((outer, 1, inner))
    if blocks > 1:
        filled = pad(x, [(0, 0), (0, -length % _BLOCK), (0, 0)]).reshape((outer * blocks, _BLOCK, inner))
        before = running_sums(store(Fold.of(filled, "a + b", 0)).reshape((outer, blocks, inner)), store, True)
    return store(Scanned(x.shape, x.dtype, (x, before), exclusive))


@dataclass(frozen=True, eq=False)
class Scan(Kernel):
    main: Scanned
    width: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Scanned):
            yield cls(value, output, main, min(common_width(main.columns), target.caps.vector_width))

    @property
    def _items(self) -> int:
        return self.main.inputs[1].size // self.width

    def _span(self, target: Target) -> int:
        return _CPU_SPAN if target.caps.cpu else target.caps.group_size

    def cost(self, target: Target) -> float:
        steps, span = min(self.main.shape[1], _BLOCK), self._span(target)
        work = steps * (self.main.inputs[0].work(self.width) + self.epilogue(target).work(self.width) + 6)
        if target.caps.cpu:
            return cost.cpu_time(target, ceil_div(self._items, span), min(span, self._items) * work / 3)
        waiting = ceil_div(steps, 8) * cost.TRIP_CYCLES
        return float(cost.gpu_time(target, ceil_div(self._items, span), 3 * work, waiting))

    def body(self, target: Target) -> Body:
        (x, before), span = self.main.inputs, self._span(target)
        defines = {"LENGTH": x.shape[1], "INNER": x.columns, "BLOCK": _BLOCK, "BLOCKS": before.shape[1]}
        defines |= {"ITEMS": self._items, "SPAN": span, "EXCLUSIVE": self.main.exclusive}
        loads = {"x": Load(x, self.width, x.columns), "before": Load(before, self.width, x.columns)}
        return Body(Code(source("reduce/scan"), defines, loads), ceil_div(self._items, span), self.width, x.columns)
