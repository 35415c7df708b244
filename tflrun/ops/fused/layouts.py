"""Reading an operand along given axes, on the host and on the device."""

import numpy as np

from tflrun.core.ir import Shape
from tflrun.kernels import strides
from tflrun.kernels.expr import Value, View
from tflrun.kernels.strides import Axes


def gathered(x: np.ndarray, axes: Axes, shape: Shape) -> np.ndarray:
    steps = [stride * x.itemsize for _, stride in axes]
    return np.lib.stride_tricks.as_strided(np.ascontiguousarray(x), [n for n, _ in axes], steps).reshape(shape)


def viewed(x: Value, axes: Axes, shape: Shape) -> Value:
    finer = strides.chain(axes, x.axes) if isinstance(x, View) else None
    if isinstance(x, View) and finer is not None:
        return x.with_axes(finer).reshape(shape)
    return x.through(axes).reshape(shape)
