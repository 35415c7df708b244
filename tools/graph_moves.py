"""The steps by which a random graph grows. Each adds an operator or a few on a tensor `x`."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from cases.base import Recipe, reference_types
from cases.movement import sliced
from cases.spatial import split
from cases.weights import layer
from tools.builder import Tensor, const

QUANTIZED = ("uint8", "int8", "int16")
DTYPES = ("float32", *QUANTIZED, "int32", "int64", "bool", "float16")
MOVES = {}


class Unfit(Exception):
    """The move does not apply to this tensor."""


class Grower(Recipe):
    """`shapes` has the tensors that moves may read. With `extreme`, scales and zero points span their whole range."""

    def __init__(self, extreme):
        super().__init__(0)
        self.extreme, self.shapes = extreme, {}

    def spec(self, dtype, shape=(), scale=0.05, zero=None):
        if self.extreme and dtype in QUANTIZED:
            scale *= 2.0 ** self.pick([-7, -4, -2, 0, 0, 2, 5])
            if zero is None and dtype != "int16":
                zero = self.pick([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, None])
        return super().spec(dtype, shape, scale, zero)

    def pick(self, options):
        if not options:
            raise Unfit
        return options[self.random.integers(len(options))]

    def some(self, x, *names):
        """One of these operators that takes the type of `x`."""
        return self.pick([name for name in names if self.dtype(x) in reference_types(name)])

    def axis(self, x):
        return self.pick(range(len(self.shapes[x])))

    def partner(self, x, fits, same_scale=False):
        """A tensor of the same type whose shape `fits`."""
        alike = (y for y in self.shapes if self.dtype(y) == self.dtype(x) and fits(self.shapes[y]))
        return self.pick([y for y in alike if not same_scale or self.specs[y].like() == self.specs[x].like()])

    def broadcasting(self, x, same_scale=False):
        shape = self.shapes[x]
        if self.pick([0, 0, 1]):
            return self.constant(replace(self.specs[x].like(), shape=tuple(self.pick([1, n]) for n in shape[1:])))
        return self.partner(
            x, lambda s: len(s) <= len(shape) and all(b in (1, a) for a, b in zip(shape[::-1], s[::-1])), same_scale
        )

    def image(self, x):
        if len(self.shapes[x]) != 4:
            raise Unfit
        return self.shapes[x]

    def window(self):
        activation = self.pick(["NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"])
        strides = {"stride_h": self.pick([1, 1, 2]), "stride_w": self.pick([1, 1, 2, 3])}
        return {**strides, "padding": self.pick(["SAME", "SAME", "VALID"]), "fused_activation_function": activation}

    def weighted(self, name, x, shape, **options):
        self.some(x, name)
        options |= {"variable": self.pick([0, 0, 0, 1])} if name != "TRANSPOSE_CONV" else {}
        if self.dtype(x) == "int16":
            return layer(self, name, x, shape, **options)
        return self.filtered(name, x, shape, **options)


def move(function):
    MOVES[function.__name__] = function


@move
def convolve(r, x):
    dilation = {"dilation_h_factor": r.pick([1, 1, 2]), "dilation_w_factor": r.pick([1, 1, 3])}
    shape = r.pick([1, 3, 4, 8, 20]), *r.pick([(1, 1), (1, 1), (3, 3), (2, 3)]), r.image(x)[3]
    return r.weighted("CONV_2D", x, shape, **r.window(), **dilation)


@move
def depthwise(r, x):
    multiplier = r.pick([1, 1, 2])
    shape = 1, r.pick([2, 3]), r.pick([1, 3, 5]), r.image(x)[3] * multiplier
    return r.weighted("DEPTHWISE_CONV_2D", x, shape, depth_multiplier=multiplier, **r.window())


@move
def transposed(r, x):
    (n, h, w, c), stride, outputs = r.image(x), r.pick([1, 2]), r.pick([2, 5])
    options = {"output_shape": [n, h * stride, w * stride, outputs], "stride_h": stride, "stride_w": stride}
    return r.weighted("TRANSPOSE_CONV", x, (outputs, r.pick([2, 3]), 3, c), **options)


@move
def dense(r, x):
    shape = r.pick([1, 5, 16]), (r.shapes[x] or r.pick([]))[-1]
    return r.weighted("FULLY_CONNECTED", x, shape, keep_num_dims=r.pick([True, False]))


@move
def multiply_matrices(r, x):
    shape = r.shapes[x]
    other = r.partner(x, lambda s: len(s) >= 2 and len(shape) >= 2 and (s[:-2], s[-1]) == (shape[:-2], shape[-1]))
    return r.rescaling(r.some(x, "BATCH_MATMUL"), [x, other], 0.5, adj_y=True)


@move
def arithmetic(r, x):
    name = r.some(x, "ADD", "ADD", "SUB", "MUL")
    return r.rescaling(name, [x, r.broadcasting(x)], 0.2, fused_activation_function=r.pick(["NONE", "NONE", "RELU"]))


@move
def choose(r, x):
    other = r.broadcasting(x, same_scale=True)
    if r.pick([0, 1]):
        return r.op(r.some(x, "MAXIMUM", "MINIMUM", "LOGICAL_AND", "LOGICAL_OR", "BITWISE_XOR"), [x, other])
    mask = r.op(r.some(x, "LESS", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"), [x, r.broadcasting(x)], Tensor("bool"))
    return [mask, r.op("SELECT_V2", [mask, x, other], r.specs[x].like(shape=r.shapes[x]))]


@move
def activate(r, x):
    name = r.some(x, "RELU", "RELU6", "HARD_SWISH", "LEAKY_RELU", "ABS", "GELU", "FLOOR", "LOGICAL_NOT")
    return r.rescaling(name, [x], **({"alpha": 0.3} if name == "LEAKY_RELU" else {}))


@move
def squash(r, x):
    if r.dtype(x) not in ("float32", "uint8", "int8") or not r.shapes[x]:
        raise Unfit
    return r.logistic(x) if r.pick([0, 1]) else r.op("SOFTMAX", [x], r.probabilities(r.dtype(x)), beta=1.0)


@move
def convert(r, x):
    dtype = r.dtype(x)
    if dtype in QUANTIZED:
        return (
            r.op("DEQUANTIZE", [x], Tensor())
            if r.pick([0, 1])
            else r.op("QUANTIZE", [x], r.spec(r.pick([dtype, "int8"])))
        )
    if dtype == "float32" and r.pick([0, 1]):
        return r.op("QUANTIZE", [x], r.spec(r.pick(QUANTIZED)))
    return r.op("CAST", [x], Tensor(r.pick(["float32", "int32", "int64", "bool"])))


@move
def pool(r, x):
    r.image(x)
    sizes = {"filter_height": r.pick([1, 2, 3, 9]), "filter_width": r.pick([2, 3, 9])}
    return r.op(r.some(x, "MAX_POOL_2D", "AVERAGE_POOL_2D"), [x], **sizes, **r.window())


@move
def reduce(r, x):
    name, axes = r.some(x, "MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY"), {r.axis(x), r.axis(x)}
    add = r.op if name.startswith("REDUCE") else r.rescaling
    return add(name, [x, const(sorted(axes))], keep_dims=r.pick([True, True, False]))


@move
def order(r, x):
    name, axis = r.some(x, "ARG_MAX", "ARG_MIN", "TOPK_V2", "CUMSUM"), r.axis(x)
    if name == "TOPK_V2":
        return r.op(name, [x, const(r.pick(range(1, r.shapes[x][-1] + 1)))], [r.specs[x].like(), Tensor("int32")])
    if name == "CUMSUM":
        return r.op(name, [x, const(axis)], exclusive=r.pick([True, False]), reverse=r.pick([True, False]))
    return r.op(name, [x, const(axis)], Tensor("int32"), output_type="INT32")


@move
def pad(r, x):
    name = r.some(x, "PAD", "PAD", "MIRROR_PAD")
    room = [4 if name == "PAD" else n - 1 for n in r.shapes[x]]
    return r.op(name, [x, const([[min(r.pick([0, 0, 1, 4]), n) for _ in range(2)] for n in room or r.pick([])])])


@move
def reshape(r, x):
    rest, shape = math.prod(r.shapes[x]), []
    for _ in range(r.pick([0, 1, 2, 3, 3, 3, 3])):
        shape.append(r.pick([n for n in range(1, 13) if rest % n == 0]))
        rest //= shape[-1]
    return r.op("RESHAPE", [x, const(r.pick([[*shape, rest], [rest, *shape]]))])


@move
def permute(r, x):
    if r.pick([0, 1]):
        return r.op(r.some(x, "REVERSE_V2"), [x, const([r.axis(x)])])
    return r.op("TRANSPOSE", [x, const(r.random.permutation(len(r.shapes[x]) or r.pick([])))])


@move
def join(r, x):
    shape, axis = r.shapes[x], r.axis(x)

    def fits(other):
        return len(other) == len(shape) and all(a == b or i == axis for i, (a, b) in enumerate(zip(shape, other)))

    parts = [r.partner(x, fits, same_scale=r.dtype(x) != "uint8") for _ in range(r.pick([1, 2]))]
    parts.insert(r.pick([0, 1]), x)
    return r.op(r.some(x, "CONCATENATION"), parts, r.specs[x].like(), axis=axis)


@move
def stack(r, x):
    if len(r.shapes[x]) > 3:
        count = r.shapes[x][axis := r.axis(x)]
        return r.op(
            r.some(x, "UNPACK"), [x], [r.specs[x].like()] * (count if count < 6 else r.pick([])), num=count, axis=axis
        )
    other = r.partner(x, lambda shape: shape == r.shapes[x], same_scale=True)
    return r.op(r.some(x, "PACK"), [x, other], values_count=2, axis=r.pick(range(len(r.shapes[x]) + 1)))


@move
def divide(r, x):
    r.some(x, "SPLIT")
    return split(r, x, math.gcd(r.shapes[x][axis := r.axis(x)], r.pick([2, 3, 4, 6])), axis)


@move
def cut(r, x):
    shape = r.shapes[x] or r.pick([])
    begin = [r.pick([0, r.pick(range(n))]) for n in shape]
    if r.pick([0, 1]):
        start = r.parameter(begin) if r.pick([0, 1]) else const(begin)
        return r.op("SLICE", [x, start, const([r.pick(range(1, n - b + 1)) for n, b in zip(shape, begin)])])
    return sliced(r, x, begin, begin, [r.pick([1, 1, 2, -1]) for _ in shape], begin_mask=r.pick(range(16)), end_mask=15)


@move
def index(r, x):
    shape, axis = r.shapes[x], r.axis(x)
    if r.pick([0, 1]):
        return r.op(
            r.some(x, "GATHER"), [x, r.parameter(r.random.integers(0, shape[axis], r.pick([1, 3, 8])))], axis=axis
        )
    update = r.partner(x, lambda s: len(s) == len(shape) and all(a <= b for a, b in zip(s, shape)), same_scale=True)
    return r.op("DYNAMIC_UPDATE_SLICE", [x, update, r.parameter(r.random.integers(-1, 6, len(shape)))])


@move
def repeat(r, x):
    return r.op("TILE", [x, const([r.pick([1, 1, 2, 3]) for _ in r.shapes[x] or r.pick([])])])


@move
def resize(r, x):
    _, h, w, _ = r.image(x)
    size, flag = [r.pick([2 * h, 5, 1]), r.pick([2 * w, 4 * w, 7])], r.pick(["half_pixel_centers", "align_corners"])
    name = r.some(x, "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    return r.op(name, [x, const(size)], **{flag: r.pick([True, True, False])})


@move
def shuffle(r, x):
    (n, h, w, c), block = r.image(x), r.pick([2, 3])
    name = r.some(x, "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
    if name == "SPACE_TO_BATCH_ND":
        return r.op(name, [x, const([block, 2]), const([[-h % block, 0], [1, 1 + w % 2]])])
    if name == "BATCH_TO_SPACE_ND":
        return r.op(name, [x, const([math.gcd(n, 3), math.gcd(n, 2)]), const([[0, 0], [int(w > 1), 0]])])
    whole = h % block == w % block == 0 if name == "SPACE_TO_DEPTH" else c % block**2 == 0
    return r.op(name, [x], block_size=block if whole else 1)
