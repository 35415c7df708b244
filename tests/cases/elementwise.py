import numpy as np

from cases.base import BYTES, MOVABLE, NUMBERS, SPECIALS, case, variants
from tools.builder import Tensor, const

WIDE = ("int32", "int64")
BROADCASTS = [
    ((2, 5, 3, 8), (2, 5, 3, 8), "NONE"),
    ((2, 1, 7, 1), (5, 1, 3), "RELU6"),
    ((), (3, 4), "RELU"),
    ((2, 2, 3, 1, 4), (4,), "RELU_N1_TO_1"),
]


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

    @case(f"{name}-every-pair", BYTES)
    def _(r, dtype):
        values, b = np.arange(256).astype(dtype), r.spec(dtype, (256,), scale=0.3)
        a, b = r.x(dtype, (256, 1), values), r.given(b, np.where(values == b.zero, values + 1, values))
        return [r.rescaling(name, [a, b], scale) for scale in (0.004, 1.5)]

    @case(f"{name}-specials", ("float32",))
    def _(r, dtype):
        return r.op(name, [r.x(dtype, (16, 1), SPECIALS), r.x(dtype, (16,), SPECIALS)])


binary("ADD", NUMBERS + WIDE)
binary("SUB", NUMBERS + WIDE)
binary("MUL", NUMBERS + WIDE)
binary("DIV", (*NUMBERS, "int32"))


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
    """An input with every value of an 8-bit type."""
    return r.given(r.spec(dtype, (4, 64), scale), np.arange(256).astype(dtype) if dtype in BYTES else None)


@variants("unary", NUMBERS, {name: {"name": name} for name in ("RELU", "RELU6", "HARD_SWISH")})
def _(r, dtype, name):
    return [r.rescaling(name, [everything(r, dtype, a)], b) for a, b in ((0.05, 0.03), (0.004, 0.005), (0.4, 0.6))]


@case("LOGISTIC", NUMBERS)
def _(r, dtype):
    return [r.logistic(everything(r, dtype, scale)) for scale in (0.01, 0.06, 0.5)]


@case("unary-specials", ("float32",), core=("float32",))
def _(r, dtype):
    x = r.x(dtype, (16,), SPECIALS)
    return [r.op(name, [x]) for name in ("RELU", "RELU6", "HARD_SWISH", "LOGISTIC", "SQRT")]


@case("SQRT", ("float32", "int8"))
def _(r, dtype):
    x = r.given(r.spec(dtype, (256,), zero=-128), np.arange(256).astype(dtype))
    return r.op("SQRT", [x], r.spec(dtype, scale=0.015, zero=-128))


@case("PRELU", NUMBERS)
def _(r, dtype):
    x = r.x(dtype, (2, 5, 6, 12))
    return [
        r.rescaling("PRELU", [x, r.constant(r.spec(dtype, shape, 0.008))])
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


@case("SOFTMAX-to-int16", BYTES)
def _(r, dtype):
    return r.op("SOFTMAX", [r.x(dtype, (9, 33))], r.probabilities("int16"), beta=1.0)


CASTS = (*MOVABLE, "uint16", "uint32")


@case("CAST", CASTS, core=("float32",))
def _(r, dtype):
    data = r.data(dtype, (48,))
    if dtype.startswith("float"):
        with np.errstate(over="ignore"):
            data = np.concatenate([data[:32] * 90, np.array(SPECIALS).astype(dtype)])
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
