"""3 by 3 depthwise convolution of bytes for throughput: neighbouring outputs share their loads and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, constant, data_of, source
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target
from tflrun.kernels.window.depthwise import Depthwise


def _terms(conv: Depthwise) -> list[np.ndarray]:
    """One or two arrays of signed bytes whose sum is the weights less their zero point, if there are such."""
    weights = data_of(conv.inputs[1])
    if weights is None or data_of(conv.inputs[2]) is None:
        return []
    centred = weights.astype(np.int32) - conv.weight_zero
    rest = centred - (first := centred.clip(-128, 127))
    return [] if rest.min() < -128 or rest.max() > 127 else [first, rest] if rest.any() else [first]


@dataclass(frozen=True, eq=False)
class DepthwiseStrips(Kernel):
    main: Depthwise
    strip: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, Depthwise) or not target.throughput or main.columns % 4:
            return
        window, on_bytes = main.window, main.dtype == np.int32 and main.inputs[0].dtype.itemsize == 1
        if on_bytes and (window.size, window.dilation) == ((3, 3), (1, 1)) and window.stride[0] <= 2 and _terms(main):
            height = window.output[0]
            for strip in sorted({ceil_div(height, ceil_div(height, most)) for most in (4, 8 // window.stride[0])}):
                yield cls(value, output, main, strip)

    @property
    def _items(self) -> int:
        images, height, width, channels = self.main.shape
        return images * ceil_div(height, self.strip) * width * channels // 4

    def cost(self, target: Target) -> float:
        lines = (self.strip - 1) * self.main.window.stride[0] + 3
        work = 60 + lines * (6 + 3 * self.main.inputs[0].work(4))
        work += self.strip * (
            12 * len(_terms(self.main)) * (1 if target.caps.ptx else 8) + self.epilogue(target).work(4)
        )
        return cost.issue_time(target.caps, ceil_div(self._items, target.caps.group_size) * target.batch, work)

    def body(self, target: Target) -> Body:
        conv, terms, x, bias = self.main, np.array(_terms(self.main)), self.main.inputs[0], data_of(self.main.inputs[2])
        rows = np.pad(terms.reshape(-1, 3, conv.columns), ((0, 0), (0, 1), (0, 0))).astype(np.int8)
        words = constant(rows.transpose(0, 2, 1).copy().view(np.uint32)[..., 0])
        start = constant(bias - conv.input_zero * terms.sum(axis=(0, 1)), np.int32)
        sizes = {"STRIP": self.strip, "TERMS": len(terms), "ITEMS": self._items, "CHANNELS": conv.columns}
        loads = {
            name: Load(value, 4, conv.columns) for name, value in {"x": x, "weights": words, "bias": start}.items()
        }
        defines: dict[str, int | np.dtype] = {"X": x.dtype, **sizes, **conv.window.defines()}
        code = Code(source("window/depthwise_strips"), defines, loads, scalars={"padding": conv.padding(4)})
        return Body(code, ceil_div(self._items, target.caps.group_size), 4, conv.columns)
