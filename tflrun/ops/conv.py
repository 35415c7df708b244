"""Convolutions and fully connected layers."""

import math

import numpy as np

from tflrun import quant
from tflrun.errors import require
from tflrun.ir import Operator, Shape
from tflrun.kernels.conv.value import Convolution, Filtered
from tflrun.kernels.depthwise import Depthwise
from tflrun.kernels.values import Value, apply, constant
from tflrun.kernels.window import Window
from tflrun.ops import quantized as q
from tflrun.ops.registry import BYTES, FLOAT, Lowering, declared_type, define
from tflrun.ops.windows import taps, window_of


def refuses_types(op: Operator) -> str | None:
    x, weights, y, bias = op.inputs[0].dtype, op.inputs[1].dtype, op.output.dtype, op.optional(2)
    if weights != x:
        return f"{x.name} input with {weights.name} weights"
    if y != x and not (op.name == "FULLY_CONNECTED" and x == np.uint8 and y == np.int16):
        return f"{x.name} to {y.name}"
    if bias is not None and bias.dtype != (np.float32 if x.kind == "f" else np.int32):
        return f"{x.name} input with a {bias.dtype.name} bias"
    return "shuffled weights" if op.options.get("weights_format") else None


def check_channels(op: Operator, channels: int) -> None:
    x, weights, bias = op.inputs[0], op.inputs[1], op.optional(2)
    require(
        bias is None or bias.size == channels, f"the bias {bias and list(bias.shape)} must have {channels} elements"
    )
    if q.is_byte(x):
        q.check_scales(x, op.output)
        q.check_scales(weights, per_channel=True)
        assert weights.quantization is not None
        count = len(weights.quantization.scales)
        require(count in (1, channels), f"the weights have {count} scales for {channels} channels")


def zero_points(op: Operator) -> tuple[int, int]:
    """LiteRT's int8 convolutions take the weights' zero point to be 0, whatever the file says."""
    x, weights = op.inputs[:2]
    if not q.is_byte(x):
        return 0, 0
    return x.zero_point, weights.zero_point if x.dtype == np.uint8 or op.name == "FULLY_CONNECTED" else 0


def output_ratios(op: Operator) -> np.ndarray:
    assert op.inputs[1].quantization is not None
    return op.inputs[0].scale * op.inputs[1].quantization.scales.astype(np.float64) / op.output.scale


