"""3 by 3 depthwise convolution of bytes for throughput: neighbouring outputs share their loads and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import undefining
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


def has_strips(conv: Depthwise) -> bool:
    window, on_bytes = conv.window, conv.dtype == np.int32 and conv.inputs[0].dtype.itemsize == 1
    shaped = (window.size, window.dilation) == ((3, 3), (1, 1)) and window.stride[0] <= 2 and conv.columns % 4 == 0
    return on_bytes and shaped and bool(_terms(conv))


def strip_lengths(conv: Depthwise) -> list[int]:
    height = conv.window.output[0]
    return sorted({ceil_div(height, ceil_div(height, most)) for most in (4, 8 // conv.window.stride[0])})


def strip_work(conv: Depthwise, strip: int, tap_work: float, store_work: float, target: Target) -> float:
    """A work-item's instructions, given those that read a tap and those of the epilogue for a pixel."""
    products = 12 * len(_terms(conv)) * (1 if target.caps.ptx or target.caps.integer_dot else 8)
    return 60 + ((strip - 1) * conv.window.stride[0] + 3) * (6 + 3 * tap_work) + strip * (products + store_work)


def strip_code(conv: Depthwise, strip: int, around: Code) -> Code:
    """`around` with depthwise_strip.cl in its place."""
    terms, window = np.array(_terms(conv)), conv.window
    rows = np.pad(terms.reshape(-1, 3, conv.columns), ((0, 0), (0, 1), (0, 0))).astype(np.int8)
    words = constant(rows.transpose(0, 2, 1).copy().view(np.uint32)[..., 0])
    bias = constant(data_of(conv.inputs[2]) - conv.input_zero * terms.sum(axis=(0, 1)), np.int32)
    sizes = {"HEIGHT": window.output[0], "WIDTH": window.output[1], "LINE_STRIDE": window.stride[0]}
    return replace(
        around,
        text=around.text.replace("@STRIP@", source("window/depthwise_strip")),
        defines={"BYTE": conv.inputs[0].dtype, "STRIP": strip, "TERMS": len(terms), **sizes, **around.defines},
        loads={"filters": Load(words, 4, conv.columns), "filter_bias": Load(bias, 4, conv.columns), **around.loads},
        scalars={"border": conv.padding(4)},
    )


@dataclass(frozen=True, eq=False)
class DepthwiseStrips(Kernel):
    main: Depthwise
    strip: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Depthwise) and target.throughput and has_strips(main):
            yield from (cls(value, output, main, strip) for strip in strip_lengths(main))

    @property
    def _items(self) -> int:
        images, height, width, channels = self.main.shape
        return images * ceil_div(height, self.strip) * width * channels // 4

    def cost(self, target: Target) -> float:
        work = strip_work(self.main, self.strip, self.main.inputs[0].work(4), self.epilogue(target).work(4), target)
        return cost.issue_time(target.caps, ceil_div(self._items, target.caps.group_size) * target.batch, work)

    def body(self, target: Target) -> Body:
        conv = self.main
        defines = {"ITEMS": self._items, "CHANNELS": conv.columns, **conv.window.defines()}
        around = Code(source("window/depthwise_strips"), defines, {"x": Load(conv.inputs[0], 4, conv.columns)})
        code = strip_code(conv, self.strip, around)
        code = replace(code, text=code.text + undefining(code.text))
        return Body(code, ceil_div(self._items, target.caps.group_size), 4, conv.columns)
