import numpy as np

from cases.base import case, each_type
from tools.builder import Tensor, const


@each_type("DYNAMIC_UPDATE_SLICE", core=("float32",))
def _(r, dtype, name):
    spec = r.spec(dtype, (2, 9, 4, 8))
    x = r.given(spec)
    table = [((2, 1, 4, 8), [0, 5, 0, 0], "int32"), ((1, 3, 4, 5), [-4, 2**40, 1, 2], "int64")]
    return [r.op(name, [x, r.given(spec.like(shape=shape)), r.parameter(start, kind)]) for shape, start, kind in table]


@case("DYNAMIC_UPDATE_SLICE-all-or-nothing", ("int32",))
def _(r, dtype):
    x = r.x(dtype, (3, 4))
    return [r.op("DYNAMIC_UPDATE_SLICE", [x, r.x(dtype, shape), const([1, 1])]) for shape in ((3, 4), (0, 2), (2, 2))]


@each_type("DILATE")
def _(r, dtype, name):
    spec = r.spec(dtype, (3, 4, 8))
    x = r.given(spec)
    return [
        r.op(name, [x, const([1, 3, 1]), r.constant(spec.like())]),
        r.op(name, [x, const([2, 1, 2]), r.given(spec.like())]),
    ]


@each_type("STABLEHLO_PAD")
def _(r, dtype, name):
    spec = r.spec(dtype, (3, 4, 8))
    x, fill = r.given(spec), r.given(spec.like())
    table = [([1, -2, 0], [-1, 3, 0], [0, 2, 0]), ([-1, 0, 2], [0, 0, -3], [1, 0, 1]), ([0, -9, 0], [0] * 3, [0] * 3)]
    return [
        r.op(name, [x, fill], edge_padding_low=low, edge_padding_high=high, interior_padding=gaps)
        for low, high, gaps in table
    ]


def gather(r, x, indices, rank, *numbers):
    keys = "offset_dims", "collapsed_slice_dims", "start_index_map", "index_vector_dim", "slice_sizes"
    return r.op("STABLEHLO_GATHER", [x, indices], r.specs[x].like(shape=(1,) * rank), **dict(zip(keys, numbers)))


@each_type("STABLEHLO_GATHER")
def _(r, dtype, name):
    x = r.x(dtype, (5, 6, 8))
    return [
        gather(r, x, r.parameter(r.random.integers(-2, 8, (2, 3, 2))), 4, [2, 3], [0], [1, 0], 2, [1, 2, 8]),
        gather(r, x, r.parameter(r.random.integers(-2, 8, (2, 7)), "int64"), 3, [0, 2], [1], [2, 1], 0, [4, 1, 3]),
    ]


@each_type("REVERSE_SEQUENCE")
def _(r, dtype, name):
    x = r.x(dtype, (3, 2, 5, 4))
    return [
        r.op(name, [x, r.parameter([5, 0, 2])], batch_dim=0, seq_dim=2),
        r.op(name, [x, r.parameter([1, 3, -1, 2], "int64")], batch_dim=3, seq_dim=0),
    ]


@each_type("ONE_HOT")
def _(r, dtype, name):
    spec, indices = r.spec(dtype), [[0, 7, -1], [8, 3, 3]]
    on, off = r.given(spec, 1), r.given(spec, 0)
    table = [(-1, "int32", const(8)), (0, "int64", r.parameter(5)), (1, "int32", const(4))]
    return [r.op(name, [r.parameter(indices, kind), depth, on, off], spec, axis=axis) for axis, kind, depth in table]


@each_type("MATRIX_DIAG")
def _(r, dtype, name):
    return [r.op(name, [r.x(dtype, shape)]) for shape in ((2, 3, 4), (5,))]


@each_type("MATRIX_SET_DIAG")
def _(r, dtype, name):
    return [r.op(name, [r.x(dtype, shape), r.x(dtype, (2, 3))]) for shape in ((2, 3, 4), (2, 5, 3))]


@each_type("BROADCAST_ARGS")
def _(r, dtype, name):
    a = r.parameter([3, 1, 4, 0], dtype)
    return [r.op(name, [a, r.parameter(b, dtype)]) for b in ([5, 4, 1], [2, 1, 1, 1, 1], [])]


