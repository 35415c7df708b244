"""The windows of convolutions and pools, from their options."""

from collections.abc import Iterator

import numpy as np

from tflrun.errors import require
from tflrun.ir import Operator
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.window import Pair, Window


def margins_of(window: Window) -> list[Pair]:
    return [(before, max(after, 0)) for before, after in zip(window.before, window.after)]


def borders_of(window: Window) -> list[Pair]:
    """The margins without what is cropped."""
    return [(max(before, 0), after) for before, after in margins_of(window)]


def window_of(op: Operator, size: Pair) -> Window:
    """`padding` is SAME, VALID, or, from a pass, the counts before and after for both axes, where less than 0 crops."""
    x, options = op.inputs[0], op.options
    require(x.rank == 4, f"the input {list(x.shape)} must have 4 axes")
    stride = options.get("stride_h", 0), options.get("stride_w", 0)
    dilation = options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1)
    for name, pair in {"window size": size, "strides": stride, "dilations": dilation}.items():
        require(min(pair) >= 1, f"the {name} {list(pair)} must be at least 1")
    padding, output, before = options.get("padding", "SAME"), [], []
    for axis, length in enumerate(x.shape[1:3]):
        reach = (size[axis] - 1) * dilation[axis] + 1
        if padding == "SAME":
            output.append(ceil_div(length, stride[axis]))
            before.append(max((output[-1] - 1) * stride[axis] + reach - length, 0) // 2)
        else:
            margins = (0, 0) if padding == "VALID" else padding[axis]
            output.append(max((length + sum(margins) - reach) // stride[axis] + 1, 0))
            before.append(margins[0])
    return Window((x.shape[1], x.shape[2]), (output[0], output[1]), size, stride, dilation, (before[0], before[1]))


def taps(x: np.ndarray, window: Window, fill: float = 0) -> Iterator[np.ndarray]:
    """For each position in the window, the input pixel that each output pixel has there."""
    padded = np.pad(x, [(0, 0), *borders_of(window), (0, 0)], constant_values=fill)
    padded = padded[:, max(-window.before[0], 0) :, max(-window.before[1], 0) :]
    (height, width), (down, across) = window.output, window.stride
    for y, z in np.ndindex(window.size):
        yield padded[:, y * window.dilation[0] :: down, z * window.dilation[1] :: across][:, :height, :width]
