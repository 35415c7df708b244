"""Attention, norms and projections, spelled out as the PyTorch, Keras and JAX converters write them."""

from dataclasses import replace

import numpy as np

from cases.base import case, variants
from tools.builder import Tensor, const

F = ("float32",)
LOWEST = np.finfo(np.float32).min


def number(value):
    return const(value, "float32")


def normal(r, *shape, spread=1.0):
    return r.x("float32", shape, r.random.normal(0, spread, shape))


def reshape(r, x, *shape):
    return r.op("RESHAPE", [x, const(shape)])


def transpose(r, x, *order):
    return r.op("TRANSPOSE", [x, const(order)])


def composite(r, name, inputs, specs, function):
    index = r.subgraph(specs, function)
    return r.op("STABLEHLO_COMPOSITE", inputs, name=name, decomposition_subgraph_index=index, composite_attributes=[0])


def visible(r, batch, queries, keys):
    """Some keys for each query, but none for the first."""
    seen = r.random.random((batch, 1, queries, keys)) < 0.7
    seen[..., -1], seen[:, :, 0] = True, False
    return seen


def left_padded(r, scores, length, *masks):
    """A causal mask, and then one that hides the first keys. So the first queries see none, each in its own way."""
    for seen, (name, fill) in zip((np.tri(length, dtype=bool), np.arange(length) >= 3), masks):
        if name == "ADD":
            scores = r.op(name, [scores, r.x("float32", seen.shape, np.where(seen, 0, fill))])
        else:
            scores = r.op(name, [r.x("bool", seen.shape, seen), scores, number(fill)], Tensor("float32"))
    return scores


def masked(r, scores, kind, batch, heads, queries, keys):
    if isinstance(kind, tuple):
        return left_padded(r, scores, keys, *kind)
    causal = np.tri(queries, keys, keys - queries, bool)
    if kind in ("zeros", "causal", "band"):
        seen = {"zeros": causal | True, "causal": causal, "band": causal & ~np.tri(queries, keys, -5, bool)}[kind]
        return r.op("ADD", [scores, number(np.where(seen, 0, -np.inf))])
    if kind == "causal_select":
        return r.op("SELECT_V2", [const(causal, "bool"), scores, number(-np.inf)], Tensor("float32"))
    if kind == "padding":
        kept = r.x("float32", (batch, 1, 1, keys), np.arange(keys) < r.random.integers(1, keys, (batch, 1)))
        return r.op("SUB", [scores, r.op("MUL", [r.op("SUB", [number(1), kept]), number(1e9)])])
    if kind == "bias_and_padding":
        biased = r.op("ADD", [number(r.random.normal(0, 1, (heads, queries, keys))), scores])
        return masked(r, biased, "padding", batch, heads, queries, keys)
    seen = visible(r, batch, queries, keys)
    if kind == "added":
        return r.op("ADD", [scores, r.x("float32", seen.shape, np.where(seen, 0, -np.inf))])
    if kind == "select":
        return r.op("SELECT_V2", [r.x("bool", seen.shape, seen), scores, number(-1e4)], Tensor("float32"))
    assert kind == "masked_fill"
    return r.op("SELECT_V2", [r.x("bool", seen.shape, ~seen), number(-np.inf), scores], Tensor("float32"))


def attend(r, q, k, v, sizes, mask=None, scale="scores", repeat="broadcast", between=lambda x: x):
    """From [batch, tokens, heads, size] to [batch, queries, heads * value size]."""
    batch, heads, kv_heads, queries, keys, size, value_size = sizes
    group = heads // kv_heads

    def repeated(x, length):
        x = transpose(r, x, 0, 2, 1, 3)
        if group == 1:
            return x
        x = reshape(r, x, batch, kv_heads, 1, keys, length)
        if repeat == "tile":
            x = r.op("TILE", [x, const([1, 1, group, 1, 1])])
        else:
            x = r.op("BROADCAST_TO", [x, const([batch, kv_heads, group, keys, length])])
        return reshape(r, x, batch, heads, keys, length)

    k, v = repeated(k, size), repeated(v, value_size)
    if scale == "both":
        q, k = (r.op("MUL", [x, number(size**-0.25)]) for x in (q, k))
    q, k = reshape(r, transpose(r, q, 0, 2, 1, 3), -1, queries, size), transpose(r, k, 0, 1, 3, 2)
    scores = reshape(r, r.op("BATCH_MATMUL", [q, reshape(r, k, -1, size, keys)]), batch, heads, queries, keys)
    scores = r.op("DIV", [scores, number(size**0.5)]) if scale == "scores" else scores
    scores = masked(r, scores, mask, batch, heads, queries, keys) if mask else scores
    weights = r.op("SOFTMAX", [between(scores)], beta=size**-0.5 if scale == "beta" else 1.0)
    y = r.op("BATCH_MATMUL", [reshape(r, weights, -1, queries, keys), reshape(r, v, -1, keys, value_size)])
    y = transpose(r, reshape(r, y, batch, heads, queries, value_size), 0, 2, 1, 3)
    return reshape(r, y, batch, queries, heads * value_size)


