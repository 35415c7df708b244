import numpy as np

from cases.base import SPECIALS, case, each_type
from tools.builder import Tensor, const


@each_type("CUMSUM", core=("int32",))
def _(r, dtype, name):
    x = r.x(dtype, (3, 70, 4))
    table = [(x, 1, False, False), (x, -1, True, False), (x, 0, False, True), (r.x(dtype, (2, 4200)), 1, True, True)]
    return [r.op(name, [y, const(axis)], exclusive=exclusive, reverse=reverse) for y, axis, exclusive, reverse in table]


def top_k(r, x, k, index="int32"):
    return r.op("TOPK_V2", [x, k], [r.specs[x].like(), Tensor(index)])


@each_type("TOPK_V2", core=("uint8",))
def _(r, dtype, name):
    spread = r.random.integers(-3, 3, (3, 90)) << (31 if dtype == "int64" else 0)
    return [
        *top_k(r, r.x(dtype, (3, 1, 90), spread.astype(dtype)), r.parameter(90, "int16"), "int16"),
        *top_k(r, r.x(dtype, (2, 5003)), const(7)),
    ]


@case("TOPK_V2-specials", ("float32",))
def _(r, dtype):
    x, long = r.x(dtype, (32,), SPECIALS * 2), np.full(2101, np.nan)
    long[[2000, 5]] = -np.inf
    return [*top_k(r, x, const(32)), *top_k(r, x, const(0)), *top_k(r, r.x(dtype, long.shape, long), const(4))]


@case("TOPK_V2-vocabulary", ("float32",))
def _(r, dtype):
    return top_k(r, r.x(dtype, (1, 250_000)), const(40))


@each_type("WHERE")
def _(r, dtype, name):
    table = [r.random.random((5, 3, 11)) < 0.3, np.zeros(4), np.ones((2, 2))]
    return [r.op(name, [r.x(dtype, data.shape, data * 3)], Tensor("int64")) for data in table]


@case("WHERE-then-GATHER_ND", ("float32",))
def _(r, dtype):
    x = r.x(dtype, (20_000,))
    return r.op(
        "GATHER_ND", [x, r.op("WHERE", [r.op("GREATER", [x, const(5, dtype)], Tensor("bool"))], Tensor("int64"))]
    )


def unique(r, x, index="int32"):
    return r.op("UNIQUE", [x], [r.specs[x].like(), Tensor(index)], idx_out_type={"int32": 2, "int64": 4}[index])


@each_type("UNIQUE")
def _(r, dtype, name):
    few = r.random.integers(-20, 20, 150) << (30 if dtype == "int64" else 0)
    return [*unique(r, r.x(dtype, few.shape, few.astype(dtype))), *unique(r, r.x(dtype, (9,)), "int64")]


@case("counted-edges", ("float32",))
def _(r, dtype):
    x, empty = r.x(dtype, (6,), [-0.0, np.inf, 0, -np.inf, np.inf, 1]), r.x(dtype, (0,))
    return [
        *unique(r, x),
        *unique(r, empty),
        *(r.op("WHERE", [y], Tensor("int64")) for y in (r.x(dtype, (16,), SPECIALS), empty)),
    ]
