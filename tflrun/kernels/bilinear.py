"""Bilinear resize at the speed of memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.remap import join, lanes_of
from tflrun.kernels.resize import Bilinear
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target
from tflrun.kernels.values import Code, Load, Value, View, constant, source


@dataclass(frozen=True, eq=False)
class BilinearColumns(Kernel):
    """For a GPU: a work-item looks its columns up once and sweeps down `depth` source rows."""

    core: Bilinear
    unit: int
    width: int
    depth: int

    @classmethod
    def candidates(cls, value: Value, output: View, core: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(core, Bilinear) and not target.caps.cpu and core.axes[0].source <= 2 * core.axes[0].target:
            unit, width = lanes_of(core, core.shape[2] * core.columns, 4 * min(core.dtype.itemsize, 4))
            unit, width = min(unit, 8), min(width, 8)
            yield cls(value, output, core, unit, width, min(4, core.axes[0].source))

    def _tiles(self, target: Target) -> int:
        images, _, width, channels = self.core.shape
        groups = images * ceil_div(self.core.axes[0].source, self.depth)
        return ceil_div(groups * (width * channels // self.width), target.caps.group_size)

    def cost(self, target: Target) -> float:
        core = self.core
        rows = self.depth * core.axes[0].target / core.axes[0].source
        loading = 2 * (self.depth + 1) * core.inputs[0].work(self.unit) * self.width / self.unit / 2
        work = 30 + loading + rows * (10 + 5 * self.width + self.epilogue(target).work(self.width))
        return float(cost.gpu_time(target, self._tiles(target), 3 * work, cost.TRIP_CYCLES))

    def body(self, target: Target) -> Body:
        core = self.core
        bands = np.searchsorted(core.blends[0].low, np.arange(core.axes[0].source + self.depth + 1))
        defines = core.defines() | {"IMAGES": core.shape[0], "DEPTH": self.depth, "FIXED_POINT": core.fixed_point}
        defines |= {"UNIT": self.unit, "UN": self.unit if self.unit > 1 else "", "JOINED": join(self.width, self.unit)}
        loads = {"x": Load(core.inputs[0], self.unit, core.columns)}
        loads |= {"vertical": Load(core.tables[0], 4, 4), "horizontal": Load(core.tables[1], 4, 4)}
        code = Code(source("bilinear_columns"), defines, loads, {"bands": constant(bands, np.int32)})
        return Body(code, self._tiles(target), self.width, core.shape[2] * core.columns)


@dataclass(frozen=True, eq=False)
class BilinearLines(Kernel):
    """For a CPU: a work-item blends `depth` rows of `span` pixels in whole vectors."""

    core: Bilinear
    span: int
    depth: int

    @classmethod
    def candidates(cls, value: Value, output: View, core: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(core, Bilinear) and target.caps.cpu:
            pixel = core.columns * (8 + 4 * core.dtype.itemsize)
            span = min(min(max(24 << 10, 16 * pixel), target.caps.local_bytes - 64) // pixel, core.shape[2])
            kernel = cls(value, output, core, span, 64)
            if span and kernel.direct:
                yield kernel

    @property
    def _tiles(self) -> int:
        images, height, width, _ = self.core.shape
        return ceil_div(images * height, self.depth) * ceil_div(width, self.span)

    def cost(self, target: Target) -> float:
        rows = min(self.depth, self.core.shape[0] * self.core.shape[1])
        return cost.cpu_time(target, self._tiles, rows * self.span * (2 + self.core.columns / 2))

    def body(self, target: Target) -> Body:
        core, x = self.core, self.core.inputs[0]
        assert isinstance(x, View)
        unit = min(1 << core.columns.bit_length() - 1, 16)
        defines = core.defines() | {"IMAGES": core.shape[0], "SPAN": self.span, "DEPTH": self.depth, "UNIT": unit}
        loads = {"vertical": Load(core.tables[0], 4, 4), "horizontal": Load(core.tables[1], 4, 4)}
        code = Code(source("bilinear_lines"), defines, loads, {"input": x, "output": self.output})
        return Body(code, self._tiles, 1, core.columns, self.span * core.columns * (8 + 4 * core.dtype.itemsize))
