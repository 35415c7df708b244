import numpy as np

from cases.base import case, each_type
from tools.builder import Tensor, const


@each_type("TRANSPOSE", core=("int8",))
def _(r, dtype, name):
    x = r.x(dtype, (2, 3, 4, 8))
    return [r.op(name, [x, const(order)]) for order in ([0, 3, 1, 2], [1, 0, 2, 3], [-1, 2, 1, 0])]


@each_type("SLICE")
def _(r, dtype, name):
    x = r.x(dtype, (3, 5, 8))
    return [r.op(name, [x, const([1, 0, 4], kind), const([2, -1, 3], kind)]) for kind in ("int32", "int64")]


@each_type("REVERSE_V2")
def _(r, dtype, name):
    x = r.x(dtype, (3, 5, 4))
    return [r.op(name, [x, const(axes)]) for axes in ([-1], [0, 1])]


@each_type("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _(r, dtype, name):
    return [r.op(name, [r.x(dtype, (2, 6, 12, 36))], block_size=block) for block in (2, 3)]


@each_type("TILE")
def _(r, dtype, name):
    return r.op(name, [r.x(dtype, (2, 3, 4)), const([2, 1, 3])])


@each_type("BROADCAST_TO")
def _(r, dtype, name):
    return r.op(name, [r.x(dtype, (3, 1, 4)), const([2, 3, 5, 4])])


@each_type("FILL")
def _(r, dtype, name):
    value = r.x(dtype, ())
    return r.op(name, [r.parameter([3, 4]), value], r.specs[value].like())


@each_type("PADV2")
def _(r, dtype, name):
    spec, paddings = r.spec(dtype, (2, 3, 4)), const([[1, 0], [0, 2], [4, 4]])
    return [
        r.op(name, [r.given(spec), paddings, *fill])
        for fill in ([r.constant(spec.like())], [r.given(spec.like(shape=(1,)))], [])
    ]


@each_type("MIRROR_PAD", core=("float32",))
def _(r, dtype, name):
    x = r.x(dtype, (2, 4, 5))
    return [r.op(name, [x, const([[0, 0], [3, 1], [0, 2 + 3 * mode]])], mode=mode) for mode in (0, 1)]


@each_type("RANGE")
def _(r, dtype, name):
    table = [(2, 11, 3), (5, -4, -2), *([(0.1, 2.0, 0.3)] if dtype == "float32" else [])]
    return [r.op(name, [r.parameter(number, dtype) for number in numbers]) for numbers in table]


@each_type("ZEROS_LIKE", "RANK")
def _(r, dtype, name):
    return r.op(name, [r.x(dtype, (2, 3))], Tensor("int32" if name == "RANK" else dtype))


@each_type("GATHER", core=("float32",))
def _(r, dtype, name):
    x, table = r.x(dtype, (3, 4, 5, 8)), [((2, 3), 0, 0, "int32"), ((), -1, 0, "int64"), ((3, 6), 2, 1, "int32")]
    return [
        r.op(name, [x, r.parameter(r.random.integers(0, 3, shape), kind)], axis=axis, batch_dims=shared)
        for shape, axis, shared, kind in table
    ]


@each_type("EMBEDDING_LOOKUP")
def _(r, dtype, name):
    table = r.constant(r.spec(dtype, (9, 2, 4)))
    return r.op(name, [r.parameter([8, 0, 3, 3]), table], table.like())


@each_type("SELECT", "SELECT_V2")
def _(r, dtype, name):
    spec = r.spec(dtype, (3, 4, 5))
    shapes = [((3, 4, 5), spec.shape), ((3,), spec.shape) if name == "SELECT" else ((4, 1), (5,))]
    return [r.op(name, [r.x("bool", a), r.given(spec), r.given(spec.like(shape=b))], spec.like()) for a, b in shapes]


@case("single-elements", ("float32",))
def _(r, dtype):
    """A selection among them has the shape that the file declares."""
    forms = ((), (), (1,)), ((1,), (1,), ()), ((1,), (), (1, 1))
    return [
        r.op("MIRROR_PAD", [r.x(dtype, ()), r.parameter(np.zeros((0, 2)))]),
        *(
            r.op(name, [r.x("bool", condition), r.x(dtype, values), r.x(dtype, values)], Tensor(dtype, result))
            for name in ("SELECT", "SELECT_V2")
            for condition, values, result in forms
        ),
    ]
