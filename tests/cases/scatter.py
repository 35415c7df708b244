import numpy as np

from cases.base import SPECIALS, case, each_type
from cases.slices import body
from tools.builder import Tensor, const

UNSORTED = [f"UNSORTED_SEGMENT_{name}" for name in ("SUM", "PROD", "MAX", "MIN")]


@each_type("SCATTER_ND", core=("int8",))
def _(r, dtype, name):
    table = [
        (r.parameter(r.random.integers(0, 3, (5, 20, 2))), (5, 20, 8), [4, 3, 8]),
        (const([[6], [1], [6]]), (3,), [7]),
    ]
    spec = r.spec(dtype)
    return [
        r.op(name, [indices, r.given(spec.like(shape=shape)), const(result)], spec) for indices, shape, result in table
    ]


@case("SCATTER_ND-large", ("float32", "int32"), core=("int32",))
def _(r, dtype):
    indices = np.where(r.random.random((5000, 1)) < 0.5, 77, r.random.integers(0, 3000, (5000, 1)))
    return r.op("SCATTER_ND", [r.parameter(indices), r.x(dtype, (5000, 2)), r.parameter([3000, 2])], Tensor(dtype))


@each_type("SPARSE_TO_DENSE")
def _(r, dtype, name):
    spec = r.spec(dtype)
    table = [
        (r.parameter(r.random.integers(0, 3, (14, 3))), const([3, 4, 3]), (14,)),
        (r.parameter([5, 0, 2], "int64"), r.parameter([8], "int64"), ()),
        (const(2), const([4]), ()),
    ]
    return [r.op(name, [i, shape, r.given(spec.like(shape=values)), r.given(spec)], spec) for i, shape, values in table]


@each_type(*UNSORTED)
def _(r, dtype, name):
    x, long = (
        r.x(dtype, (3, 4, 8)),
        r.x(dtype, (2500,), r.random.choice([-1, 1], 2500) + r.random.normal(0, 0.01, 2500)),
    )
    return [
        r.op(name, [x, r.parameter(r.random.integers(-2, 5, (3, 4))), const(7)]),
        r.op(name, [x, const([2, -3, 2]), r.parameter([3])]),
        r.op(name, [long, r.parameter(r.random.integers(-1, 3, 2500)), const(4)]),
    ]


@case("segments-specials", ("float32",))
def _(r, dtype):
    x, ids = r.x(dtype, (16,), SPECIALS), r.parameter([0, 1, 0, 1, 2, 3, 3, 4, 5, 1, 2, 6, 6, 6, 7, 7])
    return [r.op(name, [x, ids, const(9)]) for name in UNSORTED]


@case("scatters-empty", ("float32",))
def _(r, dtype):
    x, none = r.x(dtype, (0,)), r.parameter([])
    return [
        r.op("UNSORTED_SEGMENT_PROD", [x, none, const(3)]),
        r.op("SCATTER_ND", [r.parameter(np.zeros((0, 1))), x, const([3])], Tensor(dtype)),
        r.op("SPARSE_TO_DENSE", [none, const([3]), x, r.x(dtype, ())], Tensor(dtype)),
        r.op("SEGMENT_SUM", [x, none]),
    ]


@each_type("SEGMENT_SUM")
def _(r, dtype, name):
    x, long = r.x(dtype, (6, 2, 4)), np.cumsum(r.random.random(3000) < 0.002)
    return [
        r.op(name, [x, r.parameter([0, 0, 1, 2, 2, 2])]),
        r.op(name, [x, const([0, 1, 1, 1, 1, 2])]),
        r.op(name, [r.x(dtype, long.shape), r.parameter(long - long[0])]),
    ]


def scatter(r, x, indices, shape, step, *numbers):
    keys = "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims", "index_vector_dim"
    options = dict(zip(keys, numbers), update_computation_subgraph_index=body(r, r.dtype(x), step))
    return r.op("STABLEHLO_SCATTER", [x, indices, r.given(r.specs[x].like(shape=shape))], **options)


@each_type("STABLEHLO_SCATTER")
def _(r, dtype, name):
    x = r.given(Tensor(dtype, (5, 6, 4)))
    return [
        scatter(r, x, r.parameter(r.random.integers(-2, 7, (2, 9, 2))), (2, 9, 2, 4), None, [2, 3], [0], [1, 0], 2),
        scatter(r, x, r.parameter(r.random.integers(-1, 5, (2, 7)), "int64"), (4, 7, 3), None, [0, 2], [1], [2, 1], 0),
    ]


@case("STABLEHLO_SCATTER-arithmetic", ("float32", "int32"))
def _(r, dtype):
    x, indices = r.x(dtype, (5, 4)), r.parameter([[1], [4], [1], [5], [-1], [1]])
    steps = (f"STABLEHLO_{name}" for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"))
    return [scatter(r, x, indices, (6, 4), step, [1], [0], [0], 1) for step in steps]


@each_type("EMBEDDING_LOOKUP_SPARSE")
def _(r, dtype, name):
    indices = r.parameter([[0, 0, 0], [0, 0, 1], [0, 2, 0], [1, 1, 0], [1, 1, 1], [1, 1, 3]])
    weights = r.x(dtype, (6,), r.random.uniform(0.5, 2, 6))
    inputs = [r.parameter([3, 0, 6, 3, 3, 1]), indices, const([2, 3, 4]), weights, r.constant(Tensor(dtype, (7, 2, 4)))]
    return [r.op(name, inputs, Tensor(dtype), combiner=combiner) for combiner in range(3)]
