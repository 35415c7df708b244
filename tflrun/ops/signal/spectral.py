"""The Fourier transform, and the parts of complex numbers."""

from collections.abc import Callable

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value
from tflrun.kernels.reduce.fourier import fourier
from tflrun.kernels.window.pad import pad
from tflrun.ops.elementwise.convert import calculate, converted
from tflrun.ops.registry import FLOAT, Lowering, define, integers, same_shape

_COMPLEX = np.dtype(np.complex64)


def _part(name: str, function: Callable[[np.ndarray], np.ndarray], expression: str, cost: float = 0) -> None:
    define(
        name,
        (_COMPLEX.name,),
        same_shape,
        lambda op, x: function(x),
        lambda op, ctx, x: calculate(expression, np.float32, x, cost=cost),
        result_type=lambda op: np.dtype(np.float32),
    )


_part("REAL", np.real, "x0.x")
_part("IMAG", np.imag, "x0.y")
_part("COMPLEX_ABS", np.abs, "hypot(x0.x, x0.y)", 25)


def _lengths(op: Operator) -> list[int]:
    require(op.inputs[1].shape == (2,), f"there must be two lengths, not {op.inputs[1].describe()}")
    lengths = integers(op.inputs[1], "lengths")
    require(all(n > 0 and n.bit_count() == 1 for n in lengths), f"the lengths {lengths} must be powers of two")
    return lengths


def _infer(op: Operator) -> Shape:
    x, (height, width) = op.inputs[0], _lengths(op)
    require(x.rank >= 2, f"the input {list(x.shape)} must have at least two axes")
    return (*x.shape[:-2], height, width // 2 + 1)


def transformed(ctx: Lowering, x: Value, length: int, wanted: int) -> Value:
    """The first `wanted` terms of the transform along the last of three axes, which is cut or padded to `length`."""
    x = pad(x.slice(2, 0, min(x.columns, length)), [(0, 0), (0, 0), (0, max(length - x.columns, 0))])
    return fourier(converted(x, _COMPLEX), wanted, ctx.store)


def _lower(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    height, width = _lengths(op)
    x = x.reshape((op.output.size // (height * (width // 2 + 1)), *x.shape[-2:]))
    rows = transformed(ctx, x.slice(1, 0, min(x.shape[1], height)), width, width // 2 + 1)
    return transformed(ctx, rows.transpose((0, 2, 1)), height, height).transpose((0, 2, 1))


define(
    "RFFT2D",
    FLOAT,
    _infer,
    lambda op, x, _: np.fft.rfft2(x.astype(np.float64), _lengths(op)),
    _lower,
    inputs=(2, 2),
    host_inputs=(1,),
    result_type=lambda op: _COMPLEX,
)
