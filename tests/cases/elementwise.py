import numpy as np

from cases.base import BYTES, MOVABLE, NUMBERS, SPECIALS, case, each_type, variants
from tools.builder import Tensor, const

WIDE = ("int32", "int64")
BROADCASTS = [
    ((2, 5, 3, 8), (2, 5, 3, 8), "NONE"),
    ((2, 1, 7, 1), (5, 1, 3), "RELU6"),
    ((), (3, 4), "RELU"),
    ((2, 2, 3, 1, 4), (4,), "RELU_N1_TO_1"),
]


def specials(dtype):
    with np.errstate(over="ignore"):
        return np.array(SPECIALS).astype(dtype)


def nonzero(r, dtype, shape):
    spec = r.spec(dtype, shape)
    data = r.data(dtype, shape)
    return r.given(spec, np.where((data == spec.zero) | (data == 0), 77, data))


def binary(name, dtypes):
    @case(name, dtypes, core=("int8",))
    def _(r, dtype):
        return [
            r.rescaling(name, [r.x(dtype, a), nonzero(r, dtype, b)], fused_activation_function=act)
            for a, b, act in BROADCASTS
        ]

    @case(f"{name}-fine", ("int16",))
    def _(r, dtype):
        a, b = r.given(r.spec(dtype, (200, 1), 2e-4)), r.data(dtype, (150,)) >> r.random.integers(0, 15, 150) | 1
        b = r.given(r.spec(dtype, (150,), 3e-4), b)
        return [r.rescaling(name, [a, b], scale) for scale in (2e-5, 5e-4, 0.01)]

    @case(f"{name}-every-pair", BYTES)
    def _(r, dtype):
        values, b = np.arange(256).astype(dtype), r.spec(dtype, (256,), scale=0.3)
        a, b = r.x(dtype, (256, 1), values), r.given(b, np.where(values == b.zero, values + 1, values))
        return [r.rescaling(name, [a, b], scale) for scale in (0.004, 1.5)]

    @case(f"{name}-specials", [dtype for dtype in dtypes if dtype.startswith("float")])
    def _(r, dtype):
        return r.op(name, [r.x(dtype, (16, 1), specials(dtype)), r.x(dtype, (16,), specials(dtype))])


binary("ADD", (*NUMBERS, *WIDE, "int16", "float16"))
binary("SUB", (*NUMBERS, *WIDE, "int16"))
binary("MUL", (*NUMBERS, *WIDE, "int16", "float16", "uint32"))
binary("DIV", (*NUMBERS, "int16", "int32"))


@case("arithmetic-without-scales", ("int16",))
def _(r, dtype):
    a, b = r.given(Tensor(dtype, (9, 8))), r.given(Tensor(dtype, (9, 8)))
    results = [
        r.op(name, [a, b], fused_activation_function=act) for name in ("ADD", "MUL") for act in ("NONE", "RELU6")
    ]
    return [*results, r.op("ABS", [a]), r.op("EQUAL", [a, r.op("MAXIMUM", [a, b])], Tensor("bool"))]


@case("sums-with-powers-of-two", ("int16",))
def _(r, dtype):
    coarse, fine = (r.given(Tensor(dtype, (40, 8), 2.0**power)) for power in (-12, -15))
    return [
        r.op(name, pair, r.specs[coarse].like(), pot_scale_int16=shifts)
        for name in ("ADD", "SUB")
        for pair, shifts in (([coarse, fine], True), ([fine, coarse], True), ([coarse, fine], False))
    ]


@case("MUL-to-bytes", ("int16",))
def _(r, dtype):
    a, b = (r.given(Tensor(dtype, (500,), 2**-15), [-32768, *r.data(dtype, 499)]) for _ in range(2))
    return [r.op("MUL", [a, b], Tensor(result, (), 2**-7, zero)) for result, zero in (("int8", 0), ("uint8", 128))]


@case("MUL-into-a-vanishing-scale", (*BYTES, "int16"))
def _(r, dtype):
    """Converters give such scales to tensors that were all zeros in calibration."""
    return r.rescaling("MUL", [r.x(dtype, (50,)), r.x(dtype, (50,))], 3e-35)


@case("SOFTMAX-behind-a-mask", ("int16",))
def _(r, dtype):
    """A tensor that an attention mask fills with the lowest float gets a scale whose shift wraps around."""
    inputs = [r.given(r.spec(dtype, (6, 40), scale)) for scale in (3e4, 4e5, 1e6, 5e7, 1.1e33, 7.241e33)]
    return [r.op("SOFTMAX", [x], Tensor(dtype, (), 2**-15), beta=1.0) for x in inputs]


