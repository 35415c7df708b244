"""The kernel for any value whose elements can be computed one by one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, epilogue_inputs, source
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Evaluate(Kernel):
    """With width and depth 1 this is the plain kernel: one element for each work-item."""

    columns: int
    width: int = 1
    depth: int = 1

    @classmethod
    def plain(cls, value: Value, output: View) -> Self:
        return cls(value, output, value, value.columns)

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        lanes = target.caps.vector_width
        shaped = [node for node in epilogue_inputs(value) if not node.any_columns]
        columns = max(shaped, key=lambda node: node.work(1)).columns if shaped else value.columns
        if not shaped and columns % lanes:
            columns = value.size
        largest = max(node.dtype.itemsize for node in value.nodes())
        widest = min(common_width(columns), lanes if target.caps.cpu else max(lanes, 16 // largest))
        while target.slots == 1 and widest > 1 and 2 * value.size <= widest * target.caps.group_size:
            widest //= 2  # a work-group that runs a loop alone waits for its slowest work-item
        yield cls(value, output, value, columns, widest)
        if not target.caps.cpu and value.size * target.batch > 4 * widest * target.slots * target.caps.group_size:
            depth = 4 if value.work(widest) < 60 else 2
            if value.size // columns >= depth:
                yield cls(value, output, value, columns, widest, depth)

    @property
    def items(self) -> int:
        return ceil_div(self.value.size // self.columns, self.depth) * (self.columns // self.width)

    def span(self, target: Target) -> int:
        """Items in a tile: as few tiles as fill the device, but none that takes long."""
        share = ceil_div(self.items * target.batch, target.slots)
        group, across = target.caps.group_size, self.columns // self.width
        if not target.caps.cpu:
            return group * min(ceil_div(min(share, self.items), group), 8)
        least = ceil_div(6000, int(cost.cpu_cycles(self.value, self.width)) + 1)
        span = min(max(ceil_div(share, 3), least), 64 * least)
        return ceil_div(span, across) * across if across <= span else span

    def cost(self, target: Target) -> float:
        span = self.span(target)
        tiles = ceil_div(self.items, span)
        if target.caps.cpu:
            return cost.cpu_time(target, tiles, min(span, self.items) * (cost.cpu_cycles(self.value, self.width) + 2))
        loops = span // target.caps.group_size
        work = self.value.work(self.width) * self.depth * (0.9 if self.depth > 1 else 1) + 15
        return float(cost.gpu_time(target, tiles, loops * work * 3.5, loops * cost.TRIP_CYCLES))

    def body(self, target: Target) -> Body:
        span = self.span(target)
        defines = {"ROWS": self.value.size // self.columns, "COLUMNS": self.columns, "DEPTH": self.depth, "SPAN": span}
        code = Code(source("elementwise/evaluate"), defines, {"x": Load(self.value, self.width, self.columns)})
        return Body(code, ceil_div(self.items, span), self.width, self.columns)
