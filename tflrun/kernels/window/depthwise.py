"""Depthwise convolution, as a value: it can be stored or computed inside the convolution that follows it."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tflrun.kernels.codegen.emitter import c_type, word_type
from tflrun.kernels.expr import Code, Load, apply, constant, data_of, source
from tflrun.kernels.gemm.convolution import Filtered
from tflrun.kernels.target import Target

_MAX_GROUP = 25


@dataclass(frozen=True, eq=False)
class Depthwise(Filtered):
    """The inputs are an NHWC tensor, weights [taps, channels] and a bias [channels]."""

    text: ClassVar[str] = source("window/depthwise")

    def code(self, width: int, columns: int, target: Target) -> Code:
        x, weights, bias = self.inputs
        whole = 9 if target.caps.cpu else _MAX_GROUP
        group = next(n for n in (self.window.taps, self.window.size[1], 1) if n <= whole)
        padding = self.padding(width)
        offset, paired = f"({c_type(x.dtype)})padding", False
        weight_data, bias_data = data_of(weights), data_of(bias)
        if not self.integer:
            offset = "0"
        elif weight_data is None or bias_data is None:
            weights = apply("x0 - zero", self.dtype, weights, zero=np.int32(self.weight_zero))
        else:
            centred = weight_data.astype(np.int32) - self.weight_zero
            bias, offset = constant(bias_data - self.input_zero * centred.sum(axis=0), self.dtype), "0"
            paired = target.caps.ptx and width == 4 and x.dtype.itemsize == 1 and group == self.window.taps
            if paired:
                centred = np.pad(centred, ((0, len(centred) % 2), (0, 0)))
                centred = centred[::2] & 0xFFFF | centred[1::2] << 16
            weights = constant(centred, self.dtype)
        defines: dict[str, int | str | np.dtype] = {"X": x.dtype, "XW": word_type(x.dtype, width), "OFFSET": offset}
        defines |= {"GROUP": group, "PAIRED": paired, **self.window.defines()}
        loads = {
            name: Load(value, width, columns) for name, value in {"x": x, "weights": weights, "bias": bias}.items()
        }
        return Code(self.text, defines, loads, scalars={"padding": padding})

    def own_work(self, width: int) -> float:
        return 20 + self.window.taps * (self.inputs[0].work(width) + 3 + width)


class RoundedDepthwise(Depthwise):
    """Without fused multiply-adds, its floats equal LiteRT's in every bit."""

    text = Depthwise.text.replace("FP_CONTRACT ON", "FP_CONTRACT OFF")
