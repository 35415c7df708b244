import numpy as np

from cases.base import BYTES, SPECIALS, case, each_type
from cases.elementwise import BROADCASTS, everything
from tools.builder import Tensor

PLAIN = ("ABS", "NEG", "SQUARE", "RSQRT", "LOG", "SIN", "COS", "FLOOR", "CEIL", "ROUND", "LOGICAL_NOT")


@each_type(*PLAIN)
def _(r, dtype, name):
    inputs = [r.x(dtype, (5, 12)), *([r.x(dtype, (16,), SPECIALS)] if dtype == "float32" else [])]
    return [r.op(name, [x]) for x in inputs]


@each_type("EXP", "TANH", "ELU", "RELU_N1_TO_1", "RELU_0_TO_1")
def _(r, dtype, name):
    result = (
        Tensor(dtype, (), 1 / 128, 128 * (dtype == "uint8"))
        if name == "TANH" and dtype in BYTES
        else r.spec(dtype, scale=0.02)
    )
    return [r.op(name, [everything(r, dtype, scale)], result) for scale in (0.01, 0.06)]


@each_type("GELU", core=("float32",))
def _(r, dtype, name):
    return [r.rescaling(name, [everything(r, dtype)], 0.03, approximate=approximate) for approximate in (False, True)]


@each_type("LEAKY_RELU")
def _(r, dtype, name):
    return [r.rescaling(name, [everything(r, dtype)], 0.04, alpha=alpha) for alpha in (0.1, -0.6, 1.5)]


@each_type("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "LOGICAL_AND", "LOGICAL_OR")
def _(r, dtype, name):
    def x(shape):
        data = r.data(dtype, shape)
        return r.given(spec.like(shape=shape), data // 4 if dtype == "int32" else data)

    spec = r.spec(dtype)
    return [r.op(name, [x(a), x(b)]) for a, b, _ in BROADCASTS[:3]]


@each_type("POW")
def _(r, dtype, name):
    return r.op(name, [r.x(dtype, (9, 1), np.linspace(-2, 6, 9)), r.x(dtype, (5,), [0, 0.5, -1, 2, 3])])


@each_type("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def _(r, dtype, name):
    values = SPECIALS if dtype == "float32" else np.arange(256).astype(dtype)
    return r.op(name, [r.x(dtype, (len(values), 1), values), r.x(dtype, (len(values),), values)], Tensor("bool"))


@case("BATCH_MATMUL", ("float32",), core=("float32",))
def _(r, dtype):
    table = [
        ((2, 3, 9, 20), (2, 3, 20, 6), False, False),
        ((4, 7, 5), (1, 10, 7), True, True),
        ((3, 1, 4, 8), (2, 8, 5), False, False),
    ]
    products = [r.op("BATCH_MATMUL", [r.x(dtype, a), r.x(dtype, b)], adj_x=x, adj_y=y) for a, b, x, y in table]
    return [*products, r.op("BATCH_MATMUL", [r.x(dtype, (2, 5, 12)), r.constant(Tensor(dtype, (12, 16)))])]
