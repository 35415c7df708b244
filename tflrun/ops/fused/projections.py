"""PROJECTIONS: (x, weights, bias, weights, bias, ...), with an output for each pair, computed as one product.

The option `layers` has for each pair the FULLY_CONNECTED or BATCH_MATMUL of the file. They differ in nothing else.
"""

from dataclasses import replace

import numpy as np

from tflrun.core.ir import Operator
from tflrun.kernels.expr import Value, constant
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.gemm.stacked import Stacked
from tflrun.kernels.window.geometry import Window
from tflrun.ops.linear import weighted
from tflrun.ops.linear.operands import block_size, is_hybrid, stored_scales
from tflrun.ops.linear.product import Product, arranged
from tflrun.ops.registry import REGISTRY, Lowering, define_fused

PROJECTIONS = "PROJECTIONS"
MOST_LAYERS = 6  # each takes pointers among a kernel's arguments


def _reference(op: Operator, x: np.ndarray, *arrays: np.ndarray | None) -> list[np.ndarray]:
    return [
        REGISTRY[layer.name].reference(layer, x.reshape(layer.inputs[0].shape), weights)
        + (0 if bias is None else bias.ravel())
        for layer, weights, bias in zip(op.options["layers"], arrays[::2], arrays[1::2])
    ]


def _as_one(layers: list[Operator]) -> Operator:
    """The first layer with the scales of all, which is what `weighted` reads of it."""
    x, weights = layers[0].inputs[:2]
    if is_hybrid(layers[0]) and weights.quantization:
        scales = [stored_scales(layer.inputs[1]) for layer in layers]
        if not block_size(weights):
            scales = [np.resize(own, layer.output.shape[-1]) for own, layer in zip(scales, layers)]
        weights = replace(weights, quantization=replace(weights.quantization, scales=np.concatenate(scales)))
    return replace(layers[0], operands=(x, weights))


def _lower(op: Operator, ctx: Lowering, x: Value, *values: Value) -> list[Value]:
    layers, parts = op.options["layers"], []
    for layer, weights in zip(layers, values[::2]):
        units = layer.output.shape[-1]
        if layer.name == "BATCH_MATMUL" and not layer.options.get("adj_y"):
            weights = weights.reshape((weights.size // units, units)).transpose((1, 0))
        parts.append(arranged(ctx, weights, (units, weights.size // units)))
    stacked, bias = Stacked.of(parts), None
    if any(op.operands[2::2]):
        each = zip(op.operands[2::2], parts)
        bias = constant(np.concatenate([b.value.ravel() if b else np.zeros(w.shape[0], np.float32) for b, w in each]))
    rows = x.size // stacked.columns
    product = Product(Convolution, Window(), x.reshape((rows, 1, 1, stacked.columns)), stacked)
    results = ctx.store(weighted.lowered(_as_one(layers), ctx, product, bias)).reshape((rows, stacked.shape[0]))
    return [results.slice(1, start, part.shape[0]) for start, part in zip(stacked.starts, parts)]


define_fused(PROJECTIONS, _reference, _lower, weights=tuple(range(1, 2 * MOST_LAYERS, 2)))
