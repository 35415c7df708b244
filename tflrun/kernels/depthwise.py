"""Depthwise convolution, as a value: it can be stored or computed inside the convolution that follows it."""

from dataclasses import dataclass

import numpy as np

from tflrun.kernels.conv.value import Filtered
from tflrun.kernels.target import Target
from tflrun.kernels.values import Code, Load, apply, constant, data_of, source

_MAX_GROUP = 25


@dataclass(frozen=True, eq=False)
class Depthwise(Filtered):
    """The inputs are an NHWC tensor, weights [taps, channels] and a bias [channels]."""

    def code(self, width: int, columns: int, target: Target) -> Code:
        x, weights, bias = self.inputs
        offset, packed = "zero" if self.integer else "0", False
        weight_data, bias_data = data_of(weights), data_of(bias)
        if self.integer and weight_data is not None and bias_data is not None:
            centred = weight_data.astype(np.int32) - self.weight_zero
            bias, offset = constant(bias_data - self.input_zero * centred.sum(axis=0), self.dtype), "0"
            packed = target.caps.ptx and width == 4 and x.dtype.itemsize == 1
            if packed:
                centred = (centred & 0xFFFF) << (16 * (np.arange(columns, dtype=np.int32) & 1))
            weights = constant(centred, self.dtype)
        elif self.integer:
            weights = apply("x0 - zero", self.dtype, weights, zero=np.int32(self.weight_zero))
        whole = _MAX_GROUP if not target.caps.cpu else 9
        group = next(n for n in (self.window.taps, self.window.size[1], 1) if n <= whole)
        return Code(
            source("depthwise"),
            {"X": x.dtype, "GROUP": group, "PACKED": packed, "OFFSET": offset, **self.window.defines()},
            {name: Load(value, width, columns) for name, value in {"x": x, "weights": weights, "bias": bias}.items()},
            scalars={"zero": x.dtype.type(self.input_zero)} ,
        )

    def own_work(self, width: int) -> float:
        return 20 + self.window.taps * (self.inputs[0].work(width) + 3 + width)
