"""MediaPipe's maximum pooling that says where each maximum was, and its inverse.

A place is the row-major position within the window, as a float, plus 0.1.
"""

import struct
from dataclasses import replace

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Position, Value, apply
from tflrun.kernels.index.gather import counting
from tflrun.kernels.window.geometry import Window
from tflrun.kernels.window.pool import Pool
from tflrun.ops import quantized as q
from tflrun.ops.registry import FLOAT, Lowering, define
from tflrun.ops.windows import taps, window_of

_LOWEST = np.finfo(np.float32).min
_MOST_PLACES = 1 << 16
_OUTSIDE = "a place is outside its window"
_OPTIONS = struct.Struct("<6i")
_PADDINGS = {1: "SAME", 2: "VALID"}
_ACTIVATIONS = dict(enumerate([q.UNBOUNDED, "RELU", "RELU_N1_TO_1", "RELU6"]))


def _decoded(op: Operator) -> tuple[Operator, Window]:
    """With options as those of a built-in pool."""
    require(len(op.custom_options) >= _OPTIONS.size, "its options must be six int32")
    padding, across, down, width, height, activation = _OPTIONS.unpack_from(op.custom_options)
    require(padding in _PADDINGS, f"the padding {padding} is neither 1 (same) nor 2 (valid)")
    require(activation in _ACTIVATIONS, f"the activation {activation} is not one from 0 to 3")
    require(height * width <= _MOST_PLACES, f"the window {[height, width]} has more than {_MOST_PLACES} places")
    named = {"padding": _PADDINGS[padding], "fused_activation_function": _ACTIVATIONS[activation]}
    op = replace(op, options={**named, "stride_h": down, "stride_w": across})
    return op, window_of(op, (height, width))


def _infer_pooling(op: Operator) -> list[Shape]:
    window, shape = _decoded(op)[1], op.inputs[0].shape
    return [(shape[0], *window.output, shape[3])] * 2


def _pooling(op: Operator, x: np.ndarray) -> list[np.ndarray]:
    op, window = _decoded(op)
    best, place = np.full(op.output.shape, _LOWEST), np.zeros(op.output.shape, np.float32)
    for position, tap in enumerate(taps(x, window, float(_LOWEST))):
        best, place = np.fmax(best, tap), np.where(tap > best, position, place)
    return [q.activate(op, best), place + np.float32(0.1)]


def _lower_pooling(op: Operator, ctx: Lowering, x: Value) -> list[Value]:
    op, window = _decoded(op)
    shape, width = op.output.shape, window.input[1]
    pixel = counting(window.input[0] * width).reshape((*window.input, 1))
    keys = apply("x0 > -FLT_MAX ? (ulong)float_rank(x0) << 32 | ~(uint)x1 : 0", np.uint64, x, pixel, cost=4)
    best = ctx.store(Pool(shape, keys.dtype, (keys,), window, np.uint64(0), "max(a, b)"))
    row = f"DIV(~(uint)x0, {width}) - x1 * {window.stride[0]} + {window.before[0]}"
    column = f"MOD(~(uint)x0, {width}) - x2 * {window.stride[1]} + {window.before[1]}"
    place = f"(x0 ? ({row}) * {window.size[1]} + {column} : 0) + 0.1f"
    return [
        q.activated(op, apply("x0 ? ranked_float(x0 >> 32) : -FLT_MAX", np.float32, best)),
        apply(place, np.float32, best, Position.along(shape, 1), Position.along(shape, 2), cost=10),
    ]


define(
    "MaxPoolingWithArgmax2D",
    FLOAT,
    _infer_pooling,
    _pooling,
    _lower_pooling,
    builtin=False,
    remark="The places are MediaPipe's, tested on a hand-worked example; the maxima are tested against XNNPACK.",
)


def _infer_unpooling(op: Operator) -> Shape:
    (x, places), (height, width) = op.inputs, _decoded(op)[1].size
    require(places.shape == x.shape, f"the places {list(places.shape)} do not fit the input {list(x.shape)}")
    return x.shape[0], x.shape[1] * height, x.shape[2] * width, x.shape[3]


def _unpooling(op: Operator, x: np.ndarray, places: np.ndarray) -> np.ndarray:
    window = _decoded(op)[1]
    require(((places > -1) & (places < window.taps)).all(), _OUTSIDE)
    own = np.arange(window.taps).reshape(window.size[0], 1, window.size[1], 1)
    return np.where(places.astype(int)[:, :, None, :, None] == own, x[:, :, None, :, None], 0)


def _lower_unpooling(op: Operator, ctx: Lowering, x: Value, places: Value) -> Value:
    window, (batch, height, width, channels) = _decoded(op)[1], x.shape
    spread = batch, height, 1, width, 1, channels
    own = counting(window.taps).reshape((window.size[0], 1, window.size[1], 1))
    chosen = f"x1 > -1 && x1 < {window.taps} ? ((int)x1 == x2 ? x0 : 0) : fail(flag)"
    return apply(chosen, x.dtype, x.reshape(spread), places.reshape(spread), own, cost=5, flag=ctx.error_flag(_OUTSIDE))


def _refuses_unpooling(op: Operator) -> str | None:
    if op.inputs[1].dtype != np.float32:
        return f"places of {op.inputs[1].dtype.name}"
    return None if op.custom_options[4:12] == op.custom_options[12:20] else "strides other than the window's size"


define(
    "MaxUnpooling2D",
    FLOAT,
    _infer_unpooling,
    _unpooling,
    _lower_unpooling,
    inputs=(2, 2),
    refuses=_refuses_unpooling,
    builtin=False,
    remark="The strides must equal the window's size.",
)
