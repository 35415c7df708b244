"""Layers whose weights have another type than their input, are stored in special ways, or come at run time."""

from dataclasses import replace

import numpy as np

from cases.base import BYTES, NUMBERS, case, variants
from cases.conv import CONVOLUTIONS, DENSE, DEPTHWISE, TRANSPOSED
from tools.builder import Tensor, const, schema

LIMITS = {"int2": 1, "int4": 7, "int8": 127, "uint8": 127, "int16": 32767}
OPTIMISED = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"


def weights_of(r, kind, shape, depth, axis=0, per_channel=True):
    """Real values of about 1 / sqrt(depth)."""
    most = LIMITS[kind]
    data = r.random.integers(-most - (most < 127), most, shape, endpoint=True)
    scale = r.random.uniform(0.5, 1.5, shape[axis] if per_channel else 1) / most / np.sqrt(depth)
    return Tensor(kind, shape, scale, axis=axis, data=data.astype("int16" if kind == "int16" else "int8"))


def as_input(r, spec):
    return r.given(replace(spec, data=None), spec.data)


def activations(r, dtype, shape):
    """Float samples differ in range and centre."""
    if dtype != "float32":
        return r.x(dtype, shape)
    each = (shape[0], *[1] * (len(shape) - 1))
    return r.x(dtype, shape, (r.data(dtype, shape) + r.random.normal(0, 2, each)) * r.random.uniform(0.5, 2, each))


