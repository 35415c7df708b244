"""Small graphs in which passes and fusion have work to do."""

from cases.base import NUMBERS, case, variants
from cases.spatial import split
from tools.builder import Tensor, const


@case("inverted-residuals", NUMBERS, core=NUMBERS)
def _(r, dtype):
    x = r.conv(r.x(dtype, (1, 18, 18, 3)), 8, 3, 3, stride_h=2, stride_w=2)
    for _ in range(2):
        wide = r.depthwise(
            r.conv(x, 48, 1, 8, fused_activation_function="RELU6"), 48, fused_activation_function="RELU6"
        )
        x = r.rescaling("ADD", [r.conv(wide, 8, 1, 48), x], 0.2)
    return x


@case("squeeze-and-excite", NUMBERS, core=("float32",))
def _(r, dtype):
    x = r.rescaling("HARD_SWISH", [r.depthwise(r.x(dtype, (1, 8, 8, 16)), 16)])
    gate = r.logistic(r.conv(r.conv(r.rescaling("MEAN", [x, const([1, 2])], keep_dims=True), 4, 1, 16), 16, 1, 4))
    return r.conv(r.rescaling("MUL", [x, gate]), 12, 1, 16)


@case("pooled-shortcut", NUMBERS, core=("float32",))
def _(r, dtype):
    x = r.x(dtype, (1, 10, 10, 12))
    padded = r.op("PAD", [x, const([[0, 0], [0, 2], [1, 1], [0, 0]])])
    main = r.conv(r.depthwise(padded, 12, stride_h=2, stride_w=2, padding="VALID"), 16, 1, 12)
    pooled = r.op("MAX_POOL_2D", [x], filter_height=2, filter_width=2, stride_h=2, stride_w=2)
    return r.rescaling("RELU", [r.rescaling("ADD", [r.op("PAD", [pooled, const([[0, 0]] * 3 + [[0, 4]])]), main])])


@case("conv-split-conv", NUMBERS, core=("uint8",))
def conv_split_conv(r, dtype):
    return [r.conv(piece, 8, 3, 12) for piece in split(r, r.conv(r.x(dtype, (1, 6, 6, 4)), 24, 3, 4), 2, 3)]


@case("dense-block", ("float32", "uint8"), core=("float32",))
def dense_block(r, dtype):
    """Each tensor is read by a convolution and also lives inside the next concatenation."""
    x = r.conv(r.x(dtype, (1, 5, 5, 4)), 8, 3, 4)
    for channels in (8, 12):
        x = r.op("CONCATENATION", [x, r.conv(x, 4, 3, channels)], axis=3)
    return r.conv(x, 4, 1, 16)


@case("heads", ("float32",))
def _(r, dtype):
    x = r.x(dtype, (1, 4, 4, 8))
    parts = [r.op("RESHAPE", [r.conv(x, n, 1, 8), const([1, -1, 3])]) for n in (6, 9)]
    joined = r.op("CONCATENATION", parts, axis=1)
    return [joined, r.logistic(joined), parts[0], x]


@case("segmentation-head", NUMBERS, core=("uint8",))
def segmentation_head(r, dtype):
    x = r.op("RESIZE_BILINEAR", [r.x(dtype, (1, 9, 9, 21)), const([65, 65])], align_corners=True)
    return r.op("ARG_MAX", [x, const(3)], Tensor("int64"), output_type="int64")


