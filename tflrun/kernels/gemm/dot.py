"""Matrix products on a CPU device that read the weights as the file has them: vectors run along the reduction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import c_type
from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target

EXACT_RUN = 2**24 // (255 * 255)  # products of bytes that a float32 accumulator holds exactly
PATCH_BYTES = 128 << 10  # what stays in a core's own cache


@dataclass(frozen=True, eq=False)
class DotProducts(Kernel):
    """A tile is `rows` pixels by `span` panels, each one vector of outputs wide. `block` rows share a weight's load."""

    main: Convolution
    block: int
    rows: int
    span: int

    @staticmethod
    def fitting_rows(conv: Convolution, target: Target) -> int:
        """How many rows of patches a tile has room for. It is 0 if the reduction is short or ragged."""
        lanes, row_bytes = target.caps.vector_width, 4 * conv.depth
        if conv.depth % lanes or conv.depth < 4 * lanes:
            return 0
        return min(target.caps.local_bytes - 64, max(2 * PATCH_BYTES, 6 * row_bytes)) // row_bytes

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, Convolution) or not target.caps.cpu or (main.integer and not main.on_bytes):
            return
        lanes, fitting = target.caps.vector_width, cls.fitting_rows(main, target)
        if not fitting or (main.repackable and main.window.input != (1, 1)):
            return
        block = min(6 if lanes == 16 else 3, main.rows, fitting)
        panels, blocks = ceil_div(main.outputs, lanes), ceil_div(main.rows, block)
        wanted = ceil_div(3 * target.slots, target.batch * main.groups)
        for pieces in sorted({min(pieces, panels) for pieces in (1, 2, 4, 16, wanted)}):
            bands = max(ceil_div(wanted, pieces), ceil_div(blocks, fitting // block))
            yield cls(value, output, main, block, block * ceil_div(blocks, bands), ceil_div(panels, pieces))

    def _tiles(self, lanes: int) -> int:
        conv = self.main
        return ceil_div(conv.rows, self.rows) * ceil_div(conv.outputs, lanes * self.span) * conv.groups

    def _widths(self, lanes: int) -> tuple[int, int]:
        return min(common_width(self.main.channels), lanes), min(common_width(self.main.outputs), lanes)

    def _unpacks(self, target: Target) -> bool:
        """Whether a panel of weights is widened once, into local memory, and not for each block of rows."""
        conv, weights = self.main, self.main.inputs[1]
        room = 4 * conv.depth * (self.rows + target.caps.vector_width) <= target.caps.local_bytes - 64
        ready = isinstance(weights, View) and weights.dtype == np.float32 and weights.widest >= target.caps.vector_width
        return room and self.rows > self.block and not ready

    def cost(self, target: Target) -> float:
        conv, lanes = self.main, target.caps.vector_width
        load_width, store_width = self._widths(lanes)
        patches = conv.depth / load_width * (cost.cpu_cycles(conv.inputs[0], load_width) + 1)
        storing = lanes / store_width * cost.cpu_cycles(super().epilogue(target), store_width) + 2 * lanes
        passes = 1 if self._unpacks(target) else self.rows / self.block
        weights = conv.depth * (2 + passes * cost.cpu_cycles(conv.inputs[1], lanes))
        cycles = self.rows * patches + self.span * (self.rows * (conv.depth + storing) + weights)
        return cost.cpu_time(target, self._tiles(lanes), cycles)

    def epilogue(self, target: Target) -> Value:
        return self.around(self.main.biased(self.main.inputs[2]))

    def body(self, target: Target) -> Body:
        conv, lanes = self.main, target.caps.vector_width
        (load_width, store_width), (x, weights, _) = self._widths(lanes), conv.inputs
        defines: dict[str, int | str] = {
            "LANES": lanes,
            "MR": self.block,
            "NV": 1,
            "BM": self.rows,
            "SPAN": self.span,
            "RUN": min(EXACT_RUN * lanes, conv.depth) if conv.integer else conv.depth,
            "UNPACKS": self._unpacks(target),
            "XV": load_width,
            "XF": c_type(np.dtype(np.float32), load_width),
            "TAP_LOOP": "ROLLED",
            "WEIGHT_ZERO": conv.weight_zero,
            **conv.defines(),
        }
        code = Code(
            source("gemm/vector_patches") + source("gemm/dot"),
            defines,
            {"x": Load(x, load_width, x.columns), "weights": Load(weights, lanes, conv.depth)},
            scalars={"input_zero": np.float32(conv.input_zero)},
            helpers=source("gemm/dot_block"),
        )
        local_bytes = 4 * conv.depth * (self.rows + lanes * self._unpacks(target))
        return Body(code, self._tiles(lanes), store_width, conv.columns, local_bytes)
