"""Pillow's and OpenCV's bilinear resizes of bytes, bit for bit. Pillow's filter widens as the picture shrinks."""

import math
from dataclasses import dataclass

import numpy as np

from tflrun.kernels.expr import Code, Load, Value, apply, constant, source
from tflrun.kernels.index.gather import as_rows, take
from tflrun.kernels.spatial.sampling import Taps
from tflrun.kernels.target import Target

_BITS = 22  # of a weight's fraction


@dataclass(frozen=True, eq=False)
class Resample(Value):
    """One axis of uint8 [height, width, channels]. The pixels at `inside` show the source's `span`; others `fill`."""

    axis: int
    span: tuple[float, float]
    inside: slice
    fill: int

    widest = 1

    @classmethod
    def of(cls, x: Value, axis: int, length: int, span: tuple[float, float], inside: slice, fill: int) -> Value:
        return cls((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype, (x,), axis, span, inside, fill)

    def _taps(self) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's first source pixel, or -1, and the weights of that and of those that follow."""
        start, end = np.array(self.span, np.float32)
        before, after, _ = self.inside.indices(self.shape[self.axis])
        scale = float(end - start) / (after - before)
        support, centres = max(scale, 1), float(start) + (np.arange(after - before) + 0.5) * scale
        first = np.maximum((centres - support + 0.5).astype(int), 0)
        last = np.minimum((centres + support + 0.5).astype(int), self.inputs[0].shape[self.axis])
        places = first[:, None] + np.arange((last - first).max())
        shares = np.maximum(1 - np.abs((places - centres[:, None] + 0.5) * (1 / support)), 0) * (places < last[:, None])
        weights = (0.5 + shares / shares.cumsum(axis=1)[:, -1:] * 2**_BITS).astype(int)
        margins = before, self.shape[self.axis] - after
        return np.pad(first, margins, constant_values=-1), np.pad(weights, (margins, (0, 0)))

    def code(self, width: int, columns: int, target: Target) -> Code:
        x, (firsts, weights) = self.inputs[0], self._taps()
        defines = {"SOURCE": x.shape[self.axis], "TARGET": len(firsts), "INNER": math.prod(x.shape[self.axis + 1 : -1])}
        defines |= {"REACH": weights.shape[1], "BITS": _BITS, "FILL": self.fill}
        pointers = {"firsts": constant(firsts, np.int32), "weights": constant(weights, np.int32)}
        return Code(source("spatial/resample"), defines, {"x": Load(x, 1, columns)}, pointers)

    def own_work(self, width: int) -> float:
        reach = 2 * max(self.inputs[0].shape[self.axis] / self.shape[self.axis], 1)
        return 30 + reach * (self.inputs[0].work(1) + 4)


def inter_linear(x: Value, across: Taps, down: Taps) -> Value:
    """OpenCV's interpolation of uint8 [height, width, channels]."""
    pixels = [
        take(
            as_rows(x, 2), apply("x0 + x1", np.int32, constant(rows[:, None] * x.shape[1], "i"), constant(columns, "i"))
        )
        for rows, _ in down
        for columns, _ in across
    ]
    weights = [constant(w[:, None]) for _, w in across] + [constant(w[:, None, None]) for _, w in down]
    upper, lower = "((x0 * x4 + x1 * x5) >> 4) * x6", "((x2 * x4 + x3 * x5) >> 4) * x7"
    return apply(f"((({upper}) >> 16) + (({lower}) >> 16) + 2) >> 2", x.dtype, *pixels, *weights, cost=14)