ATTENTION = {
    "197x197x64": dict(queries=197, keys=197, size=64, mask="zeros"),
    "37x197x32_added": dict(queries=37, keys=197, size=32, mask="added", scale="both"),
    "1x37x128": dict(queries=1, keys=37, size=128, scale="beta"),
    "1x197x64_grouped": dict(queries=1, keys=197, size=64, heads=6, kv_heads=2, repeat="tile"),
    "197x37x80_padding": dict(queries=197, keys=37, size=80, mask="padding", batch=2),
    "197x197x128_causal": dict(queries=197, keys=197, size=128, mask="causal"),
    "37x197x80_causal_grouped": dict(queries=37, keys=197, size=80, mask="causal", heads=4, kv_heads=2),
    "37x37x32_causal_select": dict(queries=37, keys=37, size=32, mask="causal_select"),
    "37x37x64_band": dict(queries=37, keys=37, size=64, mask="band", kv_heads=1),
    "37x70x64_select": dict(queries=37, keys=70, size=64, mask="select", value_size=32),
    "37x37x32_masked_fill": dict(queries=37, keys=37, size=32, mask="masked_fill"),
    "49x49x32_bias": dict(queries=49, keys=49, size=32, mask="bias_and_padding", batch=3),
    "9x9x8_two_selects": dict(queries=9, keys=9, size=8, mask=(("SELECT_V2", -1e9), ("SELECT_V2", -1e9))),
    "9x9x8_select_added": dict(queries=9, keys=9, size=8, mask=(("SELECT_V2", LOWEST), ("ADD", LOWEST)), scale="beta"),
    "9x9x8_added_select": dict(queries=9, keys=9, size=8, mask=(("ADD", -np.inf), ("SELECT_V2", LOWEST)), scale="beta"),
    "128x256x64": dict(queries=128, keys=256, size=64),
    "5x9x7": dict(queries=5, keys=9, size=7, value_size=3, mask="added"),
}


def attention(r, dtype, queries, keys, size, heads=2, kv_heads=None, value_size=None, batch=1, **form):
    kv_heads, value_size = kv_heads or heads, value_size or size
    q, k = normal(r, batch, queries, heads, size), normal(r, batch, keys, kv_heads, size)
    v = normal(r, batch, keys, kv_heads, value_size)
    return attend(r, q, k, v, (batch, heads, kv_heads, queries, keys, size, value_size), **form)


for _label, _entry in ATTENTION.items():
    _core = _label in ("37x197x80_causal_grouped", "9x9x8_select_added")
    variants("attention", F, {_label: _entry}, core=F if _core else ())(attention)


@case("attention-composite", F)
def attention_composite(r, dtype):
    inputs = [normal(r, 1, 20, 6, 32), normal(r, 1, 41, 2, 32), normal(r, 1, 41, 2, 32)]
    sizes, specs = (1, 6, 2, 20, 41, 32, 32), [r.specs[x] for x in inputs]
    name = "odml.scaled_dot_product_attention"
    return composite(r, name, inputs, specs, lambda *x: [attend(r, *x, sizes, "causal", "both")])


@case("attention-joined_queries", F)
def joined_queries(r, dtype):
    """The queries of the heads that share their keys form one matrix, and the values are kept transposed."""
    q, k, v = normal(r, 1, 6, 37, 64), normal(r, 1, 2, 90, 64), normal(r, 1, 2, 64, 90)
    mask = r.x(dtype, (1, 1, 37, 90), np.where(visible(r, 1, 37, 90), 0, LOWEST))
    scores = r.op("BATCH_MATMUL", [reshape(r, r.op("MUL", [q, number(0.125)]), 1, 2, 111, 64), k], adj_y=True)
    scores = r.op("ADD", [scores, r.op("CONCATENATION", [mask] * 3, axis=2)])
    return r.op("BATCH_MATMUL", [r.op("SOFTMAX", [scores], beta=1.0), v], adj_y=True)


