import struct

from cases.base import BYTES, NUMBERS, case, variants
from tools.builder import Tensor

CONVOLUTIONS = {
    "pointwise": {"shape": (2, 9, 7, 24), "outputs": 40, "size": 1, "fused_activation_function": "RELU6"},
    "stem": {
        "shape": (1, 15, 17, 3),
        "outputs": 16,
        "size": 3,
        "stride_h": 2,
        "stride_w": 2,
        "fused_activation_function": "RELU",
    },
    "ragged": {
        "shape": (1, 8, 11, 5),
        "outputs": 7,
        "size": (2, 3),
        "padding": "VALID",
        "stride_w": 3,
        "per_channel": False,
    },
    "dilated": {
        "shape": (1, 10, 9, 8),
        "outputs": 6,
        "size": 3,
        "dilation_h_factor": 2,
        "dilation_w_factor": 3,
        "stride_h": 2,
    },
    "deep": {"shape": (1, 3, 3, 400), "outputs": 20, "size": 3, "fused_activation_function": "RELU_N1_TO_1"},
    "wide": {"shape": (1, 19, 15, 48), "outputs": 136, "size": 3},
    "grouped": {"shape": (2, 6, 5, 12), "outputs": 18, "size": 3, "groups": 3},
    "strided-pointwise": {"shape": (1, 7, 7, 16), "outputs": 1, "size": 1, "stride_h": 2, "stride_w": 2},
    "window-beyond-input": {"shape": (1, 2, 2, 4), "outputs": 4, "size": 5},
    "weights-as-inputs": {"shape": (1, 6, 6, 6), "outputs": 10, "size": 3, "variable": True},
}


@variants("CONV_2D", NUMBERS, CONVOLUTIONS, core=("float32", "uint8"))
def _(r, dtype, shape, outputs, size, groups=1, **options):
    return r.conv(r.x(dtype, shape), outputs, size, shape[3] // groups, **options)


DEPTHWISE = {
    "3x3": {"shape": (2, 9, 7, 32), "fused_activation_function": "RELU6"},
    "5x5-strided": {"shape": (1, 12, 13, 12), "size": 5, "stride_h": 2, "stride_w": 2},
    "multiplier": {
        "shape": (1, 7, 6, 3),
        "depth_multiplier": 4,
        "padding": "VALID",
        "size": (2, 3),
        "per_channel": False,
    },
    "dilated": {"shape": (1, 11, 9, 7), "dilation_h_factor": 2, "dilation_w_factor": 3},
    "long": {"shape": (1, 1, 50, 8), "size": (1, 31)},
    "weights-as-inputs": {"shape": (1, 6, 6, 8), "variable": True},
}


@variants("DEPTHWISE_CONV_2D", NUMBERS, DEPTHWISE, core=("int8",))
def _(r, dtype, shape, **options):
    return r.depthwise(r.x(dtype, shape), shape[3], **options)


@case("DEPTHWISE_CONV_2D-strips", BYTES)
def _(r, dtype):
    x = r.x(dtype, (2, 19, 6, 12))
    return [r.depthwise(x, 12, fused_activation_function="RELU"), r.depthwise(x, 12, stride_h=2, stride_w=2)]


@case("inverted-residual-expansions", BYTES)
def _(r, dtype):
    """Ragged bands and channels, both strides, a stem, and an expansion that something else reads too."""
    relu = {"fused_activation_function": "RELU"}
    x, picture = r.x(dtype, (2, 11, 6, 24)), r.x(dtype, (1, 9, 12, 3))
    wide = r.conv(x, 8, 1, 24)
    return [
        r.depthwise(r.conv(x, 72, 1, 24, **relu), 72, **relu),
        r.depthwise(r.conv(picture, 32, 3, 3), 32, stride_h=2, stride_w=2),
        r.rescaling("ADD", [r.depthwise(wide, 8), wide]),
    ]


DENSE = {
    "vector": {"shape": (1, 300), "weights": (101, 300)},
    "flattened": {
        "shape": (2, 3, 4, 10),
        "weights": (24, 40),
        "bias": False,
        "per_channel": False,
        "fused_activation_function": "RELU",
    },
    "kept": {"shape": (3, 70, 33), "weights": (48, 33), "keep_num_dims": True},
    "weights-as-inputs": {"shape": (5, 18), "weights": (9, 18), "variable": True},
}


@variants("FULLY_CONNECTED", NUMBERS, DENSE, core=("int8",))
def _(r, dtype, shape, weights, **options):
    return r.filtered("FULLY_CONNECTED", r.x(dtype, shape), weights, **options)


@case("FULLY_CONNECTED-to-int16", ("uint8",))
def _(r, dtype):
    return r.filtered("FULLY_CONNECTED", r.x(dtype, (30, 20)), (16, 20), result="int16")


@case("FULLY_CONNECTED-ties", BYTES)
def _(r, dtype):
    """With a ratio of 1/6 as a double, every sixth sum is a tie or next to one."""
    zero = 128 if dtype == "uint8" else 0
    weights = r.constant(Tensor(dtype, (64, 1), 0.25, zero))
    return r.op(
        "FULLY_CONNECTED",
        [r.given(Tensor(dtype, (40, 1), 0.5, zero), [zero + i % 9 - 4 for i in range(40)]), weights, None],
        Tensor(dtype, (), 0.75, zero),
    )


TRANSPOSED = {
    "2x2": {"size": (2, 2), "stride": (2, 2), "same": True, "result": (10, 14)},
    "overlapping": {"size": (4, 3), "stride": (2, 2), "same": True, "result": (10, 14)},
    "valid": {"size": (3, 5), "stride": (1, 3), "same": False, "result": (7, 23)},
}


@variants("Convolution2DTransposeBias", ("float32",), TRANSPOSED)
def _(r, dtype, size, stride, same, result):
    inputs = [r.x(dtype, (1, 5, 7, 6)), r.constant(Tensor(dtype, (3, *size, 6))), r.constant(Tensor(dtype, (3,)))]
    options = struct.pack("<3i", 1 if same else 2, stride[1], stride[0])
    return r.op("Convolution2DTransposeBias", inputs, Tensor(dtype, (1, *result, 3)), custom=options)


@case("TRANSPOSE_CONV-stride-beyond-output", ("float32", "uint8"))
def _(r, dtype):
    options = {"output_shape": [2, 3, 4, 5], "stride_h": 7, "stride_w": 100, "padding": "SAME"}
    return r.filtered("TRANSPOSE_CONV", r.x(dtype, (2, 1, 1, 6)), (5, 6, 3, 6), **options)


@variants(
    "TRANSPOSE_CONV",
    NUMBERS,
    TRANSPOSED | {"odd": {"size": (3, 3), "stride": (2, 2), "same": True, "result": (9, 13)}},
    core=("uint8",),
)
def _(r, dtype, size, stride, same, result):
    options = {"stride_h": stride[0], "stride_w": stride[1], "padding": "SAME" if same else "VALID", "bias": same}
    options["fused_activation_function"] = "RELU" if size == (2, 2) else "NONE"
    return r.filtered(
        "TRANSPOSE_CONV", r.x(dtype, (2, 5, 7, 6)), (4, *size, 6), output_shape=(2, *result, 4), **options
    )
