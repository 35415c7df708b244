"""Attention on any GPU: tiles in local memory, plain arithmetic and an online softmax."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Value, View, source
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target

_MOST_SUMS = 48  # that a work-item keeps in registers


@dataclass(frozen=True, eq=False)
class TiledAttention(Kernel):
    """`lanes` work-items share `tm` queries. Of a chunk of keys, each has the scores of `tn`."""

    main: Attention
    lanes: int
    tm: int
    tn: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Attention) and not target.caps.cpu:
            variants = (cls(value, output, main, *sizes) for sizes in product((8, 16, 32), (1, 2, 4), (1, 2, 4)))
            fitting = [kernel for kernel in variants if kernel._fits(target)]
            yield from sorted(fitting, key=lambda kernel: kernel.cost(target))[:count]

    def _fits(self, target: Target) -> bool:
        room = self.lanes <= target.caps.group_size and self._local_bytes(target) + 64 <= target.caps.local_bytes
        return room and self.tm * self._vectors * self._widths[1] <= _MOST_SUMS

    @property
    def _widths(self) -> tuple[int, int]:
        """Of the loads of q and k, and of those of v."""
        return min(common_width(self.main.head_size), 4), min(common_width(self.main.columns), 4)

    @property
    def _vectors(self) -> int:
        """Of a query's result, for each work-item."""
        return ceil_div(self.main.columns, self.lanes * self._widths[1])

    def _block(self, target: Target) -> tuple[int, int]:
        """The queries of a tile and the keys of a chunk."""
        return target.caps.group_size // self.lanes * self.tm, self.lanes * self.tn

    @property
    def _pitches(self) -> tuple[int, int]:
        """The floats in a row of q or k, with a pad against bank conflicts, and in a row of v."""
        return 4 * (ceil_div(self.main.head_size, 4) | 1), 4 * ceil_div(self.main.columns, 4)

    def _local_bytes(self, target: Target) -> int:
        queries, keys = self._block(target)
        return 4 * (queries * (self._pitches[0] + keys + 4 + self.lanes) + keys * max(self._pitches))

    def _tiles(self, target: Target) -> int:
        return self.main.heads * ceil_div(self.main.queries, self._block(target)[0])

    def cost(self, target: Target) -> float:
        a, (_, keys), tm, tn = self.main, self._block(target), self.tm, self.tn
        (q, k, v, *masks), (depth_width, width) = a.inputs[:4], self._widths
        chunks = ceil_div(a.keys - a.causal * a.queries // 2, keys)
        loads = keys * (a.head_size / depth_width * (k.work(depth_width) + 8) + a.columns / width * (v.work(width) + 8))
        scores = a.head_size / 4 * (4 * tm * tn + 6 * tn + 3 * tm) + tm * tn * (20 + sum(x.work(1) for x in masks))
        sums = keys * (self._vectors * (tm * width + 6) + tm) + tm * (2 * self.lanes + 20)
        busy = chunks * (loads / target.caps.group_size + scores + sums)
        busy += tm * (a.head_size / self.lanes * q.work(1) + self._vectors * self.epilogue(target).work(width))
        return float(cost.gpu_time(target, self._tiles(target), 2.5 * busy, (1 + chunks / 2) * cost.TRIP_CYCLES))

    def body(self, target: Target) -> Body:
        a, (depth_width, width) = self.main, self._widths
        defines = a.defines() | {"LANES": self.lanes, "TM": self.tm, "TN": self.tn, "TV": self._vectors}
        defines |= {"PITCH": self._pitches[0], "V_PITCH": self._pitches[1], "KV": depth_width}
        defines["KF"] = f"float{depth_width if depth_width > 1 else ''}"
        scalars = {"scale": np.float32(a.scale)}
        code = Code(source("attention/portable"), defines, a.loads(depth_width, width), scalars=scalars)
        return Body(code, self._tiles(target), width, a.columns, self._local_bytes(target))