@case("attention-einsum", F)
def einsum(r, dtype):
    """Keras and JAX may have the keys on the left of the first product, and the values on the left of the second."""
    q, k, v = normal(r, 2, 19, 3, 32), normal(r, 2, 23, 3, 32), normal(r, 2, 23, 3, 32)
    q = transpose(r, r.op("MUL", [number(32**-0.5), q]), 0, 2, 3, 1)
    scores = transpose(r, r.op("BATCH_MATMUL", [transpose(r, k, 0, 2, 1, 3), q]), 0, 1, 3, 2)
    weights = transpose(r, r.op("SOFTMAX", [scores], beta=1.0), 0, 1, 3, 2)
    return transpose(r, r.op("BATCH_MATMUL", [transpose(r, v, 0, 2, 3, 1), weights]), 0, 3, 1, 2)


def normalized(r, x, shape, axes=(-1,), variance="difference", form="pytorch", mean_by="MEAN", spoil=None):
    """`spoil` may put something else in the place of the intermediate that it is given with its name."""
    spoil = spoil or (lambda name, y: y)
    count = np.prod([shape[axis] for axis in axes])
    kept = [1 if axis in np.mod(axes, len(shape)) else length for axis, length in enumerate(shape)]

    def mean(x):
        y = reshape(r, r.op(mean_by, [x, const(axes)]), *kept)
        return y if mean_by == "MEAN" else r.op("MUL", [y, number(1 / count)])

    def mul(a, b):
        return r.op("MUL", [a, b], Tensor("float32"))

    m = spoil("mean", mean(x)) if variance != "rms" else None
    centred = r.op("SUB", [x, m]) if m and (variance == "square" or form in ("centred", "divided")) else x
    if variance == "moments":
        v = r.op("MAXIMUM", [r.op("SUB", [mean(r.op("SQUARE", [x])), mul(m, m)]), number(0)])
    elif variance == "difference":
        v = mean(r.op("SQUARED_DIFFERENCE", [x, m]))
    else:
        v = mean(r.op("POW", [centred, number(2)]) if form == "divided" else mul(centred, centred))
    v = r.op("ADD", [spoil("variance", v), number(1e-3)])
    if form == "divided":
        return r.op("DIV", [centred, r.op("SQRT", [v])])
    root = spoil("root", r.op("RSQRT", [v]))
    if form == "centred":
        return mul(centred, root)
    if form == "pytorch":
        return r.op("ADD", [mul(x, root), r.op("SUB", [number(0), mul(root, m)], Tensor("float32"))])
    gain, bias = (number(r.random.normal(1, 0.3, shape[-2:] if len(axes) > 2 else shape[-1:])) for _ in range(2))
    root = mul(root, gain)
    return r.op("ADD", [mul(x, root), r.op("SUB", [bias, mul(m, root)], Tensor("float32"))])


NORMS = {
    "pytorch": dict(shape=(1, 37, 768), axes=(0, 2)),
    "keras": dict(shape=(2, 9, 100), form="keras"),
    "jax": dict(shape=(3, 5, 48), variance="moments", form="centred", mean_by="SUM"),
    "jax_with_gain": dict(shape=(3, 5, 7), variance="moments", form="keras"),
    "by_hand": dict(shape=(70, 6), variance="square", form="divided"),
    "rms": dict(shape=(1, 1, 2048), variance="rms", form="centred"),
    "rms_divided": dict(shape=(11, 33), variance="rms", form="divided"),
    "long_rows": dict(shape=(3, 20002), variance="square", form="centred"),
    "channels_first": dict(shape=(2, 24, 5, 7), axes=(1,), variance="square", form="divided"),
    "instance": dict(shape=(2, 9, 7, 6), axes=(1, 2), form="keras"),
    "group": dict(shape=(2, 9, 7, 4, 8), axes=(1, 2, 4), form="keras"),
}


def norm(r, dtype, shape, **form):
    return normalized(r, r.x(dtype, shape, r.random.normal(1, 2, shape)), shape, **form)