@case("MUL-MEAN-RSQRT", ("int8",), core=("int8",))
def _(r, dtype):
    x = r.x(dtype, (1, 64, 5))
    squares = r.op("MUL", [x, x], r.spec(dtype, scale=0.25, zero=-128))
    mean = r.op("MEAN", [squares, const([2])], r.spec(dtype, scale=0.15, zero=-128), keep_dims=True)
    return r.op("RSQRT", [mean], r.spec(dtype, scale=0.003, zero=-128))


@each_type("ADD_N")
def _(r, dtype, name):
    xs = [r.x(dtype, (3, 10)) for _ in range(30)]
    return [r.op(name, xs[:2]), r.op(name, [xs[0], xs[1], xs[0]]), r.op(name, xs)]


@variants(
    "floored",
    ("float32", "int8", "int16", "int32"),
    {name: {"name": name} for name in ("FLOOR_DIV", "FLOOR_MOD")},
    core=("float32",),
)
def floored(r, dtype, name):
    small = r.x(dtype, (6,), [0.1, 0.3, -0.1, 7, -3, 1] if dtype == "float32" else [1, -1, 2, 7, -3, 48])
    return [
        r.op(name, [r.x(dtype, (5, 9)), nonzero(r, dtype, (9,))]),
        r.op(name, [r.x(dtype, (40, 1), np.arange(-20, 20)), small]),
    ]


case("floored-FLOOR_MOD", ("int64",))(lambda r, dtype: floored(r, dtype, "FLOOR_MOD"))


def everything(r, dtype, scale=0.05):
    """An input with every value of an 8 or 16-bit integer type. `scale` is that of 8 bits."""
    if dtype == "int16":
        return r.given(r.spec(dtype, (1024, 64), scale / 256), np.arange(65536).astype(dtype))
    return r.given(r.spec(dtype, (4, 64), scale), np.arange(256).astype(dtype) if dtype in BYTES else None)


def finer(dtype, scale):
    """The scale that gives `dtype` the range that `scale` gives 8 bits."""
    return scale / 256 if dtype == "int16" else scale


@each_type("RELU", "RELU6", "HARD_SWISH")
def _(r, dtype, name):
    scales = (0.05, 0.03), (0.004, 0.005), (0.4, 0.6)
    return [r.rescaling(name, [everything(r, dtype, a)], finer(dtype, b)) for a, b in scales]


@case("HARD_SWISH-extreme-scales", BYTES)
def _(r, dtype):
    scales = (1e-4, 0.5), (1e-7, 1e-7), (1e-8, 1e-3), (30, 0.5), (900, 2000)
    return [r.rescaling("HARD_SWISH", [everything(r, dtype, a)], b) for a, b in scales]


@case("LOGISTIC", NUMBERS)
def _(r, dtype):
    return [r.logistic(everything(r, dtype, scale)) for scale in (0.01, 0.06, 0.5)]


@variants("squashing", ("int16",), {name: {"name": name} for name in ("LOGISTIC", "TANH")}, core=("int16",))
def _(r, dtype, name):
    inputs = [everything(r, dtype, scale) for scale in (0.01, 0.06, 5)]
    inputs += [r.given(Tensor(dtype, (1024, 64), 2.0**power), r.feed[0]) for power in (-12, -11, -10)]
    return [r.op(name, [x], Tensor(dtype, (), 2**-15)) for x in inputs]


@case("unary-specials", ("float32",), core=("float32",))
def _(r, dtype):
    x = r.x(dtype, (16,), SPECIALS)
    return [r.op(name, [x]) for name in ("RELU", "RELU6", "HARD_SWISH", "LOGISTIC", "SQRT")]


@each_type("SQRT", "RSQRT")
def _(r, dtype, name):
    zero, values = (0, np.arange(32768)) if dtype == "int16" else (-128, np.arange(256).astype(dtype))
    inputs = [r.given(r.spec(dtype, values.shape, finer(dtype, scale), zero), values) for scale in (0.05, 0.002)]
    return [r.op(name, [x], r.spec(dtype, scale=finer(dtype, 0.015), zero=zero)) for x in inputs]


@each_type("PRELU")
def _(r, dtype, name):
    x, slopes = r.x(dtype, (2, 5, 6, 12)), "int8" if dtype == "int16" else dtype
    return [
        r.rescaling("PRELU", [x, r.constant(r.spec(slopes, shape, 0.008))])
        for shape in ((1, 1, 12), (5, 6, 1), (2, 5, 6, 12))
    ]


