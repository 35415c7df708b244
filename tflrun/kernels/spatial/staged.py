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

LEAST_BYTES = 1 << 20  # read and written; smaller pictures wait for latency, which two phases would add to
_LANES = 32
_MOST_SHRINKING = 4  # beyond that, bilinear would load mostly pixels that it does not use
_FEWEST_WEIGHTS = 200  # different pairs of them
_SHORTEST_LINE = 16
_DEPTHS = 32, 24, 16, 12, 8, 4, 2, 1
_LOCAL_BYTES = 24 << 10  # so that several tiles share a compute unit, and their phases overlap


def _pitch(least: int, line: int) -> int:
    """Rows that far apart in local memory are aligned to 16 bytes wherever those of the picture are."""
    return least + (line - least) % 16


def _ties_are_rare(main: Bilinear) -> bool:
    """Whether few float sums lie half-way between integers. Many do if the weights are, say, sixths."""
    down, across = (len(np.unique(np.round(blend.fraction % 1, 3))) for blend in main.blends)
    return not main.fixed_point and down * across >= _FEWEST_WEIGHTS


@dataclass(frozen=True, eq=False)
class StagedResize(Kernel):
    """A tile has the output rows that start in `depth` source rows, and four bytes of each for a work-item."""

    main: Bilinear | Area
    depth: int
    group: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, Bilinear | Area) or main.dtype.itemsize > 1 or target.caps.group_size < _LANES:
            return
        x, line = main.inputs[0], main.shape[2] * main.columns
        mild = all(axis.source <= _MOST_SHRINKING * axis.target for axis in main.axes)
        if mild and (x.size + main.size) * target.batch >= LEAST_BYTES and min(x.size, line) >= _SHORTEST_LINE:
            room = min(_LOCAL_BYTES, target.caps.local_bytes - 64)
            sized = (cls(value, output, main, depth, target.caps.group_size) for depth in _DEPTHS)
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
        aligned = (
            self.output.dense and out_line % 4 == self.output.offset % 4 == self.output.storage.sample_pitch % 4 == 0
        )
        warp = 4 * (_LANES if aligned else _LANES - 1)
        span = ceil_div(out_line, ceil_div(out_line, self.group // _LANES * warp) * warp) * warp
        starts = np.arange(0, out_line, span)
        lasts = np.minimum(starts + span + 4 * _LANES - warp, out_line) - 1
        firsts = lefts[starts // channels]
        step = 256 * int(firsts[-1]) // max(len(starts) - 1, 1)
        line = np.arange(len(starts)) * step >> 8
        margin = int((line - firsts).max())
        pixels = lefts[lasts // channels] - np.maximum(line - margin, 0) + reach_x
        chunks = ceil_div(int(pixels.max()) * channels + 15, 16)
        in_rows, out_rows = self.depth + reach_y - 1, int(np.diff(self._bands[:: self.depth]).max())
        in_pitch = _pitch(16 * chunks, in_line)
        at_rows = ceil_div(in_rows * in_pitch + 15, 16)
        return {
            "SPAN": span,
            "ACROSS": len(starts),
            "GROUPS": ceil_div(int(tops[-1] - tops[0]) + 1, self.depth),
            "FIRST_ROW": int(tops[0]),
            "LEFT_STEP": step,
            "LEFT_MARGIN": margin,
            "REACH_Y": reach_y,
            "REACH_X": reach_x,
            "IN_LINE": in_line,
            "IN_ROWS": in_rows,
            "IN_CHUNKS": chunks,
            "IN_PITCH": in_pitch,
            "OUT_LINE": out_line,
            "ALIGNED": aligned,
            "AT_ROWS": at_rows,
            "LOCAL_BYTES": 16 * at_rows + 4 * (reach_y + 1) * out_rows + 4 * (self.depth + 1),
            "OUT_ROWS": out_rows,
        }

    @property
    def _tiles(self) -> int:
        return self.main.shape[0] * self._sizes["GROUPS"] * self._sizes["ACROSS"]

    def cost(self, target: Target) -> float:
        sizes = self._sizes
        blending = sizes["OUT_ROWS"] * (2 + 3 * sizes["REACH_X"] * sizes["REACH_Y"]) + 2 * sizes["IN_ROWS"]
        return cost.streaming_time(target, self._tiles, 100 + 4 * blending)

    def body(self, target: Target) -> Body:
        main, x = self.main, self.main.inputs[0]
        assert isinstance(x, View)
        denormals = target.caps.ptx and main.dtype == np.uint8
        shortcut = isinstance(main, Bilinear) and _ties_are_rare(main)
        defines: dict[str, int | str] = {**main.defines(), **self._sizes, "DEPTH": self.depth, "IN_SIZE": f"{x.size}u"}
        defines |= {"AREA": isinstance(main, Area), "DENORMALS": denormals, "SHORTCUT": shortcut}
        pointers = {"input": x, "output": self.output, "bands": constant(self._bands, np.int32)}
        loads = {"alone": Load(main, 1, main.columns)}
        if isinstance(main, Area):
            pointers |= main.tables
        else:
            across = np.array(main.tables[1].data)
            if denormals and shortcut:
                across.view(np.float32)[:, 2:] *= 2**16
            loads |= {"vertical": Load(main.tables[0], 4, 4), "horizontal": Load(constant(across), 4, 4)}
            defines["FIXED_POINT"] = main.fixed_point
        code = Code(source("spatial/staged"), defines, loads, pointers)
        return Body(code, self._tiles, 1, main.columns, self._sizes["LOCAL_BYTES"])
