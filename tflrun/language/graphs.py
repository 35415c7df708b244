"""A signature's graph with all that surrounds a step built in, so that tokens go in and a token comes out."""

from dataclasses import replace

import numpy as np

from tflrun.compiler.passes.prune import prune
from tflrun.core.extension import Extension
from tflrun.core.ir import Graph, ModelFile, Operand, Operator, Signature
from tflrun.errors import UnsupportedError
from tflrun.language import delta_rule
from tflrun.language.signatures import Entry, Signatures
from tflrun.language.source import Source
from tflrun.ops.control import CALL
from tflrun.ops.linear.operands import is_hybrid

LAST_CHOSEN = -1  # in the place of a token: the one that the step before has chosen, which the host need not know
_MASKED = -0.7  # times the largest float, as in LiteRT-LM: adding a score or another mask cannot overflow


def with_inputs(
    source: Source, signatures: Signatures, entry: Entry, chained: bool
) -> tuple[Extension, dict[str, Operand]]:
    """The entry's operators behind those that compute its other inputs from `tokens` and `input_pos`; and those two.

    If it is `chained`, there is a third input, `chosen`, which takes the place of a token that is LAST_CHOSEN.
    """
    g, given, length = Extension(entry.graph), entry.inputs, entry.length
    g.operands |= {x.index: x for x in (*given.values(), *entry.states.values())}
    tokens = given.get("tokens") or g.tensor(np.int32, (1, length))
    inputs = {"tokens": tokens, "input_pos": given["input_pos"]}
    if chained:
        inputs |= {"tokens": g.tensor(np.int32, (1,)), "chosen": g.tensor(np.int32, (1,))}
        follows = g.compare("EQUAL", inputs["tokens"], LAST_CHOSEN)
        token = g("SELECT_V2", follows, inputs["chosen"], inputs["tokens"], dtype=np.int32)
        g.feed(tokens, token if tokens.dtype == np.int32 else g("CAST", token, dtype=tokens.dtype))
    positions = given["input_pos"] if given["input_pos"].dtype == np.int32 else g("CAST", given["input_pos"], dtype="i")
    queries = g("RESHAPE", positions, [1, 1, length, 1])
    first = g("SLICE", queries, [0] * 4, [1] * 4) if length > 1 else queries
    for role, x in given.items():
        if role == "mask":
            _mask(g, x, g.compare("LESS_EQUAL", np.arange(x.shape[-1]).reshape(1, 1, 1, -1), queries))
        elif role == "local_mask":
            ages = g("SUB", queries, keys := _ring_positions(g, first, length, signatures.ring, x.shape[-1]))
            written = g.compare("GREATER_EQUAL", g("MINIMUM", keys, ages), 0)
            _mask(g, x, g("LOGICAL_AND", written, g.compare("LESS", ages, source.metadata.sliding_window)))
        elif role == "param_tensor":  # the start and the end of the new tokens, the end again, and zeros
            places = np.arange(x.size)
            g.feed(x, g("ADD", g("MUL", first, places < 3), np.isin(places, (1, 2)) * length))
        elif role in source.embedders:
            _embed(g, x, source.embedders[role], tokens, length)
    for op in entry.graph.operators:
        if delta_rule.is_delta_rule(op):
            delta_rule.expand(g, op)
        elif op.options.get("name") == b"odml.scaled_dot_product_attention":
            g.operators.append(replace(op, graphs=tuple(map(_with_transposed_keys, op.graphs))))
        else:
            g.operators.append(_asymmetric(op))
    return g, inputs


def _asymmetric(op: Operator) -> Operator:
    """A dynamic-range layer quantises its input as XNNPACK does, whatever the file says.

    The exporters ask for a symmetric range, which doubles the error and raises the perplexity by 2 to 4%.
    """
    if op.name == "FULLY_CONNECTED" and len(op.inputs) > 1 and op.outputs and is_hybrid(op):
        return replace(op, options={**op.options, "asymmetric_quantize_inputs": True})
    return op


