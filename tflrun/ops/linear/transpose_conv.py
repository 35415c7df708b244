"""Transposed convolutions. Each phase of the stride is an ordinary convolution; the results are interleaved."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import MAX_ELEMENTS, Value
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.window.geometry import Window
from tflrun.ops.linear import weighted
from tflrun.ops.linear.conv import conv_window
from tflrun.ops.linear.operands import TYPES, check_channels, refuses_types, zero_points
from tflrun.ops.linear.product import Product, arranged, bordered
from tflrun.ops.quantized import UNBOUNDED
from tflrun.ops.registry import FLOAT, Lowering, define, integers
from tflrun.ops.windows import overlap


def _check_operands(op: Operator) -> None:
    x, weights = op.inputs[:2]
    fits = x.rank == weights.rank == 4 and x.shape[3] == weights.shape[3] and x.size and weights.size
    require(fits, f"the weights {list(weights.shape)} do not fit the input {list(x.shape)}")


def convolution_order(op: Operator) -> Operator:
    """A transposed convolution with its operands in the order of a convolution's."""
    return replace(op, operands=(op.operands[2], op.operands[1], op.optional(3)))


def _from_builtin(op: Operator) -> Operator:
    shape, ordered = integers(op.inputs[0], "output shape"), convolution_order(op)
    _check_operands(ordered)
    x, weights = ordered.inputs[:2]
    fits = np.shape(shape) == (4,) and min(shape) >= 1 and (shape[0], shape[3]) == (x.shape[0], weights.shape[0])
    require(fits, f"the output shape {shape} does not fit the input {list(x.shape)} and weights {list(weights.shape)}")
    return replace(ordered, options={**op.options, "size": shape[1:3]})


def _from_custom(op: Operator) -> Operator:
    require(len(op.custom_options) >= 12, "its options must be three int32: padding and two strides")
    padding, across, down = struct.unpack_from("<3i", op.custom_options)
    require(padding in (1, 2), f"the padding {padding} is neither 1 (same) nor 2 (valid)")
    _check_operands(op)
    pairs = zip(op.inputs[0].shape[1:3], op.inputs[1].shape[1:3], (down, across))
    size = [n * stride if padding == 1 else (n - 1) * stride + reach for n, reach, stride in pairs]
    named = {"padding": "SAME" if padding == 1 else "VALID", "fused_activation_function": UNBOUNDED}
    return replace(op, options={**named, "stride_h": down, "stride_w": across, "size": size})


def _forward(op: Operator) -> Window:
    """The window of the convolution of which this is the transpose: from its output to its input."""
    x, weights = op.inputs[:2]
    window = conv_window(replace(op, operands=(replace(x, shape=(x.shape[0], *op.options["size"], 1)), weights)))
    return replace(window, output=(x.shape[1], x.shape[2]))


def _infer(op: Operator) -> Shape:
    window, channels = _forward(op), op.inputs[1].shape[0]
    check_channels(op, channels)
    _spread(op).check(op.inputs[0].shape[0], op.inputs[1].shape)
    return (op.inputs[0].shape[0], *window.input, channels)


