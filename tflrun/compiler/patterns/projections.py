"""Float and dynamic-range layers with the same input and constant weights become PROJECTIONS: one wider product."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tflrun.compiler.patterns.matching import RESHAPES, Matcher, Mismatch, Read, broadcasting, expect
from tflrun.core.ir import Graph, Operand, Operator
from tflrun.kernels.strides import collapse, dense
from tflrun.ops.fused.projections import MOST_LAYERS, PROJECTIONS
from tflrun.ops.linear.operands import block_size, is_hybrid

_FEW_ROWS = 16  # below this, a product is bound by its weights, and gains nothing from sharing its input
_FOLDED_WEIGHTS = 1 << 21  # elements of the largest matrix that is copied to fold a gain into it
_EPILOGUES = ("ADD", "SUB", "MUL", "DIV", "GELU", "LOGISTIC", "TANH", "RELU", "RELU6", "HARD_SWISH", "LEAKY_RELU")


class _Layer(NamedTuple):
    operators: tuple[Operator, ...]  # the product, and perhaps the reshapes and the ADD of its bias
    bias: Operand | None

    @property
    def output(self) -> Operand:
        return self.operators[-1].output


def merge_projections(graph: Graph, untouched: Collection[str]) -> Graph:
    m, alike = Matcher(_without_affine(graph, untouched), untouched), defaultdict(list)
    for op in m.named("FULLY_CONNECTED", "BATCH_MATMUL"):
        if m.usable(op) and _is_projection(op) and not _has_epilogue(m, (layer := _layer(m, op)).output):
            alike[_kind(m, op)].append(layer)
    for found in alike.values():
        for layers in (found[first : first + MOST_LAYERS] for first in range(0, len(found) - 1, MOST_LAYERS)):
            replaced = tuple(op for layer in layers for op in layer.operators)
            first, products = replaced[0], [layer.operators[0] for layer in layers]
            operands = (
                first.inputs[0],
                *(x for op, layer in zip(products, layers) for x in (op.inputs[1], layer.bias)),
            )
            outputs, options = tuple(layer.output for layer in layers), {"layers": products}
            for op in replaced:
                m.put(op)
            originals = tuple(original for op in replaced for original in op.replaces or (op,))
            m.put(first, Operator(first.index, PROJECTIONS, operands, outputs, options, replaces=originals))
    return m.rewritten()


def _without_affine(graph: Graph, untouched: Collection[str]) -> Graph:
    """Fold a gain and a bias into a copy of a layer's weights, where it then has the same input as another layer.

    Converters fold a norm's gain into the projections that follow, but leave out those that have no bias of their own.
    """
    m = Matcher(graph, untouched)
    layers = [op for op in m.named("FULLY_CONNECTED") if m.usable(op) and _is_projection(op)]
    layers = [op for op in layers if op.inputs[1].dtype == np.float32 and not op.inputs[1].narrow]
    inputs = {m.source(Read.whole(op.inputs[0])).key for op in layers}
    for op in (op for op in layers if op.inputs[1].size <= _FOLDED_WEIGHTS and not _has_epilogue(m, op.output)):
        read, weights, bias = m.source(Read.whole(op.inputs[0])), op.inputs[1], op.optional(2)
        columns = collapse((op.inputs[0].size // weights.shape[1], weights.shape[1]), (0, 1))
        with suppress(Mismatch):
            found = {}
            for name in ("ADD", "MUL"):
                pair = m.arguments(read, name)
                for x, vector in zip(pair, pair[::-1]):
                    if vector.operand.is_constant and vector.axes == columns:
                        read, found[name] = x, vector.operand.value.ravel()
            expect(found and read.key in inputs and read.axes == dense(read.operand.size))
            skipped = [m.producers[m.source(Read.whole(op.inputs[0])).operand.index]]
            replaced = m.covered(op, [read.operand], skipped)
            offsets = weights.value @ found.get("ADD", np.zeros(weights.shape[1])).astype(np.float64)
            arrays = weights.value * found.get("MUL", 1), offsets + (bias.value.ravel() if bias else 0)
            operands = read.operand, *(m.new_constant(weights.name, x.astype(np.float32)) for x in arrays)
            m.put(op, replace(op, operands=operands, replaces=replaced))
    return m.rewritten()


def _is_projection(op: Operator) -> bool:
    x, weights = op.inputs[:2]
    constant = all(operand.is_constant for operand in op.inputs[1:]) and weights.dtype != np.uint8
    plain = weights.size and weights.size == np.prod(weights.shape[-2:]) and not op.options.get("adj_x")
    return bool(constant and plain and x.dtype == np.float32 and op.output.size >= _FEW_ROWS * op.output.shape[-1])


def _kind(m: Matcher, op: Operator) -> object:
    """Equal for layers that can be merged."""
    x, weights = op.inputs[:2]
    source = m.source(Read.whole(x))
    stored = weights.narrow or weights
    types = weights.dtype, stored.dtype, stored.packed, block_size(weights)
    asymmetric = is_hybrid(op) and bool(op.options.get("asymmetric_quantize_inputs"))
    return op.name, source.key, op.output.size // op.output.shape[-1], types, asymmetric


def _layer(m: Matcher, op: Operator) -> _Layer:
    """With the ADD of a bias, where the converter has left that apart."""
    path, units = [op], op.output.shape[-1]
    while not op.optional(2) and path[-1].output.index not in m.graph.outputs:
        readers = m.consumers[path[-1].output.index]
        if len(readers) != 1 or not m.usable(reader := readers[0]) or reader.output.size != op.output.size:
            break
        path.append(reader)
        if reader.name == "ADD":
            bias = next((x for x in reader.inputs if x.is_constant and x.size == units), None)
            columns = collapse((op.output.size // units, units), (0, 1))
            if bias and broadcasting(bias.shape, reader.output.shape) == columns:
                return _Layer(tuple(path), bias)
        if reader.name not in RESHAPES:
            break
    return _Layer((op,), op.optional(2))


def _has_epilogue(m: Matcher, y: Operand) -> bool:
    """Whether its own kernel would also do the elementwise work that follows. A merged one would not."""
    readers = m.consumers[y.index]
    return bool(readers) and all(
        _has_epilogue(m, op.output) if op.name in RESHAPES else op.name in _EPILOGUES for op in readers
    )