@variants(
    "SOFTMAX",
    NUMBERS,
    {"narrow": {"shape": (3, 50, 7), "beta": 1.0}, "wide": {"shape": (2, 1001), "beta": 1.7}},
    core=("float32", "uint8"),
)
def _(r, dtype, shape, beta):
    return [
        r.op("SOFTMAX", [r.given(r.spec(dtype, shape, scale))], r.probabilities(dtype), beta=beta)
        for scale in (0.02, 0.3)
    ]


@case("SOFTMAX-vocabulary", ("float32",))
def _(r, dtype):
    """Most words are masked, which keeps LiteRT's own sums short. The last rows have a NaN and an infinity."""
    data = np.where(r.random.random((4, 50_003)) < 0.01, r.data(dtype, (4, 50_003)), -np.inf)
    data[2, 9], data[3, 40_000] = np.nan, np.inf
    return r.op("SOFTMAX", [r.x(dtype, data.shape, data)], beta=0.7)


@case("SOFTMAX-to-int16", BYTES)
def _(r, dtype):
    return r.op("SOFTMAX", [r.x(dtype, (9, 33))], r.probabilities("int16"), beta=1.0)


@case("SOFTMAX", ("int16", "float16"))
def _(r, dtype):
    result = Tensor(dtype, (), 2**-15 if dtype == "int16" else None)
    table = ((3, 50, 7), 1e-4, 1.0), ((4, 1000), 3e-4, 1.7), ((20, 40), 1e-6, 1.0), ((9, 3), 0.01, 0.5)
    table += tuple(((4000, 5), 5e-5, beta) for beta in (0.7, 1.1, 1.3) if dtype == "int16")
    return [r.op("SOFTMAX", [r.given(r.spec(dtype, shape, scale))], result, beta=beta) for shape, scale, beta in table]


CASTS = (*MOVABLE, "uint16", "uint32", "float64", "bfloat16")


@case("CAST", CASTS, core=("float32",))
def _(r, dtype):
    data = r.data(dtype, (48,))
    if "float" in dtype:
        data = np.concatenate([data[:32] * 90, specials(dtype)])
    x = r.given(Tensor(dtype, (48,)), data)
    return [r.op("CAST", [x], Tensor(result)) for result in CASTS]


@case("QUANTIZE", ("float32", *BYTES, "int16", "int32"), core=("float32",))
def _(r, dtype):
    results = {"int16": ("int8", "int16", "int32"), "int32": ("int8", "int16")}.get(dtype, (*BYTES, "int16"))
    x = r.given(Tensor(dtype, (30, 64), 0.0002) if dtype in ("int16", "int32") else r.spec(dtype, (30, 64)))
    return [
        r.op("QUANTIZE", [x], Tensor(result, (), scale, 0 if "int8" not in result else 9))
        for result in results
        for scale in (0.03, 0.11)
    ]


@case("QUANTIZE-ties", BYTES)
def _(r, dtype):
    ties = (np.arange(-120, 120) + 0.5).astype(np.float32) * np.float32(0.1)
    near = np.concatenate([ties, np.nextafter(ties, np.float32(99)), np.nextafter(ties, np.float32(-99))])
    return r.op("QUANTIZE", [r.x("float32", near.shape, near)], Tensor(dtype, (), 0.1, 128 if dtype == "uint8" else 0))


@case("QUANTIZE-specials", BYTES)
def _(r, dtype):
    x = r.x("float32", (18,), [*SPECIALS, 1e8, -1e8])
    return [r.op("QUANTIZE", [x], Tensor(dtype, (), 0.05, zero)) for zero in (0, 9, -9 if dtype == "int8" else 200)]


@case("QUANTIZE-per-channel", BYTES)
def _(r, dtype):
    y = r.op("QUANTIZE", [r.x("float32", (4, 3, 5))], Tensor(dtype, (4, 3, 5), [0.02, 0.05, 0.3], [3, 100, 0], axis=1))
    return [y, r.op("DEQUANTIZE", [y], Tensor())]


@case("DEQUANTIZE", (*BYTES, "int16", "float16"))
def _(r, dtype):
    weights = r.op("DEQUANTIZE", [r.constant(r.spec(dtype, (7,)))], Tensor())
    return r.op("MUL", [r.op("DEQUANTIZE", [r.x(dtype, (5, 7))], Tensor()), weights])


@case("arithmetic-wraps", ("int32",))
def _(r, dtype):
    x = r.x(dtype, (4,), [2**31 - 1, -(2**31), 123456789, -7])
    return [r.op(name, [x, const(1000)]) for name in ("ADD", "SUB", "MUL")]