class Spread(NamedTuple):
    """Along each axis, input i and tap t add to output i * stride + t - before, of `size` outputs."""

    size: Sequence[int]
    stride: Sequence[int]
    before: Sequence[int]

    @classmethod
    def of(cls, size: Sequence[int], stride: Sequence[int], before: Sequence[int]) -> "Spread":
        """All strides that put the second input beyond the output act alike, and the shortest has the fewest phases."""
        return cls(size, [min(step, margin + n) for n, step, margin in zip(size, stride, before)], before)

    def check(self, batch: int, weights: Shape) -> None:
        """Long strides make the phases and their results larger than the operands."""
        taps = math.prod(ceil_div(k, s) for k, s in zip(weights[1:-1], self.stride))
        largest = math.prod(self.stride) * weights[0] * max(taps * weights[-1], batch * math.prod(self.blocks))
        require(largest <= MAX_ELEMENTS, f"the strides {list(self.stride)} and its window are too large")

    def multiply(self, x: np.ndarray, weights: np.ndarray, dilation: Shape = (1, 1)) -> np.ndarray:
        """`weights` are [outputs, *taps, inputs]."""
        canvas, every = np.zeros((len(x), *self.size, len(weights))), slice(None)
        for tap in np.ndindex(weights.shape[1:-1]):
            axes = zip(tap, dilation, x.shape[1:-1], *self)
            sources, places = zip(*(overlap(t * d - before, stride, n, size) for t, d, n, size, stride, before in axes))
            canvas[(every, *places)] += x[(every, *sources)] @ weights[(every, *tap)].T
        return canvas

    @property
    def blocks(self) -> Shape:
        """How many outputs each phase has."""
        return tuple(ceil_div(before + size, stride) for size, stride, before in zip(*self))

    def phases(self, weights: Value, fill: int = 0) -> Value:
        """From [outputs, *taps, inputs] to [*stride, outputs, *taps of a phase, inputs]."""
        (outputs, *taps, inputs), rank = weights.shape, len(self.size)
        weights = bordered(weights, [(0, 0), *((0, -k % s) for k, s in zip(taps, self.stride)), (0, 0)], fill)
        split = (outputs, *(n for k, s in zip(taps, self.stride) for n in (ceil_div(k, s), s)), inputs)
        ranges = [range(n)[:: -1 if axis % 2 and axis < 2 * rank else 1] for axis, n in enumerate(split)]
        order = (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2))
        return weights.reshape(split).select(ranges).transpose(order)

    def biases(self, bias: Value | None) -> Value | None:
        return bias and bias.reshape((bias.size,)).broadcast((math.prod(self.stride), bias.size))

    def interleaved(self, results: Value, batch: int, outputs: int) -> Value:
        rank = len(self.size)
        order = (0, *(axis for i in range(1, rank + 1) for axis in (i, i + rank)), 2 * rank + 1)
        full = results.reshape((batch, *self.blocks, *self.stride, outputs)).transpose(order)
        full = full.reshape((batch, *(n * s for n, s in zip(self.blocks, self.stride)), outputs))
        for axis, (before, size) in enumerate(zip(self.before, self.size), 1):
            full = full.slice(axis, before, size)
        return full


def _spread(op: Operator) -> Spread:
    window = _forward(op)
    return Spread.of(window.input, window.stride, window.before)


def _reference(op: Operator, *arrays: np.ndarray) -> np.ndarray:
    return weighted.evaluate(op, _spread(op).multiply, *arrays)


def _lower(op: Operator, ctx: Lowering, x: Value, weights: Value, bias: Value | None = None) -> Value:
    spread = _spread(op)
    phases, (height, width) = spread.phases(weights, zero_points(op)[1]), spread.blocks
    down, across, outputs, tall, wide, inputs = phases.shape
    window = Window((x.shape[1], x.shape[2]), (height, width), (tall, wide), before=(tall - 1, wide - 1))
    product = Product(Convolution, window, x, arranged(ctx, phases, (down * across * outputs, tall * wide * inputs)))
    return spread.interleaved(ctx.store(weighted.lowered(op, ctx, product, spread.biases(bias))), x.shape[0], outputs)


def _define(
    name: str, dtypes: tuple[str, ...], plain: Callable[[Operator], Operator], order: tuple[int, ...], **details: Any
) -> None:
    """`plain` gives the operator with the operands at `order` as input, weights and bias, and `size` in its options."""
    define(
        name,
        dtypes,
        lambda op: _infer(plain(op)),
        lambda op, *xs: _reference(plain(op), *(xs[i] for i in order if i < len(xs))),
        lambda op, ctx, *xs: _lower(plain(op), ctx, *(xs[i] for i in order if i < len(xs))),
        main=order[0],
        **details,
    )


_define(
    "TRANSPOSE_CONV",
    TYPES,
    _from_builtin,
    (2, 1, 3),
    inputs=(3, 4),
    host_inputs=(0,),
    refuses=lambda op: refuses_types(convolution_order(op)),
)
_define(
    "Convolution2DTransposeBias", FLOAT, _from_custom, (0, 1, 2), inputs=(3, 3), refuses=refuses_types, builtin=False
)
