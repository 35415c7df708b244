"""Convolution on a GPU: an implicit GEMM through local memory, on tensor cores or plain arithmetic."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import word_type
from tflrun.kernels.elementwise.narrow import Widened
from tflrun.kernels.expr import Code, Load, Produced, Value, View, apply, constant, data_of, source
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.gemm.tiling import Problem, Tiling, ranked
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target
from tflrun.kernels.window.pad import pad


@dataclass(frozen=True, eq=False)
class Words(Value):
    """Each four bytes of a row as one int32."""

    @classmethod
    def of(cls, x: Value) -> Self:
        return cls((*x.shape[:-1], x.columns // 4), np.dtype(np.int32), (x,))

    @property
    def widest(self) -> int:
        return min(common_width(self.columns), 4)

    def code(self, width: int, columns: int, target: Target) -> Code:
        return Code("return AS(VEC(T), x(row, col * 4));", loads={"x": Load(self.inputs[0], 4 * width, 4 * columns)})

    def own_work(self, width: int) -> float:
        return self.inputs[0].work(4 * width)


def _problem(value: Value, conv: Convolution, mma: bool) -> Problem:
    x = conv.inputs[0]
    size = x.dtype.itemsize
    width = min(common_width(conv.channels), 16 // size)
    width = min(width, max(x.widest, 4)) if isinstance(x, View) else min(width, 4)
    work = x.work(width) + (0 if conv.window.pointwise else 20)
    store_width = min(common_width(conv.outputs), 4)
    store_work = value.substitute(lambda node: Produced(conv.shape, conv.dtype, ()) if node is conv else None).work(
        store_width
    )
    batch = int(np.clip(200 // work, 1, 8))
    words = ceil_div(conv.depth * size, 4)
    sizes = conv.rows, conv.outputs, conv.groups, words
    weight_work = 0 if conv.repackable else conv.inputs[1].work(min(16 // size, common_width(conv.depth)))
    weight_work *= ceil_div(16 // size, common_width(conv.depth))
    return Problem(*sizes, mma, width * size, work, batch, store_width, store_work, weight_work)


@dataclass(frozen=True, eq=False)
class TiledConv(Kernel):
    main: Convolution
    mma: bool
    tiling: Tiling
    estimate: float = field(repr=False)

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, Convolution) or target.caps.cpu:
            return
        if main.integer and not (main.on_bytes and (main.input_zero == 0 or main.inputs[1].data is not None)):
            return
        mma = target.caps.mma and (main.integer or target.fast)
        for time, tiling in ranked(_problem(value, main, mma), target.caps, target.batch, count):
            yield cls(value, output, main, mma, tiling, time)

    def cost(self, target: Target) -> float:
        return self.estimate

    @property
    def _weight_zero(self) -> int:
        """Packed weights are signed bytes, so unsigned ones move down by 128 with their zero point."""
        return self.main.weight_zero - (128 if self.main.inputs[1].dtype == np.uint8 else 0)

    def _weights(self) -> Value:
        """One row for each output channel, filled up with zeros to whole vectors: words, or else float16."""
        weights = self.main.inputs[1]
        border = ((0, 0), (0, -self.main.depth % (16 // weights.dtype.itemsize)))
        if isinstance(weights, Widened):
            return pad(weights.inputs[0].reshape(weights.shape), border)
        if (data := data_of(weights)) is None:
            if weights.dtype == np.uint8:
                weights = apply("x0 ^ (uchar)128", np.uint8, weights, cost=0.25, on_vectors=True)
            return Words.of(pad(weights, border)) if self.main.integer else pad(weights, border)
        if data.dtype == np.uint8:
            data = data ^ np.uint8(128)
        return constant(np.ascontiguousarray(np.pad(data, border) if border[1][1] else data).view(self.main.dtype))

    def epilogue(self, target: Target) -> Value:
        conv = self.main
        added, bias = conv.inputs[2], data_of(conv.inputs[2])
        if conv.input_zero and (weights := conv.inputs[1].data) is not None:
            offsets = conv.input_zero * (weights.sum(axis=1, dtype=np.int64) - conv.depth * conv.weight_zero)
            if bias is None:
                added = apply("x0 - x1", np.int32, added, constant(offsets.astype(np.int32)), on_vectors=True)
            else:
                added = constant((bias - offsets).astype(np.int32))
        return self.around(conv.biased(added))

    def body(self, target: Target) -> Body:
        conv, t, group = self.main, self.tiling, target.caps.group_size
        problem, x, weights = _problem(self.value, conv, self.mma), conv.inputs[0], self._weights()
        if self.mma and not conv.integer:
            x = apply("to_tf32(x0)", np.float32, x)
            weights = weights if weights.dtype == np.float16 else apply("to_tf32(x0)", np.float32, weights)
        (bm, bn), (pitch, out_pitch) = t.block(self.mma), t.pitches(self.mma)
        load_width = problem.load_bytes // x.dtype.itemsize
        loads = ceil_div(bm * t.bk * 4 // problem.load_bytes, group)
        early = bm * bn <= 2 * group * problem.store_width
        steps = ceil_div(t.bk, t.split * (8 if self.mma else 4))
        defines: dict[str, int | str | np.dtype] = {
            "X": x.dtype,
            "XV": load_width,
            "XW": word_type(x.dtype, load_width),
            "X_BATCH": ceil_div(loads, ceil_div(loads, problem.load_batch)),
            "MMA": self.mma,
            "CONSTANT_WEIGHTS": conv.constant,
            "HALF_WEIGHTS": weights.dtype == np.float16,
            "OFFSET_WEIGHTS": self._weight_zero != 0,
            "ROW_WORDS": weights.columns,
            "CHUNKS": ceil_div(problem.words, t.bk),
            "EARLY": early,
            "K_LOOP": "UNROLL"
            if steps * t.tm * t.tn <= 16
            else '_Pragma("unroll 2")'
            if t.tm * t.tn <= 8
            else "ROLLED",
            "OUT_LOOP": "UNROLL" if early else "ROLLED",
            "BM": bm,
            "BN": bn,
            "PITCH": pitch,
            "OUT_PITCH": out_pitch,
            **{name.upper(): size for name, size in t._asdict().items()},
            **conv.defines(),
        }
        code = Code(
            source("gemm/tiled"),
            defines,
            {"x": Load(x, load_width, x.columns), "weights": Load(weights, 4, weights.columns)},
            scalars={"padding": conv.padding(load_width), "weight_zero": conv.dtype.type(self._weight_zero)},
        )
        tiles = ceil_div(conv.rows, bm) * ceil_div(conv.outputs, bn) * conv.groups
        return Body(code, tiles, problem.store_width, conv.columns, int(t.local_bytes(self.mma)))
