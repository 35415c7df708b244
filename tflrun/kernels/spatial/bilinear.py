"""Bilinear resize at the speed of memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, constant, source
from tflrun.kernels.spatial.remap import lanes_of, piece_defines
from tflrun.kernels.spatial.resize import Bilinear
from tflrun.kernels.spatial.sampling import ONE
from tflrun.kernels.spatial.staged import StagedResize
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target

_LINE_BYTES = 16 << 10  # of spread source rows, which should stay in a core's first cache
_UNCACHED_BYTES = 16 << 20  # a result this large would not stay in a CPU's caches


@dataclass(frozen=True, eq=False)
class BilinearColumns(Kernel):
    """For a GPU: a work-item looks its columns up once and sweeps down `depth` source rows."""

    main: Bilinear
    unit: int
    width: int
    depth: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Bilinear) and not target.caps.cpu and main.axes[0].source <= 2 * main.axes[0].target:
            if any(StagedResize.candidates(value, output, main, target, count)):
                return  # bytes that are read and written one by one cost more than the estimate counts
            unit, width = lanes_of(main, main.shape[2] * main.columns, 4 * min(main.dtype.itemsize, 4))
            unit, width = min(unit, 8), min(width, 8)
            yield cls(value, output, main, unit, width, min(4, main.axes[0].source))

    def _tiles(self, target: Target) -> int:
        images, _, width, channels = self.main.shape
        groups = images * ceil_div(self.main.axes[0].source, self.depth)
        return ceil_div(groups * (width * channels // self.width), target.caps.group_size)

    def cost(self, target: Target) -> float:
        main = self.main
        rows = self.depth * main.axes[0].target / main.axes[0].source
        loading = 2 * (self.depth + 1) * main.inputs[0].work(self.unit) * self.width / self.unit / 2
        work = 30 + loading + rows * (10 + 5 * self.width + self.epilogue(target).work(self.width))
        return cost.streaming_time(target, self._tiles(target), work)

    def body(self, target: Target) -> Body:
        main = self.main
        bands = np.searchsorted(main.blends[0].low, np.arange(main.axes[0].source + self.depth + 1))
        defines = main.defines() | {"IMAGES": main.shape[0], "DEPTH": self.depth, "FIXED_POINT": main.fixed_point}
        defines |= piece_defines(main.dtype, self.width, self.unit)
        loads = {"x": Load(main.inputs[0], self.unit, main.columns)}
        loads |= {"vertical": Load(main.tables[0], 4, 4), "horizontal": Load(main.tables[1], 4, 4)}
        code = Code(source("spatial/bilinear_columns"), defines, loads, {"bands": constant(bands, np.int32)})
        return Body(code, self._tiles(target), self.width, main.shape[2] * main.columns)


@dataclass(frozen=True, eq=False)
class BilinearBytes(Kernel):
    """For a GPU, uint8 and weights in sixteenths that repeat with each source row: two bytes share a product."""

    main: Bilinear
    unit: int
    width: int
    depth: int

    @staticmethod
    def _period(main: Bilinear) -> tuple[int, list[int]] | None:
        """The first output row at or below source row 0, and the sixteenths of the lower row in each of a band."""
        (low, _, fraction), rows = main.blends[0], main.axes[0].source
        position = np.clip(low * ONE + fraction, 0, (rows - 1) * ONE)
        first = int(np.argmax(fraction >= 0))
        weights = fraction[first:][low[first:] == 0]
        if (
            not 2 <= len(weights) <= 16
            or first > len(weights)
            or any((blend.fraction % 64).any() for blend in main.blends)
        ):
            return None
        band, phase = np.divmod(np.arange(len(low)) - first, len(weights))
        repeats = (np.clip(band * ONE + weights[phase], 0, (rows - 1) * ONE) == position).all()
        return (first, (weights // 64).tolist()) if repeats and band[-1] < rows else None

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Bilinear) and main.dtype == np.uint8 and main.fixed_point and not target.caps.cpu:
            unit, width = lanes_of(main, main.shape[2] * main.columns, 4)
            if width >= 4 and (period := cls._period(main)):
                yield cls(
                    value,
                    output,
                    main,
                    unit if unit >= 4 else 1,
                    width,
                    max((8 if width == 4 else 4) * 2 // len(period[1]), 1),
                )

    def _tiles(self, target: Target) -> int:
        images, _, width, channels = self.main.shape
        groups = images * ceil_div(self.main.axes[0].source + 1, self.depth)
        return ceil_div(groups * (width * channels // self.width), target.caps.group_size)

    def cost(self, target: Target) -> float:
        rows = self.depth * self.main.axes[0].target / self.main.axes[0].source
        loading = (self.depth + 1) * self.main.inputs[0].work(self.unit) * self.width / self.unit
        work = 30 + loading + rows * (4 + 1.5 * self.width + self.epilogue(target).work(self.width))
        return cost.streaming_time(target, self._tiles(target), work)

    def body(self, target: Target) -> Body:
        main, period = self.main, self._period(self.main)
        assert period is not None
        across = main.tables[1].data
        assert across is not None
        lower = np.where(across[:, 0] == across[:, 1], 0, across[:, 3] // 64)
        table = constant(np.stack([across[:, 0], (across[:, 1] - across[:, 0]) << 8 | lower], axis=1), np.int32)
        defines = main.defines() | {"IMAGES": main.shape[0], "DEPTH": self.depth, "UNIT": self.unit}
        defines |= {"FIRST_ROW": period[0], "PERIOD": len(period[1]), "SIXTEENTHS": ", ".join(map(str, period[1]))}
        loads = {"x": Load(main.inputs[0], self.unit, main.columns), "horizontal": Load(table, 2, 2)}
        return Body(
            Code(source("spatial/bilinear_bytes"), defines, loads),
            self._tiles(target),
            self.width,
            main.shape[2] * main.columns,
        )


def _separable(main: Bilinear) -> bool:
    return main.fixed_point or main.dtype.kind == "f"


@dataclass(frozen=True, eq=False)
class BilinearLines(Kernel):
    """For a CPU: a work-item blends `depth` rows of `span` pixels in whole vectors."""

    main: Bilinear
    span: int
    depth: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Bilinear) and target.caps.cpu:
            pixel = cls._pixel_bytes(main)
            span = min(min(max(_LINE_BYTES, 16 * pixel), target.caps.local_bytes - 64) // pixel, main.shape[2])
            kernel = cls(value, output, main, span // 16 * 16 or span, 16)
            if span and kernel.direct:
                yield kernel

    @staticmethod
    def _pixel_bytes(main: Bilinear) -> int:
        """The local memory that one pixel of the span takes."""
        return main.columns * (8 if _separable(main) else 24)

    @property
    def _tiles(self) -> int:
        images, height, width, _ = self.main.shape
        return ceil_div(images * height, self.depth) * ceil_div(width, self.span)

    def cost(self, target: Target) -> float:
        rows = min(self.depth, self.main.shape[0] * self.main.shape[1])
        return cost.cpu_time(target, self._tiles, rows * self.span * (2 + self.main.columns / 2))

    def body(self, target: Target) -> Body:
        main, x = self.main, self.main.inputs[0]
        assert isinstance(x, View)
        unit = min(1 << main.columns.bit_length() - 1, 16)
        defines = main.defines() | {"IMAGES": main.shape[0], "SPAN": self.span, "DEPTH": self.depth, "UNIT": unit}
        defines |= {"UN": unit if unit > 1 else "", "SEPARABLE": _separable(main)}
        defines["LARGE"] = main.size * main.dtype.itemsize >= _UNCACHED_BYTES
        loads = {"vertical": Load(main.tables[0], 4, 4), "horizontal": Load(main.tables[1], 4, 4)}
        code = Code(source("spatial/bilinear_lines"), defines, loads, {"input": x, "output": self.output})
        return Body(code, self._tiles, 1, main.columns, self.span * self._pixel_bytes(main))
