"""Convolutions over depth, height and width. The slices that a window covers become channels of one picture."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import MAX_ELEMENTS, Value
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.strides import row_major
from tflrun.kernels.window.geometry import Window
from tflrun.kernels.window.pad import pad
from tflrun.ops.linear import weighted
from tflrun.ops.linear.conv import convolve
from tflrun.ops.linear.operands import check_channels, refuses_types
from tflrun.ops.linear.product import Product, arranged, bordered
from tflrun.ops.linear.transpose_conv import Spread, convolution_order
from tflrun.ops.registry import FLOAT, Lowering, define, integers
from tflrun.ops.windows import borders_of, check_reach, taps, window_of


class _Windows(NamedTuple):
    """One runs along the depth, with all of a slice as its width of 1; the other over each slice."""

    deep: Window
    flat: Window

    @classmethod
    def of(cls, op: Operator, shape: Shape) -> "_Windows":
        x, size, options = op.inputs[0], op.inputs[1].shape, op.options
        deep = {"padding": options.get("padding", "SAME"), "stride_h": options.get("stride_d", 0), "stride_w": 1}
        deep["dilation_h_factor"] = options.get("dilation_d_factor", 1)
        return cls(
            window_of(replace(op, operands=(replace(x, shape=(1, shape[1], 1, 1)),), options=deep), (size[0], 1)),
            window_of(replace(op, operands=(replace(x, shape=shape[1:]),)), (size[1], size[2])),
        )

    def along(self, name: str) -> Shape:
        return (getattr(self.deep, name)[0], *getattr(self.flat, name))

    def check(self, x: Shape) -> None:
        slices = max(x[1] + sum(borders_of(self.deep)[0]), self.deep.output[0] * self.deep.size[0])
        require(x[0] * slices * math.prod(x[2:]) <= MAX_ELEMENTS, "its window is too large along the depth")

    def product(self, ctx: Lowering, x: Value, weights: Value) -> Product:
        """`weights` are [outputs, depth, height, width, inputs]."""
        (batch, _, height, width, channels), (slices, _), (reach, _) = x.shape, self.deep.output, self.deep.size
        x = pad(x, [(0, 0), borders_of(self.deep)[0], (0, 0), (0, 0), (0, 0)])
        sample, step = row_major(x.shape)[:2]
        strides = sample, step * self.deep.stride[0], channels, step * self.deep.dilation[0], 1
        stacked = x.restride((batch, slices, height * width, reach, channels), strides)
        pictures = ctx.store(stacked.reshape((batch * slices, height, width, reach * channels)))
        shape = weights.shape[0], weights.size // weights.shape[0]
        return Product(Convolution, self.flat, pictures, arranged(ctx, weights.transpose((0, 2, 3, 1, 4)), shape))


def _check_operands(op: Operator, inputs_at: int, outputs_at: int) -> None:
    x, weights = op.inputs[:2]
    fits = x.rank == weights.rank == 5 and weights.size and x.shape[4] == weights.shape[inputs_at] and all(x.shape[1:])
    require(fits, f"the weights {list(weights.shape)} do not fit the input {list(x.shape)}")
    check_channels(op, weights.shape[outputs_at])


def _refuses(op: Operator) -> str | None:
    weights = op.inputs[1].dtype
    return refuses_types(op) if weights == np.float32 else f"float32 input with {weights.name} weights"


def _infer(op: Operator) -> Shape:
    _check_operands(op, 3, 4)
    x, weights = op.inputs[:2]
    windows = _Windows.of(op, x.shape)
    for window in windows:
        check_reach(op, window)
    windows.check(x.shape)
    return (x.shape[0], *windows.along("output"), weights.shape[4])


def _reference(op: Operator, *arrays: np.ndarray) -> np.ndarray:
    deep, flat = _Windows.of(op, op.inputs[0].shape)

    def multiply(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        slices = (tap.reshape(-1, *x.shape[2:]) for tap in taps(x.reshape(*x.shape[:2], 1, -1), deep))
        return np.asarray(sum(convolve(tap, w.transpose(3, 0, 1, 2), flat) for tap, w in zip(slices, weights)))

    return weighted.evaluate(op, multiply, *arrays)


def _lower(op: Operator, ctx: Lowering, x: Value, weights: Value, bias: Value | None = None) -> Value:
    product = _Windows.of(op, x.shape).product(ctx, x, weights.transpose((4, 0, 1, 2, 3)))
    return weighted.lowered(op, ctx, product, bias)


define("CONV_3D", FLOAT, _infer, _reference, _lower, inputs=(2, 3), refuses=_refuses)


def _transposed(op: Operator) -> tuple[Operator, Spread, Shape]:
    """The operator in the order of a convolution, where its products go, and its dilations."""
    shape, op = integers(op.inputs[0], "output shape"), convolution_order(op)
    _check_operands(op, 4, 3)
    x, weights = op.inputs[:2]
    problem = f"the output shape {shape} does not fit the input {list(x.shape)} and weights {list(weights.shape)}"
    require(np.shape(shape) == (5,) and (shape[0], shape[4]) == (x.shape[0], weights.shape[3]), problem)
    windows = _Windows.of(op, tuple(shape))
    require(min(shape[1:]) > 0 and windows.along("output") == x.shape[1:4], problem)
    return op, Spread.of(shape[1:4], windows.along("stride"), windows.along("before")), windows.along("dilation")


def _infer_transposed(op: Operator) -> Shape:
    op, spread, dilation = _transposed(op)
    batch, (*size, outputs, inputs) = op.inputs[0].shape[0], op.inputs[1].shape
    spread.check(batch, (outputs, *(k * d for k, d in zip(size, dilation)), inputs))
    return (batch, *spread.size, outputs)


def _dilated(weights: Value, dilation: Shape) -> Value:
    """As [outputs, *taps, inputs], with zeros between the taps."""
    *size, outputs, inputs = weights.shape
    split = weights.reshape((*(n for k in size for n in (k, 1)), outputs, inputs))
    spaced = bordered(split, [*(pair for d in dilation for pair in ((0, 0), (0, d - 1))), (0, 0), (0, 0)])
    spaced = spaced.reshape((*(k * d for k, d in zip(size, dilation)), outputs, inputs))
    reach = (range((k - 1) * d + 1) for k, d in zip(size, dilation))
    return spaced.select([*reach, range(outputs), range(inputs)]).transpose((3, 0, 1, 2, 4))


def _reference_transposed(op: Operator, _: np.ndarray, weights: np.ndarray, x: np.ndarray, bias: Any = None) -> Any:
    op, spread, dilation = _transposed(op)
    return weighted.evaluate(op, lambda x, w: spread.multiply(x, np.moveaxis(w, 3, 0), dilation), x, weights, bias)


def _lower_transposed(
    op: Operator, ctx: Lowering, _: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    op, spread, dilation = _transposed(op)
    phases = spread.phases(_dilated(weights, dilation))
    (outputs, reach, tall, wide, inputs), (slices, height, width) = phases.shape[3:], spread.blocks
    windows = _Windows(
        Window((x.shape[1], 1), (slices, 1), (reach, 1), before=(reach - 1, 0)),
        Window((x.shape[2], x.shape[3]), (height, width), (tall, wide), before=(tall - 1, wide - 1)),
    )
    windows.check(x.shape)
    filters = arranged(ctx, phases, (math.prod(spread.stride) * outputs, reach, tall, wide, inputs))
    results = weighted.lowered(op, ctx, windows.product(ctx, x, filters), spread.biases(bias))
    return spread.interleaved(ctx.store(results), x.shape[0], outputs)


define(
    "CONV_3D_TRANSPOSE",
    FLOAT,
    _infer_transposed,
    _reference_transposed,
    _lower_transposed,
    inputs=(3, 4),
    main=2,
    host_inputs=(0,),
    refuses=lambda op: _refuses(convolution_order(op)),
)
