import numpy as np

from cases.base import BYTES, NUMBERS, SPECIALS, case, each_type, variants
from tools.builder import Tensor, const

POOLS = [
    ((2, 9, 8, 12), {"filter_height": 3, "filter_width": 3, "stride_h": 2, "stride_w": 1}),
    (
        (1, 7, 12, 5),
        {
            "filter_height": 2,
            "filter_width": 6,
            "stride_h": 2,
            "stride_w": 3,
            "padding": "VALID",
            "fused_activation_function": "RELU6",
        },
    ),
    ((2, 7, 7, 20), {"filter_height": 7, "filter_width": 7, "stride_h": 1, "stride_w": 1, "padding": "VALID"}),
    ((1, 48, 64, 8), {"filter_height": 48, "filter_width": 64, "stride_h": 48, "stride_w": 64}),
]


@variants(
    "pool", (*NUMBERS, "int16"), {name: {"name": name} for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D")}, core=("int8",)
)
def _(r, dtype, name):
    offset = np.float32(1) if dtype == "float32" else 0
    return [r.op(name, [r.x(dtype, shape, r.data(dtype, shape) + offset)], **options) for shape, options in POOLS]


@case("windows-far-beyond-the-input", ("float32", "int8"))
def _(r, dtype):
    x, far = r.x(dtype, (1, 5, 7, 2)), {"dilation_h_factor": 30_000, "dilation_w_factor": 30_000}
    return [
        r.op("AVERAGE_POOL_2D", [x], filter_height=60_000, filter_width=10, stride_h=2, stride_w=3),
        r.op("MAX_POOL_2D", [x], filter_height=4, filter_width=60_001, stride_h=1, stride_w=70_000),
        r.conv(x, 3, 3, 2, **far),
    ]


@each_type("L2_POOL_2D")
def _(r, dtype, name):
    return [r.op(name, [r.x(dtype, shape)], **options) for shape, options in POOLS]


MEANS = [
    ((2, 7, 9, 12), [1, 2], True),
    ((3, 200), -1, False),
    ((4, 5, 6, 3), [0, 2, -2], False),
    ((1, 64, 5), [1], True),
    ((3, 4), [], False),
]


@case("MEAN", (*NUMBERS, "int16", "int32", "int64"), core=("float32", "uint8"))
def _(r, dtype):
    return [r.rescaling("MEAN", [r.x(dtype, shape), const(axes)], 0.02, keep_dims=keep) for shape, axes, keep in MEANS]


@case("MEAN-same-scale", ("uint8", "int8", "int16"))
def _(r, dtype):
    return [r.op("MEAN", [r.x(dtype, (2, 50, 60, 4)), const([1, 2])], keep_dims=keep) for keep in (False, True)]


@each_type("ARG_MAX", "ARG_MIN", core=("float32", "int8"))
def _(r, dtype, name):
    shapes = [((2, 9, 9, 21), -1, "int64"), ((1, 2304, 17), 1, "int32"), ((700,), 0, "int32"), ((3, 4, 8), 0, "int64")]
    return [
        r.op(name, [r.x(dtype, shape), const(axis, kind)], Tensor(kind), output_type=kind)
        for shape, axis, kind in shapes
    ]


@case("reductions-specials", ("float32",))
def _(r, dtype):
    data = r.random.choice(SPECIALS, (1, 12, 12, 4))
    data[0, 0, :3] = [[np.nan] * 4, [-0.0, 0.0, -0.0, -1], [np.nan, -np.inf, np.nan, -np.inf]]
    x, pool = r.x(dtype, data.shape, data), {"filter_height": 2, "filter_width": 2, "stride_h": 1, "stride_w": 1}
    return [
        r.op("ARG_MAX", [x, const(2)], Tensor("int32"), output_type="int32"),
        r.op("MAX_POOL_2D", [x], **pool),
        r.op("SOFTMAX", [x], beta=1.0),
    ]


@each_type("SUM", core=("int8",))
def _(r, dtype, name):
    return [r.rescaling(name, [r.x(dtype, shape), const(axes)], 0.5, keep_dims=keep) for shape, axes, keep in MEANS]


@case("reductions-of-nothing", ("float32", *BYTES, "int16", "int32"))
def _(r, dtype):
    x = r.x(dtype, (0, 5))
    scaled = [r.rescaling(name, [x, const(axes)]) for name in ("SUM", "MEAN") for axes in ([0], [0, 1])]
    return scaled + [r.op(name, [x, const([0])]) for name in ("REDUCE_MAX", "REDUCE_MIN")]


@each_type("REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL", core=("uint8",))
def _(r, dtype, name):
    def data(shape):
        if dtype == "bool":
            return r.random.random(shape) < (0.02 if name == "REDUCE_ANY" else 0.98)
        return r.random.choice([1, 1, 1, -1, -1, 1, 1, 1, 1, 1, 1, 2], shape) if name == "REDUCE_PROD" else None

    def x(shape):
        return r.given(Tensor(dtype, shape) if name == "REDUCE_PROD" else r.spec(dtype, shape), data(shape))

    return [r.op(name, [x(shape), const(axes)], keep_dims=keep) for shape, axes, keep in MEANS]


@case("REDUCE_PROD-scaled", ("int8", "int16"), core=("int8",))
def _(r, dtype):
    unit = 60 if dtype == "int8" else 9000

    def product(shape, axes):
        x = r.given(Tensor(dtype, shape, 1 / unit, 3 * (dtype == "int8")), r.random.normal(unit, unit / 9, shape))
        return r.rescaling("REDUCE_PROD", [x, const(axes)], 4 / unit)

    return [product((40, 3), [1]), product((2, 5, 2, 4), [2, 0]), product((9, 8), [0]), product((3, 4), [])]


@each_type("L2_NORMALIZATION", "LOG_SOFTMAX", core=("float32", "int8"))
def _(r, dtype, name):
    result = Tensor(dtype)
    if dtype in BYTES:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        result = Tensor(dtype, (), 1 / 16, high) if name == "LOG_SOFTMAX" else Tensor(dtype, (), 1 / 128, low + 128)
    inputs = [
        r.given(r.spec(dtype, shape, scale)) for shape, scale in (((9, 50, 7), 0.05), ((20, 300), 0.01), ((90, 2), 0.4))
    ]
    spec = r.spec(dtype, (30, 3))
    inputs.append(r.given(spec, spec.zero + r.random.integers(-1, 3, spec.shape) * np.arange(30)[:, None] // 9))
    return [r.op(name, [x], result) for x in inputs]


@case("L2_NORMALIZATION-long", ("int8",))
def _(r, dtype):
    x = r.given(Tensor(dtype, (3, 30000), 0.1, -128), np.repeat([127, 20, -128], 30000))
    return r.op("L2_NORMALIZATION", [x], Tensor(dtype, (), 1 / 128))


@each_type("LOCAL_RESPONSE_NORMALIZATION")
def _(r, dtype, name):
    r.resolver = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    table = ((2, 3, 5, 12), 2, 0.75), ((1, 4, 4, 3), 5, 0.5), ((1, 1, 7, 8), 0, 1.0)
    return [
        r.op(name, [r.x(dtype, shape)], radius=radius, bias=1.5, alpha=0.2, beta=beta) for shape, radius, beta in table
    ]


@case("extremes-of-everything", ("float32",))
def _(r, dtype):
    rows = [-np.inf] * 2, [np.inf] * 2, [np.nan, 1], [1, np.nan], [-np.inf] * 4096
    inputs = [r.op("NEG", [r.x(dtype, (1, len(row)), row)]) for row in rows]
    return [
        r.op(name, [x, const(axes)]) for name in ("REDUCE_MAX", "REDUCE_MIN") for x in inputs for axes in ([0, 1], [1])
    ]
