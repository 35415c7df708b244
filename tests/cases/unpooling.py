import struct

import numpy as np

from cases.base import case
from tools.builder import Tensor

SAME, VALID = 1, 2


def options(padding, size, stride, activation=0):
    return struct.pack("<10i", padding, *stride[::-1], *size[::-1], activation, 0, 0, 0, 0)


def pool(r, x, shape, *details):
    return r.op("MaxPoolingWithArgmax2D", [x], [Tensor(shape=shape)] * 2, custom=options(*details))


def unpool(r, pair, shape, size):
    return r.op("MaxUnpooling2D", pair, Tensor(shape=shape), custom=options(VALID, size, size))


@case("MediaPipe-pool-unpool-transpose", ("float32",), core=("float32",))
def _(r, dtype):
    pooled = pool(r, r.x(dtype, (1, 4, 4, 2)), (1, 2, 2, 2), SAME, (2, 2), (2, 2))
    inputs = [unpool(r, pooled, (1, 4, 4, 2), (2, 2)), *(r.constant(Tensor(dtype, s)) for s in ((3, 2, 2, 2), (3,)))]
    return r.op(
        "Convolution2DTransposeBias", inputs, Tensor(dtype, (1, 8, 8, 3)), custom=struct.pack("<3i", SAME, 2, 2)
    )


@case("MaxUnpooling2D", ("float32",))
def _(r, dtype):
    pooled = pool(r, r.x(dtype, (2, 6, 12, 8)), (2, 3, 4, 8), VALID, (2, 3), (2, 3))
    return [pooled[0], unpool(r, pooled, (2, 6, 12, 8), (2, 3))]


@case("MaxPoolingWithArgmax2D-by-hand", ("float32",))
def _(r, dtype):
    """Windows of 2 by 3 that hang over every edge but the top, with a tie, NaN and RELU6."""
    x = r.x(dtype, (1, 3, 5, 1), [[1, 9, 2, 0, 3], [4, 5, 9, 3, -1], [np.nan, -np.inf, -2, -1, -3]])
    maxima, places = [6, 6, 3, 0, 0, 0], [2.1, 0.1, 1.1, 0.1, 2.1, 0.1]
    r.expected = [np.float32(numbers).reshape(1, 2, 3, 1) for numbers in (maxima, places)]
    return pool(r, x, (1, 2, 3, 1), SAME, (2, 3), (2, 2), 3)


@case("MediaPipe-infinities", ("float32",))
def _(r, dtype):
    x = r.x(dtype, (1, 2, 4, 1), [np.inf, 1, 2, 3, 4, 5, 6, -np.inf])
    inputs = [r.given(r.specs[x], r.feed[0]), *(r.constant(Tensor(dtype, s)) for s in ((3, 2, 2, 1), (3,)))]
    spread = r.op("Convolution2DTransposeBias", inputs, Tensor(dtype, (1, 4, 8, 3)), struct.pack("<3i", SAME, 2, 2))
    return [spread, unpool(r, pool(r, x, (1, 1, 2, 1), VALID, (2, 2), (2, 2)), (1, 2, 4, 1), (2, 2))]