@case("feature-pyramid", NUMBERS)
def _(r, dtype):
    coarse, fine = r.x(dtype, (1, 4, 4, 8)), r.x(dtype, (1, 8, 8, 6))
    up = [r.op(name, [coarse, const([8, 8])]) for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")]
    return [r.rescaling("ADD", [up[0], r.conv(fine, 8, 1, 6)]), r.conv(up[1], 4, 1, 8)]


@case("views-of-views", ("float32", "int8"))
def _(r, dtype):
    a, b = split(r, r.rescaling("RELU", [r.x(dtype, (2, 6, 10))]), 2, 2)
    flat = r.op("RESHAPE", [a, const([4, 15])])
    c, d, e = split(r, flat, 3, 1)
    return [
        r.op("CONCATENATION", [e, c, e], axis=0),
        r.rescaling("MUL", [d, d]),
        r.op("CONCATENATION", [b, a], axis=2),
        flat,
    ]


def atrous(
    r, dtype, depthwise=True, paddings=((2, 3), (2, 3)), crops=((0, 1), (0, 1)), back=(2, 2), tap=None, **options
):
    x = r.op("SPACE_TO_BATCH_ND", [r.x(dtype, (1, 9, 9, 8)), const([2, 2]), const(paddings)])
    options = {"padding": "VALID", **options}
    y = r.depthwise(x, 8, **options) if depthwise else r.conv(x, 4, 3, 8, **options)
    return [r.op("BATCH_TO_SPACE_ND", [y, const(back), const(crops)]), *{"before": [x], "after": [y], None: []}[tap]]


MERGED = {
    "depthwise": {},
    "plain": {"depthwise": False, "fused_activation_function": "RELU"},
    "other-crops": {"crops": ((3, 0), (1, 4))},
    "padded-and-dilated": {"padding": "SAME", "dilation_w_factor": 2, "paddings": ((0, 1), (1, 0))},
}
NEAR_MISSES = {
    "other-block": {"back": (1, 4)},
    "strided": {"stride_h": 2},
    "read-before": {"tap": "before"},
    "read-after": {"tap": "after"},
}
variants("atrous", ("float32", "int8"), MERGED | NEAR_MISSES)(atrous)


@variants("atrous-1d", ("float32", "uint8"), {"height": {"axis": 2}, "width": {"axis": 1}})
def _(r, dtype, axis):
    x = r.op("SPACE_TO_BATCH_ND", [r.x(dtype, (1, 10, 8)), const([3]), const([[3, 5]])])
    y = r.conv(r.op("EXPAND_DIMS", [x, const(axis)]), 4, (1, 3) if axis == 1 else (3, 1), 8, padding="VALID")
    return r.op("BATCH_TO_SPACE_ND", [r.op("SQUEEZE", [y], squeeze_dims=[axis]), const([3]), const([[0, 2]])])


@case("atrous-computed-paddings", ("float32",))
def atrous_computed(r, dtype):
    """As converters write it for an input whose size is open."""
    x, block, zero = r.x(dtype, (1, 9, 8, 4)), const([2, 2]), const([0, 0])
    size = r.op(
        "STRIDED_SLICE", [r.op("SHAPE", [x], Tensor("int32"), out_type="int32"), const([1]), const([3]), const([1])]
    )
    extra = r.op("FLOOR_MOD", [r.op("SUB", [block, r.op("FLOOR_MOD", [size, block])]), block])
    crops = r.op("PACK", [zero, extra], values_count=2, axis=1)
    y = r.depthwise(r.op("SPACE_TO_BATCH_ND", [x, block, r.op("ADD", [crops, const(2)])]), 4, padding="VALID")
    return r.op("BATCH_TO_SPACE_ND", [y, block, crops])


@case("size-from-arithmetic", ("float32",))
def _(r, dtype):
    return r.op("RESIZE_BILINEAR", [r.x(dtype, (1, 4, 4, 3)), r.op("MUL", [r.parameter([3, 2]), const(2)])])


@case("size-from-data", ("float32",))
def size_from_data(r, dtype):
    x = r.x(dtype, (1, 8, 8, 3))
    peak = r.op("ARG_MAX", [r.op("RESHAPE", [x, const([2, 96])]), const(1)], Tensor("int32"), output_type="int32")
    return r.op("RESIZE_NEAREST_NEIGHBOR", [x, r.op("ADD", [peak, const(1)])])


@case("PAD-with-a-value-then-CONV_2D", ("float32",))
def _(r, dtype):
    padded = r.op("PAD", [r.x(dtype, (1, 4, 4, 3)), const([[0, 0], [1, 1], [2, 0], [0, 0]]), const(7, dtype)])
    return r.conv(padded, 4, 3, 3, padding="VALID")


@case("size-from-one-of-several-outputs", ("float32",), core=("float32",))
def _(r, dtype):
    """The other outputs are data, another size, and unused."""
    size, data, later, _ = split(r, r.parameter([3, 5, 7, 8, 1, 2, 0, 0]), 4, 0)
    y = r.op("RESIZE_BILINEAR", [r.x(dtype, (1, 2, 2, 3)), size])
    return [r.op("RESIZE_NEAREST_NEIGHBOR", [y, r.op("ADD", [later, size])]), r.op("MUL", [data, data]), data]


def _same_conv(r, x, outputs, inputs, size=3):
    return r.conv(x, outputs, size, inputs, padding="SAME")


def _silu(r, x):
    return r.op("MUL", [x, r.logistic(x)])


@variants("dense-blocks", ("float32",), {"appending": {"order": 1}, "prepending": {"order": -1}})
def dense_blocks(r, dtype, order):
    x = _same_conv(r, r.x(dtype, (1, 9, 7, 3)), 8, 3)
    for _ in range(2):
        parts = [x]
        for outputs in (4, 4, 4, 8):
            joined = r.op("CONCATENATION", parts[::order], axis=3) if len(parts) > 1 else x
            y = _same_conv(r, joined, outputs, 4 + 4 * len(parts))
            parts.append(r.op("LEAKY_RELU", [y], alpha=0.2))
        x = r.op("ADD", [r.op("MUL", [y, const(0.2, dtype)]), x])
    return x


@variants("split-and-rejoined", ("float32",), {"in-order": {"order": 1}, "swapped": {"order": -1}})
def split_and_rejoined(r, dtype, order):
    x = _silu(r, _same_conv(r, r.x(dtype, (1, 9, 7, 3)), 16, 3))
    halves = [r.op("SLICE", [x, const([0, 0, 0, first]), const([1, 9, 7, 8])]) for first in (0, 8)]
    y = r.op("ADD", [halves[1], _silu(r, _same_conv(r, halves[1], 8, 8))])
    return _same_conv(r, r.op("CONCATENATION", [*halves[::order], y], axis=3), 4, 24, 1)


@case("activations-between-transposes", ("float32",))
def activations_between_transposes(r, dtype):
    x = r.x(dtype, (1, 1, 40, 8))
    for inputs in (8, 12):
        x = r.op("GELU", [r.op("TRANSPOSE", [_same_conv(r, x, 12, inputs, (1, 3)), const([0, 3, 1, 2])])])
        x = r.op("TRANSPOSE", [x, const([0, 2, 3, 1])])
    return r.op("ADD", [x, r.constant(r.spec(dtype, (40, 12)))])


@case("class-token-and-positions", ("float32",))
def class_token_and_positions(r, dtype):
    patches = r.conv(r.x(dtype, (1, 12, 12, 3)), 16, 4, 3, padding="VALID", stride_h=4, stride_w=4)
    tokens = [r.constant(r.spec(dtype, (1, 1, 16))), r.op("RESHAPE", [patches, const([1, 9, 16])])]
    return r.op("ADD", [r.op("CONCATENATION", tokens, axis=1), r.constant(r.spec(dtype, (1, 10, 16)))])
