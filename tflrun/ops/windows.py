"""The windows of convolutions and pools, from their options."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tflrun.core.ir import Operator
from tflrun.errors import require
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.window.geometry import Pair, Window

_FARTHEST = 2**15 - 1  # LiteRT's kernels hold a padding in 16 bits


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
    require(padding != "SAME" or max(before) <= _FARTHEST, f"the window needs the paddings {before}, over {_FARTHEST}")
    return Window((x.shape[1], x.shape[2]), (output[0], output[1]), size, stride, dilation, (before[0], before[1]))


def check_reach(op: Operator, window: Window) -> None:
    """For convolutions. LiteRT gives an empty output if the input lacks less than two strides, and else refuses it."""
    for length, size, stride, dilation in zip(window.input, window.size, window.stride, window.dilation):
        reach = (size - 1) * dilation + 1
        fits = op.options.get("padding") != "VALID" or reach - length < 2 * stride
        require(fits, f"the input {list(op.inputs[0].shape)} is too short for a window of {reach}: give a longer one")


def trimmed(window: Window) -> Window:
    """An undilated window without the positions that lie outside the input for every output pixel."""
    top, left = (min(window.before[i], max(window.output[i] - 1, 0) * window.stride[i]) for i in range(2))
    height, width = (
        max(min(window.size[i] - window.before[i], window.input[i]) + before, 1) for i, before in enumerate((top, left))
    )
    return replace(window, size=(height, width), before=(top, left))


def overlap(start: int, stride: int, count: int, length: int) -> tuple[slice, slice]:
    """Of `count` places from `start` on and `stride` apart: which lie within `length`, and where."""
    first = max(ceil_div(-start, stride), 0)
    end = max(min(ceil_div(length - start, stride), count), first)
    return slice(first, end), slice(start + first * stride, start + end * stride, stride)


def _overlap(window: Window, axis: int, tap: int) -> tuple[slice, slice]:
    start = tap * window.dilation[axis] - window.before[axis]
    return overlap(start, window.stride[axis], window.output[axis], window.input[axis])


def taps(x: np.ndarray, window: Window, fill: float = 0) -> Iterator[np.ndarray]:
    """For each position in the window, the input pixel that each output pixel has there, or else `fill`."""
    for y, z in np.ndindex(window.size):
        (rows, down), (columns, across) = _overlap(window, 0, y), _overlap(window, 1, z)
        tap = np.full((len(x), *window.output, x.shape[3]), fill, x.dtype)
        tap[:, rows, columns] = x[:, down, across]
        yield tap