@each_type("HASHTABLE_LOOKUP")
def _(r, dtype, name):
    values = r.constant(r.spec(dtype, (5, 4)))
    inputs = [r.parameter([40, -11, 0, 5, 41, -12, 7, 7]), const([-11, 0, 7, 9, 40]), values]
    return r.op(name, inputs, [values.like(), Tensor("uint8")])


@case("GATHER-edges", ("int8",))
def _(r, dtype):
    packed = Tensor("int4", (3, 4), 0.5, data=np.arange(-8, 4, dtype=dtype).reshape(3, 4))
    return [
        r.op("GATHER", [packed, r.parameter([2, 0, 2])], Tensor(dtype, (), 0.5)),
        r.op("GATHER", [r.x(dtype, (0, 2)), r.parameter([])]),
    ]


@case("SELECT-single-elements", ("float32",))
def _(r, dtype):
    return r.op("SELECT", [r.x("bool", (1,)), r.x(dtype, ()), r.x(dtype, (1, 1))], Tensor(dtype, (1,)))


def body(r, dtype, name):
    """A graph of two scalars that applies the named operator, or gives the second."""
    return r.subgraph([Tensor(dtype)] * 2, lambda a, b: r.op(name, [a, b]) if name else b)


@each_type("REDUCE_WINDOW", core=("int8",))
def _(r, dtype, name):
    x, initial = r.x(dtype, (5, 9, 8)), r.x(dtype, ())
    window = [const(numbers, "int64") for numbers in ([2, 3, 1], [1, 2, 1], [2, 1, 1])]
    functions = (3, 4, 5, 6) if dtype == "bool" else (1, 2, 3, 4)
    return [r.op(name, [x, initial, *window], reduce_function=function) for function in functions]


@each_type("STABLEHLO_REDUCE_WINDOW")
def _(r, dtype, name):
    x, initial = r.x(dtype, (4, 6, 5)), r.x(dtype, (1,))
    full = {"window_strides": [2, 1, 1], "base_dilations": [1, 2, 1], "window_dilations": [1, 1, 2]}
    table = [([2, 3, 2], {**full, "padding": [1, 1, -1, 2, 0, 1]}), ([1, 6, 1], {"padding": [0, 0, 5, 0, 0, 0]})]
    names = (
        ("LOGICAL_AND", "LOGICAL_OR")
        if dtype == "bool"
        else ("MAXIMUM", "MINIMUM" if dtype.endswith(("8", "16")) else "ADD")
    )
    return [
        r.op(name, [x, initial], window_dimensions=sizes, body_subgraph_index=body(r, dtype, step), **options)
        for step, (sizes, options) in zip(names, table)
    ]


@case("REDUCE_WINDOW-specials", ("float32",))
def _(r, dtype):
    x = r.x(dtype, (9,), [1, np.nan, -3, 2, np.inf, np.nan, -np.inf, 0, 5])
    window = [const([n], "int64") for n in (3, 1, 1)]
    return [r.op("REDUCE_WINDOW", [x, const(0, dtype), *window], reduce_function=function) for function in (1, 3, 4)]


@case("SLICE-begin-from-data", ("float32", "int8"))
def _(r, dtype):
    x = r.x(dtype, (2, 9, 16))
    table = [([0, 4, 0], [2, 1, 16], "int32"), ([1, 7, 3], [1, 2, 8], "int64"), ([1, 2, 3], [1, -1, 2], "int32")]
    return [r.op("SLICE", [x, r.parameter(begin, kind), const(size, kind)]) for begin, size, kind in table]


@case("STRIDED_SLICE-index-from-data", ("float32",))
def _(r, dtype):
    x = r.x(dtype, (3, 9, 8))
    table = [
        ([0, 4, 0], [1, 1, -1], {"begin_mask": 5, "end_mask": 5, "shrink_axis_mask": 2}),
        ([-1, 77, -3], [1, 1, 1], {"ellipsis_mask": 2, "shrink_axis_mask": 5}),
    ]
    return [
        r.op("STRIDED_SLICE", [x, r.parameter(begin), r.parameter(np.add(begin, 1)), const(strides)], **masks)
        for begin, strides, masks in table
    ]
