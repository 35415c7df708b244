from cases.base import MOVABLE, NUMBERS, case, variants
from tflrun.ops.shape.movement import ANY_TYPE
from tools.builder import Tensor, const


@case("reshaping", ANY_TYPE)
def _(r, dtype):
    x = r.x(dtype, (2, 1, 3, 1, 4))
    return [
        r.op("RESHAPE", [x, const([4, -1])]),
        r.op("RESHAPE", [x], new_shape=[3, 8]),
        r.op("SQUEEZE", [x]),
        r.op("SQUEEZE", [x], squeeze_dims=[-2]),
        r.op("EXPAND_DIMS", [x, const(-1)]),
        r.op("SHAPE", [x], Tensor("int64"), out_type="int64"),
    ]


def sliced(r, x, begin, end, strides, **masks):
    return r.op("STRIDED_SLICE", [x, const(begin), const(end), const(strides)], **masks)


@case("STRIDED_SLICE", ANY_TYPE, core=("uint8",))
def _(r, dtype):
    x = r.x(dtype, (4, 6, 5, 8))
    return [
        sliced(r, x, [1, 0, -4, 4], [3, 99, -1, 8], [1, 2, 1, 1]),
        sliced(r, x, [-1, 5, 0, 0], [-99, 0, 0, 0], [-2, -1, 3, -1], begin_mask=8, end_mask=12),
    ]


@case("STRIDED_SLICE-masks", ("float32",))
def _(r, dtype):
    x = r.x(dtype, (4, 6, 5, 8))
    return [
        sliced(r, x, [-1, 2], [0, 3], [1, 1], shrink_axis_mask=3),
        sliced(r, x, [1, 0, 2], [3, 0, 7], [1, 1, 2], ellipsis_mask=2),
        sliced(r, x, [0, 0, 0, 3], [0, 0, 0, 4], [1, 1, 1, 1], new_axis_mask=5, ellipsis_mask=2, shrink_axis_mask=8),
        sliced(r, x, [1, 2, 0, 3], [2, 3, 4, 2], [1, 1, 1, 1], offset=True),
        sliced(r, x, [3], [1], [1]),
        sliced(r, sliced(r, x, [0, 1], [4, 6], [2, 1]), [0, 4, 1], [2, 0, 4], [1, -2, 1]),
    ]


@case("PAD", MOVABLE, core=("int8",))
def _(r, dtype):
    x = r.x(dtype, (2, 3, 4, 8))
    paddings = [const([[0, 0], [1, 2], [3, 0], [0, 0]]), const([[1, 0], [0, 0], [0, 1], [4, 4]], "int64")]
    return [*(r.op("PAD", [x, p]) for p in paddings), r.op("PAD", [r.x(dtype, (5,)), const([[1, 2]])])]


@case("CONCATENATION", (*MOVABLE, "uint32"), core=("float32",))
def _(r, dtype):
    spec = r.spec(dtype)
    a, b, c, empty = (r.given(spec.like(shape=shape)) for shape in ((2, 3, 4), (2, 3, 5), (1, 3, 4), (2, 3, 0)))
    return [r.op("CONCATENATION", [a, empty, b, a], axis=-1), r.op("CONCATENATION", [c, a], axis=0)]


@case("CONCATENATION-requantizing", ("uint8",))
def _(r, dtype):
    return r.rescaling("CONCATENATION", [r.x(dtype, (16, 16), range(256)) for _ in range(3)], 0.04, axis=1)


@case("PACK", (*NUMBERS, "uint32", "int16", "int32", "int64"))
def _(r, dtype):
    spec = r.spec(dtype, (3, 4))
    xs = [r.given(spec), r.given(spec), r.constant(spec)]
    return [r.op("PACK", xs, values_count=3, axis=axis) for axis in (0, -1)]


@case("UNPACK", (*NUMBERS, "float16", "int16", "int32", "bool"))
def _(r, dtype):
    x = r.x(dtype, (2, 3, 4))
    return r.op("UNPACK", [x], [r.specs[x].like()] * 3, num=3, axis=-2)


@case("GATHER_ND", MOVABLE, core=("int8",))
def _(r, dtype):
    x = r.x(dtype, (4, 5, 8))
    indices = [
        r.parameter(r.random.integers(0, 4, shape), kind)
        for shape, kind in (((3, 2, 2), "int32"), ((7, 3), "int64"), ((1,), "int16"))
    ]
    return [r.op("GATHER_ND", [x, i]) for i in indices]


RUNTIME = {
    "RESHAPE": {"name": "RESHAPE", "values": [[-1, 6]]},
    "PAD": {"name": "PAD", "values": [[[0, 1], [2, 0], [0, 0]]]},
    "STRIDED_SLICE": {"name": "STRIDED_SLICE", "values": [[0, 1, 3], [2, 3, 0], [1, 1, -1]]},
    "MEAN": {"name": "MEAN", "values": [[0, 2]]},
}


@variants("parameters-as-inputs", ("float32",), RUNTIME)
def _(r, dtype, name, values):
    return r.op(name, [r.x(dtype, (2, 3, 4)), *map(r.parameter, values)])