for _label, _entry in NORMS.items():
    variants("norm", F, {_label: _entry}, core=F if _label == "group" else ())(norm)


def affine(r, x, channels):
    gain, bias = (number(r.random.normal(1, 0.3, channels)) for _ in range(2))
    return r.op("ADD", [r.op("MUL", [x, gain]), bias])


@case("norm-group_composite", F)
def group_composite(r, dtype):
    """PyTorch's composite takes channels last, and its decomposition puts them first. A SiLU follows."""

    def decomposition(x):
        rows = reshape(r, transpose(r, x, 0, 3, 1, 2), 1, 4, 6, 35)
        y = normalized(r, rows, (1, 4, 6, 35), (2, 3), "square", "centred", "SUM")
        return [affine(r, transpose(r, reshape(r, y, 1, 24, 5, 7), 0, 2, 3, 1), 24)]

    x = normal(r, 1, 5, 7, 24)
    y = composite(r, "odml.group_norm", [x], [r.specs[x]], decomposition)
    return r.op("MUL", [y, r.logistic(y)])


def projected(r, x, units, depth, kind="float32", bias=True):
    """`kind` is the type of the weights, or how they are stored."""
    data = r.random.normal(0, depth**-0.5, (units, depth))
    offsets = number(r.random.normal(0, 1, units)) if bias else None
    if kind == "matmul":
        y = r.op("BATCH_MATMUL", [x, number(data.T)])
        return r.op("ADD", [y, offsets]) if bias else y
    weights = const(data, "float16" if kind == "float16" else "float32")
    if kind == "float16":
        weights = r.op("DEQUANTIZE", [weights], Tensor("float32", data.shape))
    elif kind != "float32":
        scales = r.random.uniform(0.02, 0.04, {"per_tensor": 1, "blockwise": (units, depth // 32)}.get(kind, units))
        whole = const(r.random.integers(-7, 8, data.shape), "int8" if kind in ("int8", "per_tensor") else "int4")
        weights = replace(whole, scale=scales, block=32 * (kind == "blockwise"))
    options = {"keep_num_dims": True, "asymmetric_quantize_inputs": kind == "int8"}
    return r.op("FULLY_CONNECTED", [x, weights, offsets], **options)


PROJECTIONS = ("float32", "float16", "matmul", "int8", "per_tensor", "int4", "blockwise")


@variants("projections", F, {kind: {"kind": kind} for kind in PROJECTIONS})
def projections(r, dtype, kind):
    x = normal(r, 1, 19, 64)
    r.resolver = "BUILTIN_WITHOUT_DEFAULT_DELEGATES" if kind == "blockwise" else None
    return [projected(r, x, units, 64, kind, bias=units != 10) for units in (36, 10, 21)]


@case("projections-after_a_gain", F)
def after_a_gain(r, dtype):
    x = normal(r, 1, 19, 64)
    return [projected(r, affine(r, x, 64), 12, 64, bias=False), projected(r, x, 20, 64)]


@case("transformer_layer", F, core=F)
def transformer_layer(r, dtype, tokens=37, width=64):
    x = normal(r, 1, tokens, width)
    y = affine(r, normalized(r, x, (1, tokens, width)), width)
    q, k, v = (reshape(r, projected(r, y, width, width), 1, tokens, 2, width // 2) for _ in range(3))
    y = attend(r, q, k, v, (1, 2, 2, tokens, tokens, width // 2, width // 2), "zeros", "both")
    x = r.op("ADD", [projected(r, y, width, width), x])
    y = r.op("GELU", [projected(r, normalized(r, x, (1, tokens, width), form="keras"), 2 * width, width)])
    return r.op("ADD", [projected(r, y, width, 2 * width), x])


def window(keys, start, end, hidden=-np.inf):
    return np.where((start <= np.arange(keys)) & (np.arange(keys) < end), 0, hidden)


DECODING = {  # with a mask for each query
    "filling": dict(keys=1280, size=64, masks=[(0, 1), (0, 129), (0, 1280)]),
    "transposed": dict(keys=1024, size=64, masks=[(0, 514), (301, 777)], transposed=True),
    "transposed_ragged": dict(keys=263, size=80, masks=[(0, 263), (5, 6), (0, 130, -1e4)], transposed=True),
    "all_hidden": dict(keys=260, size=256, masks=[(0, 0, LOWEST), (0, 0, -2e30), (250, 260, LOWEST)]),
    "short": dict(keys=150, size=32, masks=[(0, 7), (140, 150)]),
    "prefill": dict(keys=523, size=64, masks=[(140 + i, 300 + i) for i in range(69)] + [(0, 0, LOWEST)]),
}


@variants("attention-decoding", F, DECODING)
def decoding(r, dtype, keys, size, masks, transposed=False):
    q, k = normal(r, 1, 2, len(masks), size, spread=size**-0.5), normal(r, 1, 2, keys, size)
    v = normal(r, 1, 2, size, keys) if transposed else normal(r, 1, 2, keys, size)
    mask = r.x(dtype, (1, 1, len(masks), keys), [window(keys, *bounds) for bounds in masks])
    scores = r.op("ADD", [r.op("BATCH_MATMUL", [q, k], adj_y=True), mask])
    return r.op("BATCH_MATMUL", [r.op("SOFTMAX", [scores], beta=1.0), v], adj_y=transposed)


@variants("updated_cache", F, {"transposed": {"transposed": True}, "plain": {"transposed": False}})
def updated_cache(r, dtype, transposed, keys=263, size=24, position=258):
    """Three queries for each of two heads, whose caches get a new key and value. Those are the first two inputs."""
    axes = 2, 2 + transposed
    shapes = [(1, 2, keys, size), (1, 2, size, keys) if transposed else (1, 2, keys, size)]
    caches = [normal(r, *shape) for shape in shapes]
    news = [normal(r, *shape[:axis], 1, *shape[axis + 1 :]) for shape, axis in zip(shapes, axes)]
    starts = [r.x("int32", (4,), (np.arange(4) == axis) * position) for axis in axes]
    k, v = (r.op("DYNAMIC_UPDATE_SLICE", list(inputs)) for inputs in zip(caches, news, starts))
    scores = r.op("BATCH_MATMUL", [normal(r, 1, 2, 3, size, spread=0.3), k], adj_y=True)
    scores = r.op("ADD", [scores, r.x(dtype, (keys,), window(keys, position - 150, position + 1))])
    return [k, v, r.op("BATCH_MATMUL", [r.op("SOFTMAX", [scores], beta=1.0), v], adj_y=transposed)]


@variants("decoder_layer", F, {"int8": {"kind": "int8"}}, core=F)
@variants("decoder_layer", F, {"float16": {"kind": "float16"}})
def decoder_layer(r, dtype, kind, width=256, size=128, keys=260, position=137):
    """One token, with a rotary embedding. The first two inputs and outputs are the KV cache."""
    heads, shape = width // size, (1, 1, width)
    caches, x = [normal(r, 1, keys, heads, size) for _ in range(2)], normal(r, *shape)
    cos, sin = (r.x(dtype, (size,), f(np.tile(np.arange(size // 2), 2))) for f in (np.cos, np.sin))
    start, mask = r.x("int32", (4,), [0, position, 0, 0]), r.x(dtype, (keys,), window(keys, 0, position + 1))

    def rms_norm(x):
        y = normalized(r, x, shape, variance="rms", form="centred")
        return r.op("MUL", [y, number(r.random.normal(1, 0.3, width))])

    def rotated(x):
        front, back = (r.op("SLICE", [x, const([0, 0, 0, i]), const([1, 1, heads, size // 2])]) for i in (0, size // 2))
        turned = r.op("CONCATENATION", [r.op("NEG", [back]), front], axis=3)
        return r.op("ADD", [r.op("MUL", [x, cos]), r.op("MUL", [turned, sin])])

    y = rms_norm(x)
    q, k, v = (reshape(r, projected(r, y, width, width, kind, False), 1, 1, heads, size) for _ in range(3))
    k, v = (r.op("DYNAMIC_UPDATE_SLICE", [cache, new, start]) for cache, new in zip(caches, (rotated(k), v)))
    y = attend(r, rotated(q), k, v, (1, heads, heads, 1, keys, size, size), between=lambda x: r.op("ADD", [x, mask]))
    x = r.op("ADD", [x, projected(r, y, width, width, kind, False)])
    y = rms_norm(x)
    gate, up = (projected(r, y, 400, width, kind, False) for _ in range(2))
    y = r.op("MUL", [r.op("MUL", [gate, r.logistic(gate)]), up])
    return [k, v, r.op("ADD", [x, projected(r, y, width, 400, kind, False)])]
