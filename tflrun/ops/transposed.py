"""Transposed convolutions. Each phase of the stride is an ordinary convolution; the results are interleaved."""

import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tflrun import quant
from tflrun.errors import require
from tflrun.ir import Operator, Shape
from tflrun.kernels.conv.value import Convolution
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.values import Value, constant
from tflrun.kernels.window import Window
from tflrun.ops import quantized as q
from tflrun.ops.conv import (
    centred_pair,
    check_channels,
    conclude,
    conv_window,
    output_ratios,
    refuses_types,
    zero_points,
)
from tflrun.ops.registry import BYTES, FLOAT, Lowering, define, integers


def _check_operands(op: Operator) -> None:
    x, weights = op.inputs[:2]
    fits = x.rank == weights.rank == 4 and x.shape[3] == weights.shape[3] and x.size and weights.size
    require(fits, f"the weights {list(weights.shape)} do not fit the input {list(x.shape)}")


def _ordered(op: Operator) -> Operator:
    """TRANSPOSE_CONV with its operands in the order of a convolution's."""
    return replace(op, operands=(op.operands[2], op.operands[1], op.optional(3)))


def _from_builtin(op: Operator) -> Operator:
    shape, ordered = integers(op.inputs[0], "output shape"), _ordered(op)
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
    return replace(
        op, options={"padding": "SAME" if padding == 1 else "VALID", "stride_h": down, "stride_w": across, "size": size}
    )


def _forward(op: Operator) -> Window:
    """The window of the convolution of which this is the transpose: from its output to its input."""
    x, weights = op.inputs[:2]
    window = conv_window(replace(op, operands=(replace(x, shape=(x.shape[0], *op.options["size"], 1)), weights)))
    return replace(window, output=(x.shape[1], x.shape[2]))


def _infer(op: Operator) -> Shape:
    window, channels = _forward(op), op.inputs[1].shape[0]
    check_channels(op, channels)
    return (op.inputs[0].shape[0], *window.input, channels)


def _reference(op: Operator, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    window, (x, weights) = _forward(op), centred_pair(op, x, weights)
    (height, width), (down, across), (top, left) = window.output, window.stride, window.before
    room = (
        max(n * s + k, b + size)
        for n, s, k, b, size in zip(window.output, window.stride, window.size, window.before, window.input)
    )
    canvas = np.zeros((len(x), *room, len(weights)))
    for y, z in np.ndindex(window.size):
        canvas[:, y::down, z::across][:, :height, :width] += x @ weights[:, y, z].T
    return conclude(op, canvas[:, top:, left:][:, : window.input[0], : window.input[1]], bias)


def _lower(op: Operator, ctx: Lowering, x: Value) -> Value:
    forward, weights, zeros = _forward(op), op.inputs[1].value, zero_points(op)
    (down, across), outputs, batch = forward.stride, len(weights), x.shape[0]
    size = ceil_div(forward.size[0], down), ceil_div(forward.size[1], across)
    border = [(0, 0), (0, size[0] * down - forward.size[0]), (0, size[1] * across - forward.size[1]), (0, 0)]
    phases = np.pad(weights, border, constant_values=zeros[1]).reshape(outputs, size[0], down, size[1], across, -1)
    phases = phases[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5).reshape(down * across * outputs, -1)

    def each_phase(vector: np.ndarray) -> np.ndarray:
        return np.resize(vector, len(phases))

    height, width = (ceil_div(forward.before[i] + forward.input[i], forward.stride[i]) for i in range(2))
    window = Window(forward.output, (height, width), size, before=(size[0] - 1, size[1] - 1))
    dtype, bias = np.dtype(np.float32 if x.dtype.kind == "f" else np.int32), op.optional(2)
    inputs = x, constant(phases), constant(each_phase(bias.value if bias else np.zeros(1)), dtype)
    sums = Convolution((batch, height, width, len(phases)), dtype, inputs, window, *zeros)
    blocks = (
        q.requantized(op, sums, *quant.multiplier(each_phase(output_ratios(op))))
        if sums.integer
        else q.activated(op, sums)
    )
    full = ctx.store(blocks).reshape((batch, height, width, down, across, outputs)).transpose((0, 1, 3, 2, 4, 5))
    full = full.reshape((batch, height * down, width * across, outputs))
    return full.slice(1, forward.before[0], forward.input[0]).slice(2, forward.before[1], forward.input[1])


def _define(
    name: str, dtypes: tuple[str, ...], plain: Callable[[Operator], Operator], order: tuple[int, ...], **details: Any
) -> None:
    """`plain` gives the operator with the operands at `order` as input, weights and bias, and `size` in its options."""
    define(
        name,
        dtypes,
        lambda op: _infer(plain(op)),
        lambda op, *xs: _reference(plain(op), *(xs[i] for i in order if i < len(xs))),
        lambda op, ctx, *xs: _lower(plain(op), ctx, xs[order[0]]),
        main=order[0],
        **details,
    )


_define(
    "TRANSPOSE_CONV",
    FLOAT + BYTES,
    _from_builtin,
    (2, 1, 3),
    inputs=(3, 4),
    host_inputs=(0,),
    refuses=lambda op: refuses_types(_ordered(op)),
)
_define(
    "Convolution2DTransposeBias", FLOAT, _from_custom, (0, 1, 2), inputs=(3, 3), refuses=refuses_types, builtin=False
)
