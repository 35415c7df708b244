"""Products of many rows with a matrix on a CPU device. Vectors run across the rows, and weights are broadcast.

So the weights keep the file's layout, and need no second copy if they are an embedding table too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.elementwise.narrow import Unpacked
from tflrun.kernels.expr import Code, Load, Value, View, apply, constant, source
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target

MOST_VECTORS = 3  # in a register block


def block_scalars(lanes: int) -> int:
    """With `MOST_VECTORS`, the sums fill three quarters of the registers: 32 with AVX-512, else 16."""
    return max(lanes // 2, 4)


def _per_word(conv: Convolution) -> int:
    return 4 if conv.integer else 1


def _pitch(conv: Convolution, lanes: int) -> int:
    """Of packed rows. The extra vector keeps them out of each other's sets in the cache."""
    return conv.depth // _per_word(conv) + lanes


@dataclass(frozen=True, eq=False)
class OuterProducts(Kernel):
    """A tile is `vectors` vectors of rows by `span` panels of outputs. `block` vectors share a weight's load."""

    main: Convolution
    block: int
    vectors: int
    span: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, Convolution) or not target.caps.cpu:
            return
        lanes, window, weights = target.caps.vector_width, main.window, main.inputs[1]
        if {window.input, window.output} != {(1, 1)} or window.taps > 1 or any(window.before):
            return
        if main.depth % (lanes * _per_word(main)) or 2 * main.rows < lanes:
            return
        signed = main.on_bytes and weights.dtype == np.int8 and not main.weight_zero
        if main.integer and not (
            target.caps.vnni and signed and isinstance(weights, View | Unpacked) and main.constant
        ):
            return
        needed, panels = ceil_div(main.rows, lanes), ceil_div(main.outputs, lanes)
        fitting = target.caps.local_bytes * 5 // 8 // (4 * lanes * _pitch(main, lanes))
        blocks = {min(n, needed, fitting) for n in (2, MOST_VECTORS)} - {0}
        for block, vectors in sorted({(b, min(n * b, needed, fitting // b * b)) for b in blocks for n in (1, 2, 3)}):
            bands = ceil_div(needed, vectors) * main.groups * target.batch
            for span in sorted({ceil_div(panels, ceil_div(n * target.slots, bands)) for n in (1, 2, 3)}):
                yield cls(value, output, main, block, vectors, span)

    def _tiles(self, lanes: int) -> int:
        conv = self.main
        return ceil_div(conv.rows, self.vectors * lanes) * ceil_div(conv.outputs, lanes * self.span) * conv.groups

    def _store_width(self, lanes: int) -> int:
        return min(common_width(self.main.outputs), lanes)

    def _unpacks(self, lanes: int) -> bool:
        """Whether the weights of a block are first widened or gathered in local memory."""
        weights = self.main.inputs[1]
        in_place = isinstance(weights, View) and weights.dense and weights.widest >= _per_word(self.main)
        return not in_place or self.main.outputs % block_scalars(lanes) > 0

    def cost(self, target: Target) -> float:
        conv, lanes = self.main, target.caps.vector_width
        (x, weights, _), width, words = conv.inputs, self._store_width(lanes), conv.depth / _per_word(conv)
        vectors = ceil_div(conv.rows, lanes) / ceil_div(conv.rows, self.vectors * lanes)  # in an average tile
        packing = conv.depth * cost.cpu_cycles(x, lanes) + 10 * words
        storing = lanes / width * cost.cpu_cycles(super().epilogue(target), width) + 5
        reading = conv.depth / lanes * (2 + self._unpacks(lanes) * cost.cpu_cycles(weights, lanes))
        cycles = vectors * packing + self.span * lanes * (
            vectors * ((0.55 + 0.15 / self.block) * words + storing) + reading
        )
        tiles = self._tiles(lanes)
        return cost.cpu_time(target, tiles + -tiles * target.batch % target.slots // target.batch, cycles)

    def epilogue(self, target: Target) -> Value:
        """Bytes of the input are multiplied as unsigned ones, and the bias makes up for their zero point."""
        conv, (x, weights, bias) = self.main, self.main.inputs
        if conv.integer and (zero := conv.input_zero + 128 * (x.dtype == np.int8)):
            data = weights.data
            assert data is not None
            offsets = constant(data.sum(axis=1, dtype=np.int32) * np.int32(zero))
            bias = apply("x0 - x1", np.int32, bias, offsets, on_vectors=True)
        return self.around(conv.biased(bias))

    def body(self, target: Target) -> Body:
        conv, lanes = self.main, target.caps.vector_width
        x, weights, _ = conv.inputs
        if conv.integer and x.dtype == np.int8:
            x = apply("AS(VEC(uchar), x0) ^ (uchar)128", np.uint8, x, on_vectors=True)
        defines = {
            "LANES": lanes,
            "MR": block_scalars(lanes),
            "NV": self.block,
            "REST": ceil_div(conv.rows, lanes) % self.block,
            "VECTORS": self.vectors,
            "SPAN": self.span,
            "PITCH": _pitch(conv, lanes),
            "INTEGER": conv.integer,
            "PER_WORD": _per_word(conv),
            "UNPACKS": self._unpacks(lanes),
            **conv.defines(),
        }
        loads, pointers = {"x": Load(x, lanes, x.columns)}, {}
        if isinstance(weights, View) and not self._unpacks(lanes):
            pointers["matrix"] = weights
        else:
            loads["weights"] = Load(weights, lanes, conv.depth)
        code = Code(source("gemm/outer"), defines, loads, pointers, helpers=source("gemm/outer_block"))
        local_bytes = 4 * defines["PITCH"] * (self.vectors * lanes + self._unpacks(lanes) * defines["MR"])
        return Body(code, self._tiles(lanes), self._store_width(lanes), conv.columns, local_bytes)
