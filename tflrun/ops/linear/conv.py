"""Convolutions and fully connected layers."""

import math
from typing import Any

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant, data_of
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.window.depthwise import Depthwise, RoundedDepthwise
from tflrun.kernels.window.geometry import Window
from tflrun.ops.linear import weighted
from tflrun.ops.linear.operands import TYPES, check_channels, refuses_types
from tflrun.ops.linear.product import Product, arranged
from tflrun.ops.registry import Lowering, declared_types, define
from tflrun.ops.windows import check_reach, taps, window_of


def conv_window(op: Operator) -> Window:
    weights = op.inputs[1]
    require(weights.rank == 4 and weights.size, f"the weights {list(weights.shape)} must have 4 axes and not be empty")
    return window_of(op, (weights.shape[1], weights.shape[2]))


def _infer_conv(op: Operator) -> Shape:
    window, (x, weights) = conv_window(op), op.inputs[:2]
    groups, rest = divmod(x.shape[3], weights.shape[3])
    fits = groups and not rest and weights.shape[0] % groups == 0
    require(fits, f"the weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    check_reach(op, window)
    check_channels(op, weights.shape[0])
    return (x.shape[0], *window.output, weights.shape[0])


def convolve(x: np.ndarray, weights: np.ndarray, window: Window) -> np.ndarray:
    channels = weights.shape[3]
    groups = x.shape[3] // channels
    filters = weights.reshape(groups, len(weights) // groups, -1, channels).transpose(2, 0, 3, 1)
    sums = sum(tap.reshape(-1, groups, channels).swapaxes(0, 1) @ w for tap, w in zip(taps(x, window), filters))
    return np.swapaxes(sums, 0, 1).reshape(len(x), *window.output, len(weights))


def _conv(op: Operator, *arrays: np.ndarray) -> np.ndarray:
    return weighted.evaluate(op, lambda x, weights: convolve(x, weights, conv_window(op)), *arrays)


def _lower_conv(op: Operator, ctx: Lowering, x: Value, weights: Value, bias: Value | None = None) -> Value:
    matrix = arranged(ctx, weights, (weights.shape[0], math.prod(weights.shape[1:])))
    return weighted.lowered(op, ctx, Product(Convolution, conv_window(op), x, matrix), bias)


def _infer_depthwise(op: Operator) -> Shape:
    window, (x, weights) = conv_window(op), op.inputs[:2]
    fits = weights.shape[0] == 1 and x.shape[3] and weights.shape[3] % x.shape[3] == 0
    require(fits, f"the weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    check_reach(op, window)
    check_channels(op, weights.shape[3])
    return (x.shape[0], *window.output, weights.shape[3])


def _depthwise(op: Operator, *arrays: np.ndarray) -> np.ndarray:
    """Floats round as LiteRT's do, since a hybrid layer that follows would amplify any difference."""

    def multiply(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        channels, dtype = weights.shape[3], np.float32 if op.inputs[1].dtype.kind == "f" else np.float64
        x, weights = np.repeat(x.astype(dtype), channels // x.shape[3], axis=3), weights.astype(dtype)
        return np.asarray(sum(tap * w for tap, w in zip(taps(x, conv_window(op)), weights.reshape(-1, channels))))

    return weighted.evaluate(op, multiply, *arrays)


def _lower_depthwise(op: Operator, ctx: Lowering, x: Value, weights: Value, bias: Value | None = None) -> Value:
    window, channels = conv_window(op), weights.columns
    kind = RoundedDepthwise if op.bit_exact else Depthwise
    repeated = x.reshape((*x.shape, 1)).broadcast((*x.shape, channels // x.columns)).reshape((*x.shape[:3], channels))
    return weighted.lowered(op, ctx, Product(kind, window, repeated, weights.reshape((window.taps, channels))), bias)


_SHARED: dict[str, Any] = {
    "inputs": (2, 3),
    "result_type": declared_types,
    "refuses": refuses_types,
}
define("CONV_2D", TYPES, _infer_conv, _conv, _lower_conv, weights=(1,), **_SHARED)
define("DEPTHWISE_CONV_2D", TYPES, _infer_depthwise, _depthwise, _lower_depthwise, **_SHARED)


def _infer_dense(op: Operator) -> Shape | list[Shape]:
    x, weights = op.inputs[:2]
    require(weights.rank == 2, f"the weights {list(weights.shape)} must be a matrix")
    (units, depth), keep = weights.shape, op.options.get("keep_num_dims", False)
    fits = x.shape[-1:] == (depth,) if keep or not depth else x.size % depth == 0
    require(fits, f"the weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    check_channels(op, units)
    shape = (*x.shape[:-1], units) if keep else (x.size // depth if depth else math.prod(x.shape[:-1]), units)
    if not op.options.get("weights_format"):
        return shape
    require(
        (x.dtype, op.output.dtype) == (np.uint8, np.int16) and depth and units % 4 == depth % 16 == 0,
        "shuffled weights must take uint8 to int16, in blocks of 4 by 16",
    )
    zeros = x.zero_point, weights.zero_point, op.output.zero_point
    require(zeros == (128, 128, 0), f"shuffled weights need the zero points (128, 128, 0), not {zeros}")
    workspace = op.outputs[-1]
    require((workspace.dtype, workspace.size) == (x.dtype, x.size), "its second output must be as large as its input")
    return [shape, workspace.shape]


def _unshuffled(weights: Any) -> Any:
    """Shuffled weights lie in blocks of 4 by 16, with their top bits flipped."""
    units, depth = weights.shape
    return weights.reshape((units // 4, depth // 16, 4, 16)).transpose((0, 2, 1, 3))


def _workspace(rows: Any) -> Any:
    """The input in the order of shuffled weights, which LiteRT leaves in a second output."""
    return rows.reshape((rows.shape[0], rows.shape[1] // 16, 16)).transpose((1, 0, 2))


def _dense(op: Operator, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> Any:
    if not weights.size:
        return np.zeros(op.output.shape)  # as in LiteRT, whatever the bias
    rows, shuffled = x.reshape(-1, weights.shape[1]), op.options.get("weights_format")
    weights = _unshuffled(weights ^ 128).reshape(weights.shape) if shuffled else weights
    result = weighted.evaluate(op, lambda x, weights: x @ weights.T, rows, weights, bias)
    return [result, _workspace(rows ^ 128)] if shuffled else result


def _lower_dense(op: Operator, ctx: Lowering, x: Value, weights: Value, bias: Value | None = None) -> list[Value]:
    if not weights.size:
        return [constant(0, op.output.dtype).broadcast(op.output.shape)]
    (_, depth), others = weights.shape, list[Value]()
    pixels, matrix = x.reshape((x.size // depth, 1, 1, depth)), weights
    if op.options.get("weights_format"):
        data = data_of(weights)
        matrix = _unshuffled(apply("x0 ^ 128", np.uint8, weights) if data is None else constant(data ^ 128))
        others.append(apply("x0 ^ 128", np.uint8, _workspace(x.reshape((x.size // depth, depth)))))
    product = Product(Convolution, Window(), pixels, arranged(ctx, matrix, weights.shape))
    return [weighted.lowered(op, ctx, product, bias), *others]


define("FULLY_CONNECTED", TYPES, _infer_dense, _dense, _lower_dense, weights=(1,), **_SHARED)
