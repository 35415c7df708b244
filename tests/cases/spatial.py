from cases.base import BYTES, NUMBERS, case, variants
from tflrun.ops.shape.movement import ANY_TYPE
from tools.builder import Tensor, const

SPLITTABLE = (*NUMBERS, "int16", "int32", "int64")
RULES = {"plain": {}, "corners": {"align_corners": True}, "centres": {"half_pixel_centers": True}}


@case("SPACE_TO_BATCH_ND", ANY_TYPE, core=("uint8", "float32"))
def _(r, dtype):
    table = [
        ((2, 6, 8, 3), [2, 2], [[2, 2], [2, 2]]),
        ((1, 5, 7, 16), [3, 2], [[0, 1], [3, 0]]),
        ((2, 10, 21), [4], [[1, 1]]),
    ]
    return [
        r.op("SPACE_TO_BATCH_ND", [r.x(dtype, shape), const(block), const(paddings)])
        for shape, block, paddings in table
    ]


@case("BATCH_TO_SPACE_ND", ANY_TYPE, core=("uint8", "int64"))
def _(r, dtype):
    table = [
        ((8, 3, 4, 3), [2, 2], [[0, 0], [0, 0]]),
        ((6, 4, 5, 16), [3, 2], [[2, 1], [3, 0]]),
        ((8, 5, 21), [4], [[1, 2]]),
    ]
    return [r.op("BATCH_TO_SPACE_ND", [r.x(dtype, shape), const(block), const(crops)]) for shape, block, crops in table]


def split(r, x, count, axis):
    return r.op(
        "SPLIT", [axis if isinstance(axis, Tensor) else const(axis), x], [r.specs[x].like()] * count, num_splits=count
    )


@case("SPLIT", SPLITTABLE)
def _(r, dtype):
    return (
        split(r, r.x(dtype, (2, 3, 12)), 3, -1)
        + split(r, r.x(dtype, (6,)), 2, 0)
        + split(r, r.x(dtype, (1, 2, 1, 2, 4, 1, 3)), 2, 4)
    )


@case("SPLIT-many", ("int8",))
def _(r, dtype):
    return split(r, r.x(dtype, (3, 140, 2)), 70, 1)


@case("SPLIT_V", SPLITTABLE)
def _(r, dtype):
    x = r.x(dtype, (4, 10, 3))
    table = [(const([2, -1, 0, 5]), -2), (const([1, 3], "int64"), 0)]
    return [
        y
        for sizes, axis in table
        for y in r.op(
            "SPLIT_V", [x, sizes, const(axis)], [r.specs[x].like()] * sizes.shape[0], num_splits=sizes.shape[0]
        )
    ]


@case("spatial-empty", ("float32",))
def _(r, dtype):
    block = const([2, 2])
    return [
        *split(r, r.x(dtype, (0, 4)), 2, 1),
        r.op("SPACE_TO_BATCH_ND", [r.x(dtype, (0, 4, 4, 2)), block, const([[0, 0], [0, 0]])]),
        r.op("SPACE_TO_BATCH_ND", [r.x(dtype, (1, 0, 4, 2)), block, const([[1, 1], [0, 0]])]),
        r.op("BATCH_TO_SPACE_ND", [r.x(dtype, (4, 1, 4, 2)), block, const([[1, 1], [0, 0]])]),
        r.op("RESIZE_BILINEAR", [r.x(dtype, (0, 4, 4, 2)), const([3, 3])]),
    ]


RESIZES = [
    ((2, 5, 7, 8), [13, 17]),
    ((1, 12, 10, 3), [24, 20]),
    ((1, 20, 31, 21), [7, 12]),
    ((1, 1, 1, 4), [3, 2]),
    ((1, 3, 4, 1), [1, 1]),
]


@variants("RESIZE_BILINEAR", (*NUMBERS, "int16"), RULES, core=("uint8", "int16"))
def _(r, dtype, **rule):
    return [r.op("RESIZE_BILINEAR", [r.x(dtype, shape), const(size)], **rule) for shape, size in RESIZES]


@variants("RESIZE_BILINEAR-whole-ratios", ("uint8",), RULES, core=("uint8",))
def _(r, dtype, **rule):
    table = [((2, 19, 6, 3), 2), ((1, 9, 5, 16), 2), ((1, 5, 3, 4), 4), ((1, 2, 4, 21), 8)]
    inset = "align_corners" in rule
    sizes = [[(n - inset) * ratio + inset for n in shape[1:3]] for shape, ratio in table]
    return [r.op("RESIZE_BILINEAR", [r.x(dtype, shape), const(size)], **rule) for (shape, _), size in zip(table, sizes)]


@case("RESIZE_BILINEAR-large", NUMBERS, core=NUMBERS)
def _(r, dtype):
    return r.op("RESIZE_BILINEAR", [r.x(dtype, (2, 150, 200, 3)), const([411, 500])], half_pixel_centers=True)


@case("RESIZE_BILINEAR-roundings", ("uint8",), core=("uint8",))
def _(r, dtype):
    """Enough pixels for a fused multiply-add or another order of the sum to show."""
    return r.op("RESIZE_BILINEAR", [r.x(dtype, (1, 30, 35, 16)), const([100, 84])], half_pixel_centers=True)


@variants("RESIZE_NEAREST_NEIGHBOR", ("float32", "uint8"), RULES | {"both": RULES["corners"] | RULES["centres"]})
def nearest(r, dtype, **rule):
    return [r.op("RESIZE_NEAREST_NEIGHBOR", [r.x(dtype, shape), const(size)], **rule) for shape, size in RESIZES]


case("RESIZE_NEAREST_NEIGHBOR", ("int8", "int16", "uint16", "int32", "uint32", "float16", "bool"), core=("int16",))(
    nearest
)


@case("spatial-parameters-as-inputs", ("float32", *BYTES))
def _(r, dtype):
    x, block, margins = r.x(dtype, (1, 4, 6, 4)), r.parameter([2, 3]), r.parameter([[1, 1], [0, 3]])
    x = r.op("RESIZE_NEAREST_NEIGHBOR", [r.op("SPACE_TO_BATCH_ND", [x, block, margins]), r.parameter([4, 5])])
    x = r.op("RESIZE_BILINEAR", [r.op("BATCH_TO_SPACE_ND", [x, block, margins]), r.parameter([5, 9])])
    like = r.specs[x].like()
    a, b = r.op("SPLIT", [r.parameter(-1), x], [like] * 2, num_splits=2)
    return [a, *r.op("SPLIT_V", [b, r.parameter([-1, 2]), r.parameter(1)], [like] * 2, num_splits=2)]
