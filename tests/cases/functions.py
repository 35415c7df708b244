import numpy as np

from cases.base import BYTES, SPECIALS, case, each_type, reference_types
from cases.elementwise import BROADCASTS, everything, finer, specials
from tflrun.ops import REGISTRY
from tools.builder import Tensor, const

PLAIN = ("NEG", "SQUARE", "SIN", "COS", "FLOOR", "CEIL", "ROUND", "SIGN", "LOGICAL_NOT")
STABLEHLO = tuple(f"STABLEHLO_{name}" for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM", "AND"))


def edges(r, dtype):
    """Sixteen values at which functions tend to go wrong."""
    if dtype.startswith("float"):
        return specials(dtype)
    if dtype == "bool":
        return r.data(dtype, 16)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, high - 1, high, 0, 1, 2, 7, 8, 15, 16, 31, 32, 33, high // 3, low // 5], dtype)


@each_type(*PLAIN)
def _(r, dtype, name):
    return [r.op(name, [x]) for x in (r.x(dtype, (5, 12)), r.x(dtype, (16,), edges(r, dtype)))]


@case("functions-specials", ("float32",))
def _(r, dtype):
    x = r.x(dtype, (16,), SPECIALS)
    return [r.op(name, [x]) for name in ("ABS", "RSQRT", "LOG", "TANH")]


@case("every-half", ("float16",))
def _(r, dtype):
    """As bits, so that the tolerance hides nothing."""
    values = np.arange(65536, dtype=np.uint16).view(dtype)
    x = r.x(dtype, (62, 1024), values[np.isfinite(values)])
    results = [r.op(name, [x]) for name in ("NEG", "FLOOR", "ROUND", "SIN", "COS", "LOGISTIC", "TANH")]
    results += [r.op("GELU", [x], approximate=approximate) for approximate in (False, True)]
    return [r.op("BITCAST", [y], Tensor("int16")) for y in results]


@each_type("ABS", "EXP", "LOG", "ELU", "RELU_N1_TO_1", "RELU_0_TO_1")
def _(r, dtype, name):
    return [r.rescaling(name, [everything(r, dtype, scale)], finer(dtype, 0.02)) for scale in (0.01, 0.06, 0.5)]


@case("TANH", ("float32", *BYTES))
def _(r, dtype):
    result = Tensor(dtype, (), 1 / 128, 128 * (dtype == "uint8")) if dtype in BYTES else Tensor()
    return [r.op("TANH", [everything(r, dtype, scale)], result) for scale in (0.01, 0.06)]


@each_type("GELU", core=("float32",))
def _(r, dtype, name):
    x = everything(r, dtype)
    return [r.rescaling(name, [x], finer(dtype, 0.03), approximate=approximate) for approximate in (False, True)]


@each_type("LEAKY_RELU")
def _(r, dtype, name):
    return [r.rescaling(name, [everything(r, dtype)], finer(dtype, 0.04), alpha=alpha) for alpha in (0.1, -0.6, 1.5)]


@each_type("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "LOGICAL_AND", "LOGICAL_OR", "BITWISE_XOR")
def _(r, dtype, name):
    """Inputs and output all have different scales."""
    return [r.rescaling(name, [r.x(dtype, a), r.x(dtype, b)], 0.3) for a, b, _ in BROADCASTS[:3]]


@case("SQUARED_DIFFERENCE-every-pair", ("int8",))
def _(r, dtype):
    values = np.arange(256).astype(dtype)
    a, b = r.x(dtype, (256, 1), values), r.given(r.spec(dtype, (256,), 0.02), values)
    return [r.rescaling("SQUARED_DIFFERENCE", [a, b], scale) for scale in (0.01, 0.4)]


@each_type("ATAN2", "RIGHT_SHIFT")
def pairs(r, dtype, name):
    values = np.concatenate([edges(r, dtype), r.data(dtype, 16)])
    a, b = (r.x(dtype, (32, 32), grid) for grid in np.meshgrid(values, values))
    return [r.op(name, [a, b]), r.op(name, [r.x(dtype, (7, 9)), r.x(dtype, (7, 9))])]


@case("STABLEHLO-elementwise", REGISTRY["STABLEHLO_ADD"].dtypes)
def _(r, dtype):
    return [y for name in STABLEHLO if dtype in REGISTRY[name].dtypes for y in pairs(r, dtype, name)]


@each_type("STABLEHLO_SHIFT_LEFT")
def _(r, dtype, name):
    counts = np.arange(64) % np.iinfo(dtype).bits
    return r.op(name, [r.x(dtype, (64,)), r.x(dtype, (64,), counts)])


@each_type("POW")
def _(r, dtype, name):
    exponents = [0, 0.5, -1, 2, 3] if dtype == "float32" else [0, 1, 2, 7, 11]
    x = r.x(dtype, (9, 1), np.linspace(-2, 6, 9))
    return [r.op(name, [x, r.x(dtype, (5,), exponents)]), r.op(name, [x, const(3, dtype)])]


@each_type("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def _(r, dtype, name):
    values = specials(dtype) if dtype.startswith("float") else np.arange(256).astype(dtype)
    return r.op(name, [r.x(dtype, (len(values), 1), values), r.x(dtype, (len(values),), values)], Tensor("bool"))


@each_type("BUCKETIZE")
def _(r, dtype, name):
    x = r.x(dtype, (60,), [*edges(r, dtype), *r.data(dtype, 40), 2**24 + 3, 2**24 + 1, -1, 7])
    table = [-900, -1, 0, 0, 0.5, 7, 2**24 + 4], [1], np.linspace(-9, 9, 200), []
    return [r.op(name, [x], Tensor("int32"), boundaries=list(boundaries)) for boundaries in table]


@each_type("FAKE_QUANT")
def _(r, dtype, name):
    x = r.x(dtype, (516,), [*SPECIALS, *r.data(dtype, 500)])
    table = (-3.1, 4.2, 8), (0.5, 6, 4), (-2, -1, 2), (-6, 6, 16)
    return [r.op(name, [x], min=low, max=high, num_bits=bits) for low, high, bits in table]


@each_type("BITCAST")
def _(r, dtype, name):
    def bits(result):
        shape = (3, 4, max(np.dtype(result).itemsize // size, 1))
        data = r.data("uint8", (*shape, size)).view(dtype) if dtype != "bool" else None
        return r.op(name, [r.given(Tensor(dtype, shape), data)], Tensor(result))

    size = np.dtype(dtype).itemsize
    return [bits(result) for result in ("int8", "uint16", "int32", "int64")]


@case("BITCAST-to-floats", ("int32",))
def _(r, dtype):
    table = {result: r.data(result, (6, 2)).view(dtype) for result in ("float16", "float32", "float64")}
    return [
        r.op("BITCAST", [r.x(dtype, (data.size // n, n), data)], Tensor(result))
        for (result, data), n in zip(table.items(), (1, 1, 2))
    ]


@case("functions-of-scalars", ("int16", "float16", "int32"))
def _(r, dtype):
    x = r.given(r.spec(dtype, (), 0.01), 77)
    names = [name for name in ("ABS", "NEG", "LOG", "RSQRT", "GELU", "SIN", "SIGN") if dtype in reference_types(name)]
    return [*(r.op(name, [x]) for name in names), r.op("ADD", [x, x]), r.op("BITCAST", [x], Tensor("uint8"))]


@case("BATCH_MATMUL", ("float32",), core=("float32",))
def _(r, dtype):
    table = [
        ((2, 3, 9, 20), (2, 3, 20, 6), False, False),
        ((4, 7, 5), (1, 10, 7), True, True),
        ((3, 1, 4, 8), (2, 8, 5), False, False),
    ]
    products = [r.op("BATCH_MATMUL", [r.x(dtype, a), r.x(dtype, b)], adj_x=x, adj_y=y) for a, b, x, y in table]
    return [*products, r.op("BATCH_MATMUL", [r.x(dtype, (2, 5, 12)), r.constant(Tensor(dtype, (12, 16)))])]


@case("overflows", ("float32",), core=("float32",))
def _(r, dtype):
    """Some operators stop at the largest float."""
    x = r.x(dtype, (len(SPECIALS),), SPECIALS)
    powers = [r.op("POW", [x, const(n, dtype)]) for n in (1, 2, 3, 5, 2.000002, 2.5, 0, -2)]
    results = [*powers, r.op("ADD_N", [x, x, r.op("NEG", [x])])]
    return [r.op("TANH", [r.op("MUL", [y, const(scale, dtype)])]) for y in results for scale in (2e-39, 0.01)] + results


@case("EQUAL-to-infinity", ("int8", "int16"))
def _(r, dtype):
    """As ai-edge-quantizer leaves the test for infinity in a logsumexp."""
    x = r.given(Tensor(dtype, (4,), 0.01), [-128, 0, 5, 127])
    return r.op("EQUAL", [x, const(0, dtype, scale=np.inf)], Tensor("bool"))
