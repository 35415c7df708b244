"""Sums of products with weights on the device. Integers of every width are brought to the fast kernels for bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Shape
from tflrun.kernels.elementwise.narrow import row_major
from tflrun.kernels.expr import Value, View, apply, constant, data_of
from tflrun.kernels.gemm.convolution import Convolution, Filtered
from tflrun.kernels.reduce.fold import Fold
from tflrun.kernels.window.geometry import Window
from tflrun.kernels.window.pad import pad
from tflrun.ops.registry import Lowering
from tflrun.ops.windows import borders_of


def bordered(x: Value, border: Sequence[Sequence[int]], fill: float = 0) -> Value:
    """`pad` that keeps a constant constant."""
    data = data_of(x)
    return pad(x, border, fill) if data is None else constant(np.pad(data, np.array(border), constant_values=fill))


def arranged(ctx: Lowering, x: Value, shape: Shape) -> Value:
    """Weights in row-major order. Fusion decides whether computed ones are worth a step for that."""
    if x.is_constant:
        return row_major(x).reshape(shape)
    return x.reshape(shape) if isinstance(x, View) and x.dense else ctx.store(apply("x0", x.dtype, x).reshape(shape))


def _planes(x: Value, zero: int) -> list[tuple[Value, int, int]]:
    """The bytes of an integer, each with its share of the zero point and its place in bits."""
    if x.dtype.itemsize == 1:
        return [(x, zero, 0)]
    if (data := data_of(x)) is not None:
        return [(constant(data >> 8, np.int8), zero >> 8, 8), (constant(data & 255, np.uint8), zero & 255, 0)]
    high, low = (apply(text, dtype, x, cost=1, on_vectors=True) for text, dtype in (("x0 >> 8", "i1"), ("x0", "u1")))
    return [(high, zero >> 8, 8), (low, zero & 255, 0)]


@dataclass(frozen=True)
class Product:
    """An NHWC input and weights as `kind` takes them, with their zero points."""

    kind: type[Filtered]
    window: Window
    x: Value
    weights: Value
    input_zero: int = 0
    weight_zero: int = 0

    @property
    def channels(self) -> int:
        return self.weights.shape[0 if self.kind is Convolution else 1]

    @property
    def depth(self) -> int:
        return self.weights.size // self.channels

    def padded(self) -> Self:
        """The same with the window's padding as a part of the input."""
        x = pad(self.x, [(0, 0), *borders_of(self.window), (0, 0)], self.input_zero)
        top, left = (min(before, 0) for before in self.window.before)
        return replace(self, x=x, window=replace(self.window, input=(x.shape[1], x.shape[2]), before=(top, left)))

    def totals(self, ctx: Lowering) -> Value:
        """The sum of each output's integer weights in a convolution."""
        offset = np.int64(self.depth * self.weight_zero)
        if (data := self.weights.data) is not None:
            return constant((data.sum(axis=1, dtype=np.int64) - offset).astype(np.int32))
        terms = apply("x0 - zero", np.int32, self.weights, zero=np.int32(self.weight_zero))
        return ctx.store(Fold.of(terms.reshape((*terms.shape, 1)), "a + b", 0)).reshape((self.channels,))

    def _filtered(self, dtype: type, bias: Value | None = None) -> Value:
        shape = (self.x.shape[0], *self.window.output, self.channels)
        inputs = self.x, self.weights, bias or constant(np.zeros(self.channels, dtype))
        return self.kind(shape, np.dtype(dtype), inputs, self.window, self.input_zero, self.weight_zero)

    def sums(self, ctx: Lowering, bias: Value | None = None) -> Value:
        """The accumulators: float32, or int32 for bytes."""
        if self.x.dtype.kind == "f":
            return self._filtered(np.float32, bias)
        if self.kind is not Convolution or not self.input_zero or self.weights.data is not None:
            return self._filtered(np.int32, bias)
        terms = self.totals(ctx), bias or constant(0, np.int32)
        bias = apply("x1 - zero * x0", np.int32, *terms, zero=np.int32(self.input_zero))
        return replace(self.padded(), input_zero=0)._filtered(np.int32, bias)

    def wide_sums(self, ctx: Lowering, bias: Value | None = None) -> Value:
        """Exact int64 accumulators for an int16 input, computed byte by byte in partial sums that fit 32 bits."""
        largest = 255 * 255 if self.kind is Convolution else 128 * 32768
        if self.depth * largest > fixed_point.INT32_MAX:
            parts = [(self._filtered(np.int64), 0)]
        elif self.kind is not Convolution:
            parts = [(self.sums(ctx), 0)]
        else:
            inputs, filters = (
                [(ctx.store(plane), part, place) for plane, part, place in _planes(value, zero)]
                for value, zero in ((self.x, self.input_zero), (self.weights, self.weight_zero))
            )
            parts = [
                (Product(self.kind, self.window, x, weights, x_zero, weight_zero).sums(ctx), x_place + weight_place)
                for x, x_zero, x_place in inputs
                for weights, weight_zero, weight_place in filters
            ]
        terms = [(ctx.store(part), place) for part, place in parts[:-1]] + parts[-1:] + ([(bias, 0)] if bias else [])
        total = " + ".join(f"(long)x{i} * {1 << place}" for i, (_, place) in enumerate(terms))
        return apply(total, np.int64, *(term for term, _ in terms), cost=2 * len(terms))
