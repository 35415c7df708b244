"""Float layers whose weights are dequantised constants, which kernels read as narrow as the file has them."""

from dataclasses import replace

import numpy as np

from cases.base import case, variants
from cases.weights import OPTIMISED, activations, blockwise, layer, weights_of
from tools.builder import Tensor, const

KINDS = {kind: {"kind": kind} for kind in ("float16", "int8", "uint8", "int4", "int2")}


def narrow(r, kind, shape, axis=0):
    if kind == "float16":
        return const(r.random.normal(0, np.sqrt(shape[axis] / np.prod(shape)), shape), kind)
    spec = weights_of(r, kind, shape, np.prod(shape) // shape[axis], axis, per_channel=kind != "uint8")
    return replace(spec, zero=121, data=spec.data.view(np.uint8)) if kind == "uint8" else spec


def dequantized(r, kind, shape, axis=0):
    return r.op("DEQUANTIZE", [narrow(r, kind, shape, axis)], Tensor("float32", shape))


@variants("narrow-weights", ("float32",), KINDS)
def _(r, dtype, kind):
    x, picture = r.x(dtype, (7, 64)), r.x(dtype, (1, 5, 6, 16))
    return [
        r.op("FULLY_CONNECTED", [x, dequantized(r, kind, (37, 64)), None]),
        r.op("FULLY_CONNECTED", [r.x(dtype, (1, 21)), dequantized(r, kind, (6, 21)), None]),
        r.op("BATCH_MATMUL", [x, dequantized(r, kind, (64, 18), axis=1)]),
        r.op(
            "CONV_2D", [picture, dequantized(r, kind, (20, 3, 3, 16)), const([0] * 20, dtype)], stride_h=1, stride_w=2
        ),
        r.op("GATHER", [dequantized(r, kind, (10, 7)), r.x("int32", (3,), [9, 0, 3])]),
    ]


@case("tied-embedding", ("float32",), core=("float32",))
def _(r, dtype):
    table = dequantized(r, "int4", (50, 96))
    rows = r.op("EMBEDDING_LOOKUP", [r.x("int32", (9,), r.random.integers(0, 50, 9)), table], Tensor())
    hidden = r.op("FULLY_CONNECTED", [rows, dequantized(r, "float16", (96, 96)), None])
    return r.op("FULLY_CONNECTED", [hidden, table, None])


@variants("FULLY_CONNECTED-deep-rows", ("int8",), {kind: {"kind": kind} for kind in ("int8", "int4")}, core=("int8",))
def _(r, dtype, kind):
    return layer(r, "FULLY_CONNECTED", r.x(dtype, (11, 4272)), (21, 4272), kind)


FEW_ROWS = {  # the rows, units and depth; the weights; and the options of a dynamic-range layer
    "int8": ((1, 75, 576), "int8", {}),
    "int8-asymmetric": ((3, 1100, 1552), "int8", {"asymmetric_quantize_inputs": True}),
    "int4": ((2, 333, 2080), "int4", {"fused_activation_function": "RELU"}),
    "int4-asymmetric": ((1, 41, 96), "int4", {"asymmetric_quantize_inputs": True, "per_channel": False}),
    "int4-blocks": ((4, 700, 576), "int4", {"block": 32}),
    "int4-long-blocks": ((1, 37, 8192), "int4", {"block": 128}),
    "float32": ((1, 131, 4100), "float32", None),
    "float16": ((3, 1001, 72), "float16", None),
    "int8-weights-only": ((2, 129, 528), "int8", None),
    "int4-weights-only": ((1, 129, 544), "int4", None),
}


@variants("few-rows", ("float32",), {label: {"form": form} for label, form in FEW_ROWS.items()})
def _(r, dtype, form):
    (rows, *shape), kind, options = form
    x, shape = activations(r, dtype, (rows, shape[1])), tuple(shape)
    if options is None:
        floats = const(r.random.normal(0, 0.02, shape), dtype)
        weights = floats if kind == dtype else dequantized(r, kind, shape)
        return r.op("FULLY_CONNECTED", [x, weights, r.constant(Tensor(dtype, shape[:1]))])
    if "block" in options:
        r.resolver, options = OPTIMISED, {"weights": blockwise(r, kind, shape, options["block"])}
    return layer(r, "FULLY_CONNECTED", x, shape, kind, **options)