def layer(r, name, x, shape, kind="int8", per_channel=True, bias="int64", variable=False, weights=None, **options):
    """`bias` is its type for an int16 input."""
    dtype, axis, spec = r.dtype(x), 3 if name == "DEPTHWISE_CONV_2D" else 0, r.specs[x]
    weights = weights or weights_of(r, kind, shape, np.prod(shape) // shape[axis], axis, per_channel)
    offsets = r.constant(Tensor("float32", (shape[axis],)))
    if dtype != "float32":
        offsets = r.constant(Tensor(bias if dtype == "int16" and bias else "int32", offsets.shape))
        offsets = replace(offsets, scale=np.float32(weights.scale) * np.float32(spec.scale), data=offsets.data // 40)
    if variable:
        weights, offsets = as_input(r, weights), as_input(r, offsets)
    if name != "FULLY_CONNECTED":
        options = {"stride_h": 1, "stride_w": 1, **options}
    inputs = [x, weights, offsets if bias else None]
    if name == "TRANSPOSE_CONV":
        inputs = [const(options.pop("output_shape")), weights, x, *[offsets] * bool(bias)]
    return r.op(name, inputs, r.spec(dtype, scale=0.05), **options)


def conv(r, dtype, shape, outputs, size, groups=1, **options):
    filters = (outputs, *np.broadcast_to(size, 2).tolist(), shape[3] // groups)
    return layer(r, "CONV_2D", activations(r, dtype, shape), filters, **options)


def depthwise(r, dtype, shape, size=3, depth_multiplier=1, **options):
    filters = (1, *np.broadcast_to(size, 2).tolist(), shape[3] * depth_multiplier)
    if dtype == "float32":
        options["per_channel"] = True
    x = activations(r, dtype, shape)
    return layer(r, "DEPTHWISE_CONV_2D", x, filters, depth_multiplier=depth_multiplier, **options)


def dense(r, dtype, shape, weights, **options):
    return layer(r, "FULLY_CONNECTED", activations(r, dtype, shape), weights, **options)


def transposed(r, dtype, size, stride, same, result, **options):
    options |= {"stride_h": stride[0], "stride_w": stride[1], "padding": "SAME" if same else "VALID"}
    x = activations(r, dtype, (2, 5, 7, 6))
    return layer(r, "TRANSPOSE_CONV", x, (4, *size, 6), output_shape=(2, *result, 4), **options)


for name, table, function in [
    ("CONV_2D", CONVOLUTIONS, conv),
    ("DEPTHWISE_CONV_2D", DEPTHWISE, depthwise),
    ("FULLY_CONNECTED", DENSE, dense),
    ("TRANSPOSE_CONV", TRANSPOSED | {"weights-as-inputs": TRANSPOSED["overlapping"] | {"variable": True}}, transposed),
]:
    variants(f"{name}-int8-weights", ("float32", "int16"), table)(function)


@case("CONV_2D-hybrid-symmetric", ("float32",))
def _(r, dtype):
    forms = [CONVOLUTIONS["stem"], CONVOLUTIONS["dilated"], {"shape": (2, 24, 24, 8), "outputs": 8, "size": 3}]
    equal = replace(weights_of(r, "int8", (4, 1, 1, 8), 8), scale=[0.01] * 4)
    return [
        *(conv(r, dtype, per_channel=False, **form) for form in forms),
        conv(r, dtype, (2, 3, 3, 8), 4, 1, weights=equal),
        conv(r, dtype, (2, 3, 3, 8), 4, 3, kind="uint8", per_channel=False),
    ]


@case("FULLY_CONNECTED-hybrid-asymmetric", ("float32",))
def _(r, dtype):
    forms = [*DENSE.values(), {"shape": (2, 4096), "weights": (8, 4096), "kind": "uint8", "per_channel": False}]
    return [dense(r, dtype, asymmetric_quantize_inputs=True, **form) for form in forms]


@case("FULLY_CONNECTED-many-rows", ("float32", "int8"), core=("float32",))
def _(r, dtype):
    """As in a transformer, with ragged ends. A CPU has a kernel for this, which takes bytes four at a time."""
    asymmetric = dense(r, dtype, (61, 128), (72, 128), asymmetric_quantize_inputs=dtype == "float32")
    return [asymmetric, dense(r, dtype, (61, 64), (70, 64), kind="int4")]


@case("FULLY_CONNECTED-hybrid-activations", ("float32",))
def _(r, dtype):
    names = ("RELU6", "RELU_N1_TO_1", "TANH", "SIGN_BIT")
    return [dense(r, dtype, (3, 20), (12, 20), fused_activation_function=name) for name in names]


@variants("FULLY_CONNECTED-hybrid-edges", ("float32",), {"symmetric": {}, "asymmetric": {"asymmetric": True}})
def _(r, dtype, asymmetric=False):
    """Ties, rows of one sign, of zeros, and with opposite extremes, through weights that show each element."""
    halves = np.arange(-15, 15) * 7.5
    rows = [[-127, *halves, 127], [-128, *halves, 127], [0, *halves + 124, 255], [-255, *halves - 124, 0], [0] * 32]
    rows += [[3] * 32, [127, -127, *[0.49999997, -0.49999997] * 15]]
    rows += [np.linspace(-extent, extent, 32) for extent in r.random.uniform(0.1, 9, 40)]
    identity = Tensor("int8", (32, 32), 0.5, data=np.eye(32, dtype="int8"))
    x = r.x(dtype, (len(rows), 32), rows)
    return r.op("FULLY_CONNECTED", [x, identity, None], asymmetric_quantize_inputs=asymmetric)


@case("hybrid-infinity", ("float32",))
def _(r, dtype):
    data = r.data(dtype, (4, 1, 1, 8))
    data[0, 0, 0, 3], data[1, 0, 0, 2], data[2, 0, 0, :2] = np.inf, -np.inf, (np.inf, -np.inf)
    x = r.x(dtype, data.shape, data)
    return [
        *(layer(r, "FULLY_CONNECTED", x, (6, 8), asymmetric_quantize_inputs=flag) for flag in (False, True)),
        *(layer(r, "CONV_2D", x, (6, 1, 1, 8), per_channel=flag) for flag in (False, True)),
    ]


@case("hybrid-between-space-and-batch", ("float32",), core=("float32",))
def _(r, dtype):
    block, margins = const([2, 2]), const([[0, 0], [0, 0]])
    phases = r.op("SPACE_TO_BATCH_ND", [r.x(dtype, (1, 8, 8, 4)), block, margins])
    return r.op("BATCH_TO_SPACE_ND", [layer(r, "CONV_2D", phases, (4, 3, 3, 4)), block, margins])


@case("hybrid-after-depthwise", ("float32",), core=("float32",))
def _(r, dtype):
    return layer(r, "CONV_2D", r.depthwise(r.x(dtype, (1, 9, 7, 8)), 8), (4, 1, 1, 8))


@case("int8-weights-after-pad", ("float32", "int16"))
def _(r, dtype):
    padded = r.op("PAD", [r.x(dtype, (2, 6, 7, 4)), const([[0, 0], [2, 1], [0, 3], [0, 0]])])
    return [layer(r, "CONV_2D", padded, (4, 3, 3, 4), per_channel=flag, stride_h=2) for flag in (False, True)]


@variants("int32-bias", ("int16",), {"declared": {"quantized_bias_type": schema.TensorType.INT32}, "undeclared": {}})
def _(r, dtype, **options):
    return [
        conv(r, dtype, bias="int32", **CONVOLUTIONS["stem"], **options),
        dense(r, dtype, bias="int32", **DENSE["kept"], **options),
        dense(r, dtype, **DENSE["flattened"], **options),
        transposed(r, dtype, bias="int32", **TRANSPOSED["overlapping"], **options),
        transposed(r, dtype, bias=None, **TRANSPOSED["valid"], **options),
    ]


@case("FULLY_CONNECTED-without-depth", ("float32",))
def _(r, dtype):
    return r.op("FULLY_CONNECTED", [r.x(dtype, (2, 3, 0)), r.x(dtype, (4, 0)), r.constant(Tensor(dtype, (4,)))])


@variants("FULLY_CONNECTED-weights-with-zero-point", ("int16",), {kind: {"kind": kind} for kind in ("int8", "int16")})
def _(r, dtype, kind):
    weights = replace(weights_of(r, kind, (8, 64), 64, per_channel=False), zero=LIMITS[kind] // 11)
    x = r.x(dtype, (3, 64))
    return [layer(r, "FULLY_CONNECTED", x, (8, 64), weights=weights, variable=flag) for flag in (False, True)]


@variants("sums-beyond-32-bits", ("int16",), {"planes": {"depth": 900}, "longest": {"depth": 70000}})
def _(r, dtype, depth):
    def large(name, shape, filters, axis=0, **options):
        x = r.x(dtype, shape, r.random.integers(-32768, -30000, shape))
        weights = weights_of(r, "int8", filters, depth**2 * 4, axis)
        weights = replace(weights, data=r.random.integers(110, 128, filters).astype("int8"))
        return layer(r, name, x, filters, weights=weights, **options)

    return [
        large("FULLY_CONNECTED", (3, depth), (8, depth)),
        large("CONV_2D", (1, 2, 2, depth), (4, 1, 1, depth)),
        large("DEPTHWISE_CONV_2D", (1, 30, 31, 4), (1, 30, 30, 4), 3, padding="VALID", depth_multiplier=1),
    ]


@case("FULLY_CONNECTED-wide-ties", ("int16",), core=("int16",))
def _(r, dtype):
    x = r.given(Tensor(dtype, (40, 1), 0.5), np.arange(-20, 20) * 51)
    return r.op("FULLY_CONNECTED", [x, r.constant(Tensor("int8", (64, 1), 0.25)), None], Tensor(dtype, (), 0.75))


@case("FULLY_CONNECTED-int16-weights", ("int16",))
def _(r, dtype):
    return [dense(r, dtype, kind="int16", **DENSE[form]) for form in ("vector", "flattened", "weights-as-inputs")]


@case("packed-weights", ("float32", "int8", "int16"))
def _(r, dtype):
    return [
        *(conv(r, dtype, kind="int4", **CONVOLUTIONS[form]) for form in ("stem", "ragged")),
        *(dense(r, dtype, kind=kind, **DENSE["kept"]) for kind in ("int4", "int2")),
        *([depthwise(r, dtype, (1, 5, 5, 7), kind="int4")] if dtype == "int8" else []),
    ]


def blockwise(r, kind, shape, block):
    scales = r.random.uniform(0.01, 0.05, (shape[0], shape[1] // block))
    return replace(weights_of(r, kind, shape, 1), scale=scales, block=block)


@case("FULLY_CONNECTED-blockwise", ("float32",), core=("float32",))
def _(r, dtype):
    r.resolver = OPTIMISED
    forms = [
        ((1, 128), (40, 128), 32, {"fused_activation_function": "RELU"}),
        ((3, 7, 192), (10, 192), 64, {"bias": False}),
    ]
    return [
        layer(
            r, "FULLY_CONNECTED", activations(r, dtype, x), shape, weights=blockwise(r, "int4", shape, block), **options
        )
        for x, shape, block, options in forms
    ]


@case("FULLY_CONNECTED-blockwise-rows", ("float32",), core=("float32",))
def _(r, dtype):
    """Enough rows for a CPU's vectors, and ragged on both sides."""
    r.resolver = OPTIMISED
    x, weights = activations(r, dtype, (2, 35, 192)), blockwise(r, "int4", (37, 192), 32)
    return layer(r, "FULLY_CONNECTED", x, (37, 192), weights=weights, keep_num_dims=True)


@case("FULLY_CONNECTED-blockwise-deep", ("float32",))
def _(r, dtype):
    """Several tiles each way, a reduction that ends within a chunk, and blocks longer than a step of the product."""
    r.resolver, x = OPTIMISED, activations(r, dtype, (150, 672))
    return [
        layer(r, "FULLY_CONNECTED", x, (units, 672), weights=blockwise(r, "int4", (units, 672), block))
        for units, block in ((136, 32), (70, 96))
    ]


def sparse(r, spec, block):
    """A matrix of which two thirds of the runs of `block` elements are left out."""
    runs = spec.data.reshape(spec.shape[0], -1, block)
    kept = r.random.random(runs.shape[:2]) < 1 / 3
    index = r.tensor(replace(spec, data=runs[kept]))
    levels = [schema.DimensionMetadataT() for _ in range(2 + (block > 1))]
    levels[0].denseSize, levels[-1].denseSize = spec.shape[0], block * (block > 1)
    levels[1].format = schema.DimensionType.SPARSE_CSR
    for field, values in {"arraySegments": [0, *kept.sum(axis=1).cumsum()], "arrayIndices": kept.nonzero()[1]}.items():
        setattr(levels[1], field, schema.Int32VectorT(np.array(values, "int32")))
        setattr(levels[1], field + "Type", schema.SparseIndexVector.Int32Vector)
    r._tensors[index].sparsity = schema.SparsityParametersT(list(range(len(levels))), [1] * (block > 1), levels)
    return index


@case("FULLY_CONNECTED-sparse", ("float32", "int8"))
def _(r, dtype):
    shape, x = (48, 96), activations(r, dtype, (60, 96))
    forms = [(weights_of(r, "int8", shape, 32, per_channel=flag), 16, flag) for flag in (False, True)]
    if dtype == "float32":
        forms += [(r.constant(Tensor(dtype, shape)), block, False) for block in (1, 4)]
    return [
        r.op("FULLY_CONNECTED", [x, sparse(r, spec, block), None], r.spec(dtype), asymmetric_quantize_inputs=flag)
        for spec, block, flag in forms
    ]


@variants("FULLY_CONNECTED-shuffled", ("uint8",), {"one": {"rows": 1}, "four": {"rows": 4}})
def _(r, dtype, rows):
    x, weights = r.given(Tensor(dtype, (rows, 48), 0.05, 128)), r.constant(Tensor(dtype, (12, 48), 0.002, 128))
    outputs = [Tensor("int16", (), 0.0007), Tensor(dtype, (rows, 48))]
    return r.op("FULLY_CONNECTED", [x, weights, r.constant(Tensor("int32", (12,), 0.0001))], outputs, weights_format=1)


@case("TRANSPOSE_CONV-weights-as-inputs", NUMBERS)
def _(r, dtype):
    options = {"stride_h": 2, "stride_w": 2, "variable": True, "output_shape": (2, 10, 14, 4)}
    return r.filtered("TRANSPOSE_CONV", r.x(dtype, (2, 5, 7, 6)), (4, 3, 4, 6), **options)


@case("CONV_2D-bias-as-input", BYTES)
def _(r, dtype):
    x, weights = r.x(dtype, (1, 9, 9, 16)), r.constant(r.spec(dtype, (24, 3, 3, 16), 0.002, 128 * (dtype == "uint8")))
    bias = r.given(Tensor("int32", (24,), weights.scale * r.specs[x].scale))
    return r.op("CONV_2D", [x, weights, bias], r.spec(dtype, scale=0.1), stride_h=1, stride_w=1)


def pruned(r, shape, axis=0, every=3):
    """Weights of which some channels have the scale 0, whatever they hold."""
    weights = weights_of(r, "int8", shape, np.prod(shape) // shape[axis], axis)
    return replace(weights, scale=weights.scale * (np.arange(shape[axis]) % every > 0))


@variants("pruned-channels", ("float32", "int8", "int16"), {"some": {"every": 3}, "all": {"every": 1}})
def _(r, dtype, every):
    return [
        conv(r, dtype, (2, 5, 4, 8), 8, 3, weights=pruned(r, (8, 3, 3, 8), 0, every)),
        depthwise(r, dtype, (2, 5, 4, 8), weights=pruned(r, (1, 3, 3, 8), 3, every)),
        layer(r, "FULLY_CONNECTED", activations(r, dtype, (3, 20)), (8, 20), weights=pruned(r, (8, 20), 0, every)),
        transposed(r, dtype, weights=pruned(r, (4, 2, 2, 6), 0, every), **TRANSPOSED["2x2"]),
    ]


@case("pruned-channels-of-tables", ("float32",))
def _(r, dtype):
    return [
        r.op("DEQUANTIZE", [as_input(r, pruned(r, (6, 5)))], Tensor(dtype)),
        r.op("EMBEDDING_LOOKUP", [r.parameter([3, 1, 0]), pruned(r, (6, 5))], Tensor(dtype)),
        r.op("BATCH_MATMUL", [activations(r, dtype, (2, 5, 12)), pruned(r, (12, 16), 1)]),
    ]


PRODUCTS = {
    "attention": {"a": (2, 3, 33, 32), "b": (2, 3, 40, 32), "adj_y": True},
    "ragged": {"a": (4, 37, 19), "b": (4, 37, 21), "adj_x": True},
    "broadcast": {"a": (3, 1, 4, 8), "b": (2, 8, 5)},
    "constant": {"a": (2, 5, 12), "b": (12, 16), "known": True},
    "constants": {"a": (3, 20, 24), "b": (3, 24, 10), "known": True},
}


def product(r, dtype, a, b, kind=None, result=None, known=False, **options):
    kind, depth = kind or dtype, a[-2 if options.get("adj_x") else -1]
    right = r.spec(kind, b, 1 / LIMITS[kind] / np.sqrt(depth), 0 if dtype != "int8" else None)
    inputs = [activations(r, dtype, a), r.constant(right) if known else r.given(right)]
    return r.op("BATCH_MATMUL", inputs, r.spec(result or dtype), **options)


variants("BATCH_MATMUL", ("int8", "int16"), PRODUCTS)(product)


@case("BATCH_MATMUL-large", ("int8",), core=("int8",))
def _(r, dtype):
    return [product(r, dtype, (2, 70, 50), (2, 50, 90)), product(r, dtype, (2, 70, 64), (2, 96, 64), adj_y=True)]


@case("BATCH_MATMUL-to-int32", ("int8",))
def _(r, dtype):
    return [product(r, dtype, result="int32", **PRODUCTS[form]) for form in ("ragged", "constant")]


@case("BATCH_MATMUL-int8-weights", ("float32", "int16"))
def _(r, dtype):
    forms = [PRODUCTS[form] for form in ("ragged", "constant", "constants")]
    results = [product(r, dtype, kind="int8", **form) for form in forms]
    if dtype == "float32":
        results += [product(r, dtype, kind="int8", asymmetric_quantize_inputs=True, **form) for form in forms]
    weights = weights_of(r, "int8", (12, 16), 12, axis=1)
    return [*results, r.op("BATCH_MATMUL", [activations(r, dtype, (2, 5, 12)), weights])]


@variants("EMBEDDING_LOOKUP-quantised", ("float32", "float16"), {kind: {"kind": kind} for kind in list(LIMITS)[:4]})
def _(r, dtype, kind):
    tables = [weights_of(r, kind, (9, 2, 6), 1, per_channel=flag) for flag in (False, True)]
    tables += [blockwise(r, kind, (9, 96), 32)] * (kind in ("int2", "int4"))
    indices = r.parameter([8, 0, 3, 3])
    return [r.op("EMBEDDING_LOOKUP", [indices, table], Tensor(dtype)) for table in tables]


VOLUMES = {
    "same": {"size": (3, 3, 3), "fused_activation_function": "RELU"},
    "valid": {"size": (2, 3, 1), "stride": (2, 1, 3), "padding": "VALID", "bias": False},
    "strided": {"size": (3, 4, 2), "stride": (2, 2, 2)},
    "dilated": {"size": (2, 3, 2), "stride": (2, 1, 1), "dilation": (3, 2, 1)},
    "pointwise": {"size": (1, 1, 1), "stride": (3, 1, 1)},
    "weights-as-inputs": {"size": (3, 2, 2), "stride": (2, 1, 2), "dilation": (1, 2, 1), "variable": True},
}


def volume(r, dtype, name, size, stride=(1, 1, 1), dilation=(1, 1, 1), bias=True, variable=False, **options):
    shape, forward = (2, 7, 6, 5, 4), name == "CONV_3D"
    for axis, step, factor in zip("dhw", stride, dilation):
        options |= {f"stride_{axis}": step, f"dilation_{axis}_factor": factor}
    weights = [r.constant(Tensor(dtype, (*size, 4, 6))), r.constant(Tensor(dtype, (6 if forward else 4,)))][: 1 + bias]
    weights = [as_input(r, spec) for spec in weights] if variable else weights
    if forward:
        return r.op(name, [r.x(dtype, shape), *weights], **options)
    lost = np.subtract(size, 1) * (options.get("padding") == "VALID")
    x = r.x(dtype, (2, *(-((lost - shape[1:4]) // stride)).tolist(), 6))
    return r.op(name, [const(shape), weights[0], x, *weights[1:]], Tensor(dtype), **options)


for name in ("CONV_3D", "CONV_3D_TRANSPOSE"):
    variants(name, ("float32",), {label: {"name": name, **entry} for label, entry in VOLUMES.items()})(volume)