def _with_transposed_keys(attention: Graph) -> Graph:
    """If there is one head of keys, the converter's decomposition has a RESHAPE where it must transpose them.

    LiteRT's reference kernels give wrong answers with it. XNNPACK has a kernel of its own for the composite.
    """
    if any(map(_moves_last_axis, attention.operators)):
        return attention
    g, values = Extension(attention), attention.inputs[2:3]
    for op in attention.operators:
        match [x.shape for x in op.inputs[:1] + op.outputs if op.name == "RESHAPE" and x.index not in values]:
            case [(1, length, 1, depth), after] if after == (1, 1, depth, length):
                g.add("TRANSPOSE", [op.inputs[0], [0, 2, 3, 1]], [op.output])
            case _:
                g.operators.append(op)
    return replace(attention, operands=g.operands, operators=tuple(g.operators))


def _moves_last_axis(op: Operator) -> bool:
    order = [n for x in op.inputs[1:] if op.name == "TRANSPOSE" and x.is_constant for n in x.value.ravel().tolist()]
    return bool(op.options.get("adj_y")) or order[-1:] != sorted(order)[-1:]


def _mask(g: Extension, mask: Operand, visible: Operand) -> None:
    if mask.dtype.kind == "f":
        values = (g.constant(x, mask.dtype) for x in (0, _MASKED * np.finfo(mask.dtype).max))
        visible = g("SELECT_V2", visible, *values, dtype=mask.dtype)
    elif mask.dtype != np.bool_:
        raise UnsupportedError(f"tflrun makes masks of floats or bools, not {mask.describe()}")
    g.feed(mask, visible)


def _ring_positions(g: Extension, first: Operand, length: int, ring: int, width: int) -> Operand:
    """The position of each key that a layer with a ring buffer attends to; negative for a slot that is still empty.

    The new keys either follow the buffer as further columns, or have been written into it.
    """
    appended = width == ring + length
    last = g("ADD", first, -1 if appended else length - 1)
    held = g("SUB", last, g("FLOOR_MOD", g("SUB", last, np.arange(ring)), ring))
    return g("CONCATENATION", held, g("ADD", first, np.arange(length)), axis=3) if appended else held


def _embed(g: Extension, embeddings: Operand, embedder: ModelFile, tokens: Operand, length: int) -> None:
    """Call the embedder's graph for this many tokens, or else one for fewer on each part of them."""
    graphs = [embedder.graphs[signature.graph] for signature in embedder.signatures.values()] or embedder.graphs[:1]
    simple = (graph for graph in graphs if len(graph.inputs) == len(graph.outputs) == 1)
    by_count = {graph.operands[graph.inputs[0]].size: graph for graph in simple}
    if not (count := max((n for n in by_count if n and length % n == 0), default=0)):
        raise UnsupportedError(f"the bundle's embedder has no signature for {length} tokens")
    graph, parts = by_count[count], []
    for start in range(0, length, count):
        ids = g("SLICE", g("RESHAPE", tokens, [length]), [start], [count])
        part = g.tensor(graph.operands[graph.outputs[0]].dtype)
        g.add(CALL, [g("RESHAPE", ids, graph.operands[graph.inputs[0]].shape)], [part], graph)
        parts.append(g("RESHAPE", part, [count, -1]))
    whole = g("CONCATENATION", *parts, axis=0) if len(parts) > 1 else parts[0]
    g.feed(embeddings, whole if whole.dtype == embeddings.dtype else g("CAST", whole, dtype=embeddings.dtype))


def finish(
    g: Extension, entry: Entry, inputs: dict[str, Operand], outputs: dict[str, Operand], index: int
) -> tuple[Graph, Signature]:
    """A graph with these inputs and outputs, and the entry's state, as graph `index` of a model."""
    given = {name: x.index for name, x in (inputs | entry.states).items()}
    results = {name: x.index for name, x in (outputs | entry.outputs).items() if name in outputs or name in given}
    graph = replace(entry.graph, operands=g.operands, operators=tuple(g.operators), index=index)
    graph = replace(graph, inputs=tuple(given.values()), outputs=tuple(results.values()))
    return prune(graph), Signature(index, given, results)
