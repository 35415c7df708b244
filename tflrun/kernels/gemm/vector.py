"""Convolution on a CPU device: one work-item for each tile, with explicit vectors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import c_type
from tflrun.kernels.elementwise.narrow import floats
from tflrun.kernels.expr import Code, Load, Value, View, apply, relaid, source
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.gemm.dot import EXACT_RUN, PATCH_BYTES, DotProducts
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target
from tflrun.kernels.window.pad import pad

_LOOP_WEIGHTS = 1 << 18  # a loop on one core repacks a matrix up to this size


def _panel_bytes(conv: Convolution, vectors: int, target: Target) -> int:
    """Room to unpack weights that are not repacked. Where there is none, they are read in place."""
    size = 4 * conv.depth * vectors * target.caps.vector_width
    return size if not conv.repackable and size <= target.caps.local_bytes * 3 // 4 else 0


@dataclass(frozen=True, eq=False)
class VectorConv(Kernel):
    """A tile is `rows` pixels by `span` panels, each panel `vectors` vectors of outputs wide."""

    main: Convolution
    block: int
    vectors: int
    rows: int
    span: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, Convolution) or not target.caps.cpu:
            return
        if main.integer and not main.on_bytes:
            return
        in_loop = target.slots == 1 and main.inputs[1].size <= _LOOP_WEIGHTS
        if main.constant and main.window.input == (1, 1) and not in_loop and DotProducts.fitting_rows(main, target):
            return  # a matrix may also be an embedding table, which a repacked copy would hold twice
        lanes = target.caps.vector_width
        needed = ceil_div(main.outputs, lanes)
        vectors = min((4, 3, 2, 1) if lanes == 16 else (2, 1), key=lambda n: ceil_div(needed, n) * (n + 0.3))
        room = target.caps.local_bytes - 64 - _panel_bytes(main, vectors, target)
        fitting = min(room, max(PATCH_BYTES, 4 * main.depth)) // (4 * main.depth)
        block = min((24 if lanes == 16 else 12) // vectors, 8, main.rows, fitting)
        if block <= 0:
            return
        panels, blocks = ceil_div(needed, vectors), ceil_div(main.rows, block)
        wanted = ceil_div(3 * target.slots, target.batch * main.groups)
        options = set()
        for pieces in (1, 2, 4, 16):
            pieces = min(pieces, panels)
            rows = block * max(1, min(blocks // ceil_div(wanted, pieces), fitting // block, 32))
            options.add((rows, ceil_div(panels, pieces)))
        for rows, span in sorted(options):
            yield cls(value, output, main, block, vectors, rows, span)

    def _tiles(self, lanes: int) -> int:
        panels = ceil_div(self.main.outputs, self.vectors * lanes)
        return ceil_div(self.main.rows, self.rows) * ceil_div(panels, self.span) * self.main.groups

    def _widths(self, lanes: int) -> tuple[int, int]:
        return min(common_width(self.main.channels), lanes), min(common_width(self.main.outputs), lanes)

    def _weight_width(self, lanes: int) -> int:
        return min(common_width(self.main.depth), lanes)

    def cost(self, target: Target) -> float:
        conv, lanes = self.main, target.caps.vector_width
        load_width, store_width = self._widths(lanes)
        unpacking = conv.depth / load_width * (cost.cpu_cycles(conv.inputs[0], load_width) + 1)
        storing = lanes / store_width * cost.cpu_cycles(super().epilogue(target), store_width)
        vectors = self.span * self.vectors
        cycles = self.rows * (unpacking + vectors * (conv.depth * 0.8 + storing)) + vectors * conv.depth * 2
        if not conv.repackable:
            width = self._weight_width(lanes)
            cycles += vectors * lanes * conv.depth * (1 + cost.cpu_cycles(conv.inputs[1], width) / width)
        return cost.cpu_time(target, self._tiles(lanes), cycles)

    def _weights(self, lanes: int) -> Value:
        """[group, panel, depth, outputs of a panel], without the zero point."""
        conv, weights, width = self.main, self.main.inputs[1], self.vectors * lanes
        grouped, border = (conv.groups, conv.outputs, conv.depth), ((0, 0), (0, -conv.outputs % width), (0, 0))
        panels = (conv.groups, ceil_div(conv.outputs, width), width, conv.depth)
        if not conv.repackable:
            weights = apply("x0 - zero", conv.dtype, weights, zero=conv.dtype.type(conv.weight_zero))
            return pad(weights.reshape(grouped), border).reshape(panels).transpose((0, 1, 3, 2))
        data = weights.views[0].data
        assert data is not None
        data = data.reshape(grouped).astype(np.int16) - conv.weight_zero if conv.weight_zero else data.reshape(grouped)
        return floats(relaid((np.pad(data, border) if border[1][1] else data).reshape(panels).transpose(0, 1, 3, 2)))

    def epilogue(self, target: Target) -> Value:
        return self.around(self.main.biased(self.main.inputs[2]))

    def body(self, target: Target) -> Body:
        conv, lanes = self.main, target.caps.vector_width
        load_width, store_width = self._widths(lanes)
        x = conv.inputs[0]
        defines: dict[str, int | str] = {
            "LANES": lanes,
            "MR": self.block,
            "NV": self.vectors,
            "BM": self.rows,
            "SPAN": self.span,
            "RUN": min(EXACT_RUN, conv.depth) if conv.integer else conv.depth,
            "XV": load_width,
            "XF": c_type(np.dtype(np.float32), load_width),
            "TAP_LOOP": "UNROLL" if conv.depth <= 32 and isinstance(x, View) else "ROLLED",
            **conv.defines(),
        }
        loads = {"x": Load(x, load_width, x.columns)}
        scalars = {"input_zero": np.float32(conv.input_zero)}
        start, panel_bytes = self.rows * conv.depth, _panel_bytes(conv, self.vectors, target)
        if panel_bytes:
            width = self._weight_width(lanes)
            loads["given"], scalars["weight_zero"] = (
                Load(conv.inputs[1], width, conv.depth),
                np.float32(conv.weight_zero),
            )
            defines |= {"KV": width, "KF": c_type(np.dtype(np.float32), width), "PANEL_START": start}
            place = "patches + first_weight + ((row) - first_weight) * NV * LANES + (col)"
            defines["weights(row, col)"] = f"LOAD_ANYWHERE(LANES, {place})"
        else:
            loads["weights"] = Load(self._weights(lanes), lanes, self.vectors * lanes)
        text = source("gemm/vector_patches") + source("gemm/vector_computed" if panel_bytes else "gemm/vector")
        code = Code(text, defines, loads, scalars=scalars, helpers=source("gemm/vector_block"))
        return Body(code, self._tiles(lanes), store_width, conv.columns, 4 * start + panel_bytes)
