"""Bilinear and area resizing of large pictures of bytes on a GPU, in tiles that pass through local memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, constant, source
from tflrun.kernels.spatial.resize import Area, Bilinear
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target

LEAST_BYTES = 1 << 20  # read and written; smaller pictures wait for latency, which three phases would add to
_LANES = 32
_MOST_SHRINKING = 4  # beyond that, bilinear would load mostly pixels that it does not use
_FEWEST_WEIGHTS = 200  # different pairs of them
_LOCAL_BYTES = 40 << 10  # so that several tiles share a compute unit, and their phases overlap


def _pitch(least: int, line: int) -> int:
    """Rows that far apart in local memory are aligned to 16 bytes wherever those of the picture are."""
    return least + (line - least) % 16


def _ties_are_rare(main: Bilinear) -> bool:
    """Whether few float sums lie half-way between integers. Many do if the weights are, say, sixths."""
    down, across = (len(np.unique(np.round(blend.fraction % 1, 3))) for blend in main.blends)
    return not main.fixed_point and down * across >= _FEWEST_WEIGHTS


@dataclass(frozen=True, eq=False)
class StagedResize(Kernel):
    """A tile has the output rows that start in `depth` source rows, and `each` bytes of them for a work-item."""

    main: Bilinear | Area
    each: int
    depth: int
    group: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, Bilinear | Area) or main.dtype.itemsize > 1 or target.caps.group_size < _LANES:
            return
        x, across = main.inputs[0], main.axes[1]
        mild = all(axis.source <= _MOST_SHRINKING * axis.target for axis in main.axes)
        if mild and (x.size + main.size) * target.batch >= LEAST_BYTES and x.size >= 16:
            group, room = target.caps.group_size, min(_LOCAL_BYTES, target.caps.local_bytes - 64)
            each = min(max(4 * across.target // across.source, 1), 4, ceil_div(across.target * main.columns, group))
            sized = (cls(value, output, main, each, depth, group) for depth in (16, 12, 8, 4, 2, 1))
            if (kernel := next((k for k in sized if k._sizes["LOCAL_BYTES"] <= room), None)) and kernel.direct:
                yield kernel

    @cached_property
    def _reads(self) -> list[tuple[np.ndarray, int]]:
        """For each axis, the first source pixel of each output, and how many it reads. Row -1 stands for row 0."""
        if isinstance(self.main, Area):
            return [(first, shares.shape[1]) for first, shares in (axis.coverage() for axis in self.main.axes)]
        down, across = self.main.blends
        return [(np.where(down.fraction < 0, -1, down.low), 2), (across.low, 2)]

    @cached_property
    def _bands(self) -> np.ndarray:
        """For each source row from the first that is read, the first output row that starts at it or below."""
        tops = self._reads[0][0]
        return np.searchsorted(tops, np.arange(tops[0], tops[-1] + self.depth + 1))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        (tops, reach_y), (lefts, reach_x), channels = *self._reads, self.main.columns
        in_line, out_line = (channels * n for n in (self.main.axes[1].source, self.main.axes[1].target))
        across, warp = ceil_div(out_line, self.group * self.each), _LANES * self.each
        span = ceil_div(out_line, across * warp) * warp
        starts = np.arange(0, out_line, span)
        pixels = lefts[(np.minimum(starts + span, out_line) - 1) // channels] - lefts[starts // channels] + reach_x
        chunks = ceil_div(int(pixels.max()) * channels + 15, 16)
        in_rows, out_rows = self.depth + reach_y - 1, int(np.diff(self._bands[:: self.depth]).max())
        in_pitch, out_pitch = _pitch(16 * chunks, in_line), _pitch(span, out_line)
        at_output = ceil_div(in_rows * in_pitch + 15, 16)
        at_rows = at_output + ceil_div(out_rows * out_pitch + 15, 16)
        return {
            "SPAN": span,
            "ACROSS": len(starts),
            "GROUPS": ceil_div(int(tops[-1] - tops[0]) + 1, self.depth),
            "FIRST_ROW": int(tops[0]),
            "REACH_Y": reach_y,
            "REACH_X": reach_x,
            "IN_LINE": in_line,
            "IN_ROWS": in_rows,
            "IN_CHUNKS": chunks,
            "IN_PITCH": in_pitch,
            "OUT_LINE": out_line,
            "OUT_PITCH": out_pitch,
            "AT_OUTPUT": at_output,
            "AT_ROWS": at_rows,
            "LOCAL_BYTES": 16 * at_rows + 8 * out_rows + 4 * (self.depth + 1),
            "OUT_ROWS": out_rows,
        }

    @property
    def _tiles(self) -> int:
        return self.main.shape[0] * self._sizes["GROUPS"] * self._sizes["ACROSS"]

    def cost(self, target: Target) -> float:
        sizes = self._sizes
        blending = sizes["OUT_ROWS"] * (2 + 3 * sizes["REACH_X"] * sizes["REACH_Y"]) + 2 * sizes["IN_ROWS"]
        return cost.streaming_time(target, self._tiles, 100 + self.each * blending)

    def body(self, target: Target) -> Body:
        main, x = self.main, self.main.inputs[0]
        assert isinstance(x, View)
        defines: dict[str, int | str] = {**main.defines(), **self._sizes, "EACH": self.each, "DEPTH": self.depth}
        defines |= {"IN_SIZE": f"{x.size}u", "DENORMALS": target.caps.ptx and main.dtype == np.uint8}
        pointers = {"input": x, "output": self.output, "bands": constant(self._bands, np.int32)}
        if isinstance(main, Area):
            loads, pointers = {}, pointers | main.tables
        else:
            loads = {"vertical": Load(main.tables[0], 4, 4), "horizontal": Load(main.tables[1], 4, 4)}
            defines |= {"FIXED_POINT": main.fixed_point, "SHORTCUT": _ties_are_rare(main)}
        code = Code(source("spatial/staged"), defines | {"AREA": isinstance(main, Area)}, loads, pointers)
        return Body(code, self._tiles, 1, main.columns, self._sizes["LOCAL_BYTES"])
