"""The fast Fourier transform, as a few passes that each compute their elements one by one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tflrun.kernels.expr import Code, Load, Value, View, constant, source
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target

_RADIX_BITS = 4


@dataclass(frozen=True, eq=False)
class FourierPass(Value):
    """Joins each `radix` interleaved transforms of length `done` into one. `roots` has the roots of unity."""

    done: int
    radix: int
    roots: View

    widest = 1

    def code(self, width: int, columns: int, target: Target) -> Code:
        x = self.inputs[0]
        defines = {"LENGTH": x.columns, "DONE": self.done, "RADIX": self.radix}
        return Code(source("reduce/fourier"), defines, {"x": Load(x, 1, x.columns)}, {"roots": self.roots})

    def own_work(self, width: int) -> float:
        return self.radix * (self.inputs[0].work(1) + 8)


def fourier(x: Value, wanted: int, store: Callable[[Value], Value]) -> Value:
    """The first `wanted` terms of the transform of complex rows whose length is a power of two."""
    length, done = x.columns, 1
    roots = constant(np.exp(-2j * math.pi / length * np.arange(length)), np.complex64)
    for left in range(ceil_div(length.bit_length() - 1, _RADIX_BITS), 0, -1):
        radix = 1 << ceil_div((length // done).bit_length() - 1, left)
        x = store(FourierPass((*x.shape[:-1], length if left > 1 else wanted), x.dtype, (x,), done, radix, roots))
        done *= radix
    return x
