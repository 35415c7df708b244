"""The float16 forms that only LiteRT's default resolver has. Sums are of numbers that leave nothing to round."""

import numpy as np

from cases.base import case, variants
from support import oracle
from tools.builder import Builder, Tensor, const

HALF = ("float16",)
IMAGE = (2, 6, 5, 8)
STRIDES = {"stride_h": 1, "stride_w": 2}


def quarters(r, shape):
    return r.random.integers(-4, 4, shape, endpoint=True) / 4


def run(r, name, inputs, rank=4, **options):
    """XNNPACK goes by the rank that the file declares."""
    r.resolver = "AUTO"
    return r.op(name, inputs, Tensor("float16", (1,) * rank), **options)


@variants("float16-layers", HALF, {"float16-bias": {"bias": "float16"}, "float32-bias": {"bias": "float32"}})
def _(r, dtype, bias):
    x = r.x(dtype, IMAGE, quarters(r, IMAGE))

    def operands(shape, axis=0):
        return [x, const(quarters(r, shape), dtype), const(quarters(r, shape[axis]), bias)]

    return [
        run(r, "CONV_2D", operands((12, 3, 3, 8)), fused_activation_function="RELU6", **STRIDES),
        run(r, "DEPTHWISE_CONV_2D", operands((1, 3, 3, 16), 3), depth_multiplier=2, **STRIDES),
        run(r, "FULLY_CONNECTED", operands((7, 40)), 2),
    ]


@case("float16-products", HALF, core=HALF)
def _(r, dtype):
    a, b = (r.x(dtype, shape, quarters(r, shape)) for shape in ((3, 9, 16), (3, 20, 16)))
    return [
        run(r, "BATCH_MATMUL", [a, b], 3, adj_y=True),
        run(r, "BATCH_MATMUL", [a, const(quarters(r, (16, 5)), dtype)], 3),
        run(r, "FULLY_CONNECTED", [r.x(dtype, (2, 2), [6e4, 6e4, -6e4, 1]), const([[1, 2], [2, 4]], dtype), None], 2),
    ]


@case("float16-int8-weights", HALF)
def _(r, dtype):
    """Each row spans 255 quarters, so that quantising it loses nothing."""
    rows = r.random.integers(-50, 205, (5, 32))
    rows[:, :2] = -50, 205
    weights = const(r.random.integers(-3, 4, (6, 32)), "int8", scale=0.5 ** np.arange(6))
    return run(r, "FULLY_CONNECTED", [r.x(dtype, rows.shape, rows / 4), weights, const(quarters(r, 6), "float32")], 2)


@case("float16-reductions", HALF)
def _(r, dtype):
    x = r.x(dtype, (2, 4, 4, 8), quarters(r, (2, 4, 4, 8)))
    return [
        *(run(r, name, [x, const([1, 2])], 2) for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")),
        run(r, "AVERAGE_POOL_2D", [x], filter_height=2, filter_width=2, padding="VALID", **STRIDES),
    ]


@case("float16-arithmetic", HALF)
def _(r, dtype):
    a, b, coarse = r.x(dtype, IMAGE), r.x(dtype, (5, 1)), r.x(dtype, IMAGE, quarters(r, IMAGE))
    return [
        *(run(r, name, [a, b]) for name in ("SUB", "DIV")),
        run(r, "SQUARED_DIFFERENCE", [coarse, const(quarters(r, 8), dtype)]),
        run(r, "PRELU", [a, const(r.data(dtype, (8,)), dtype)]),
    ]


@case("float16-functions", HALF)
def _(r, dtype):
    x = r.x(dtype, IMAGE)
    return [run(r, name, [x]) for name in ("RELU", "RELU6", "RELU_N1_TO_1", "ABS", "CEIL", "SQUARE")]


@case("float16-approximated-functions", HALF)
def _(r, dtype):
    """XNNPACK's are a few steps off, so the standard is LiteRT's float32 result, rounded."""
    names, wide = ("ELU", "HARD_SWISH", "EXP", "LOG", "RSQRT", "SQRT"), Builder()
    x, y = r.x(dtype, (41,), np.arange(-20, 21) / 4), wide.input(Tensor("float32", (41,)))
    content = wide.finish([wide.op(name, [y]) for name in names])
    r.expected = [result.astype(dtype) for result in oracle(content, [r.feed[0].astype("float32")])]
    return [run(r, name, [x], 1) for name in names]