def centred_pair(op: Operator, x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Doubles hold the sums of 8-bit products exactly."""
    x_zero, weight_zero = zero_points(op)
    return x.astype(np.float64) - x_zero, weights.astype(np.float64) - weight_zero


def conclude(op: Operator, sums: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    sums = sums if bias is None else sums + bias.ravel()
    if not q.is_byte(op.inputs[0]):
        return q.activate(op, sums)
    if op.name == "FULLY_CONNECTED":
        return q.activate(op, quant.round_away(sums * output_ratios(op)) + op.output.zero_point)
    return q.requantize(op, sums.astype(np.int64), *quant.multiplier(output_ratios(op)))


def _concluded(
    op: Operator, kind: type[Filtered], window: Window, x: Value, weights: Value, bias: Value | None
) -> Value:
    channels, dtype = op.output.shape[-1], np.dtype(np.float32 if x.dtype.kind == "f" else np.int32)
    bias = constant(np.zeros(channels, dtype)) if bias is None else bias.reshape((channels,))
    shape = (x.shape[0], *window.output, channels)
    sums = kind(shape, dtype, (x, weights, bias), window, *zero_points(op))
    if dtype.kind == "f":
        return q.activated(op, sums)
    if op.name != "FULLY_CONNECTED":
        return q.requantized(op, sums, *quant.multiplier(output_ratios(op)))
    fractions, exponents = np.frexp(output_ratios(op))
    m, e = constant(fractions * 2.0**64, np.uint64), constant(exponents, np.int32)
    return q.offset(op, apply("rescale_double(x0, x1, x2)", np.int32, sums, m, e, cost=30))


def conv_window(op: Operator) -> Window:
    weights = op.inputs[1]
    require(weights.rank == 4 and weights.size, f"the weights {list(weights.shape)} must have 4 axes and not be empty")
    return window_of(op, (weights.shape[1], weights.shape[2]))


def _infer_conv(op: Operator) -> Shape:
    window, (x, weights) = conv_window(op), op.inputs[:2]
    groups, rest = divmod(x.shape[3], weights.shape[3])
    fits = groups and not rest and weights.shape[0] % groups == 0
    require(fits, f"the weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    check_channels(op, weights.shape[0])
    return (x.shape[0], *window.output, weights.shape[0])


def _conv(op: Operator, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    x, weights = centred_pair(op, x, weights)
    channels = weights.shape[3]
    groups = x.shape[3] // channels
    filters = weights.reshape(groups, len(weights) // groups, -1, channels).transpose(2, 0, 3, 1)
    sums = sum(
        tap.reshape(-1, groups, channels).swapaxes(0, 1) @ w for tap, w in zip(taps(x, conv_window(op)), filters)
    )
    return conclude(op, np.swapaxes(sums, 0, 1).reshape(op.output.shape), bias)


def _lower_conv(op: Operator, ctx: Lowering, x: Value, weights: Value, bias: Value | None = None) -> Value:
    matrix = weights.reshape((weights.shape[0], math.prod(weights.shape[1:])))
    return _concluded(op, Convolution, conv_window(op), x, matrix, bias)


def _infer_depthwise(op: Operator) -> Shape:
    window, (x, weights) = conv_window(op), op.inputs[:2]
    fits = weights.shape[0] == 1 and x.shape[3] and weights.shape[3] % x.shape[3] == 0
    require(fits, f"the weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    check_channels(op, weights.shape[3])
    return (x.shape[0], *window.output, weights.shape[3])


def _depthwise(op: Operator, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    x, weights = centred_pair(op, x, weights)
    channels = weights.shape[3]
    x = np.repeat(x, channels // x.shape[3], axis=3)
    return conclude(
        op, np.asarray(sum(tap * w for tap, w in zip(taps(x, conv_window(op)), weights.reshape(-1, channels)))), bias
    )


def _lower_depthwise(op: Operator, ctx: Lowering, x: Value, weights: Value, bias: Value | None = None) -> Value:
    window, channels = conv_window(op), weights.columns
    repeated = x.reshape((*x.shape, 1)).broadcast((*x.shape, channels // x.columns)).reshape((*x.shape[:3], channels))
    return _concluded(op, Depthwise, window, repeated, weights.reshape((window.taps, channels)), bias)


def _infer_dense(op: Operator) -> Shape:
    x, weights = op.inputs[:2]
    require(weights.rank == 2 and weights.shape[1], f"the weights {list(weights.shape)} must be a matrix")
    (units, depth), keep = weights.shape, op.options.get("keep_num_dims", False)
    fits = x.shape[-1:] == (depth,) if keep else x.size % depth == 0
    require(fits, f"the weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    check_channels(op, units)
    return (*x.shape[:-1], units) if keep else (x.size // depth, units)


def _dense(op: Operator, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    x, weights = centred_pair(op, x, weights)
    return conclude(op, x.reshape(-1, weights.shape[1]) @ weights.T, bias)


def _lower_dense(op: Operator, ctx: Lowering, x: Value, weights: Value, bias: Value | None = None) -> Value:
    pixels = x.reshape((x.size // weights.columns, 1, 1, weights.columns))
    return _concluded(op, Convolution, Window(), pixels, weights, bias)


for _name, _parts in {
    "CONV_2D": (_infer_conv, _conv, _lower_conv),
    "DEPTHWISE_CONV_2D": (_infer_depthwise, _depthwise, _lower_depthwise),
    "FULLY_CONNECTED": (_infer_dense, _dense, _lower_dense),
}.items():
    define(_name, FLOAT + BYTES, *_parts, inputs=(2, 3), result_type=declared_type, refuses=refuses_types)
