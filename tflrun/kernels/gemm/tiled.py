"""Convolution on a GPU: an implicit GEMM through local memory, on tensor cores or plain arithmetic."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import word_type
from tflrun.kernels.expr import Code, Load, Produced, Value, View, apply, constant, data_of, source
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.gemm.operand import as_halves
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
        if main.integer and not main.on_signed_weights:
            return
        mma = target.caps.mma and (main.integer or target.fast)
        for time, tiling in ranked(_problem(value, main, mma), target.caps, target.batch, count):
            yield cls(value, output, main, mma, tiling, time)

    def cost(self, target: Target) -> float:
        return self.estimate

    @property
    def tiles(self) -> int:
        conv, (bm, bn) = self.main, self.tiling.block(self.mma)
        return ceil_div(conv.rows, bm) * ceil_div(conv.outputs, bn) * conv.groups

    def _weights(self) -> Value:
        """One row for each output channel, filled up with zeros to whole vectors: words, or else float16."""
        weights = self.main.signed_weights
        border = ((0, 0), (0, -self.main.depth % (16 // weights.dtype.itemsize)))
        if halves := as_halves(weights):
            return pad(halves, border)
        if (data := data_of(weights)) is None:
            return Words.of(pad(weights, border)) if self.main.integer else pad(weights, border)
        return constant(np.ascontiguousarray(np.pad(data, border) if border[1][1] else data).view(self.main.dtype))

    def epilogue(self, target: Target) -> Value:
        return self.around(self.main.biased(self.main.offset_bias()))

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
            "OFFSET_WEIGHTS": conv.signed_weight_zero != 0,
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
            scalars={"padding": conv.padding(load_width), "weight_zero": conv.dtype.type(conv.signed_weight_zero)},
        )
        return Body(code, self.tiles, problem.store_width, conv.columns, int(t.local_bytes(self.mma)))
