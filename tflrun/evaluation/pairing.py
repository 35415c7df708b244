"""The layers of a graph, and which of a twin's is the same.

A converter renames tensors, reorders branches and fuses activations, so neither names nor positions settle that alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflrun.core.ir import Graph, Operator, Shape

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_FUSIBLE = ("RELU", "RELU6", "RELU_N1_TO_1")
_SAMPLED = 1024  # elements of a tensor
_SAME_KIND, _SAME_NAME, _SAME_PLACE = 0.5, 0.25, 0.25  # each adds to the correlation of the values
_ENOUGH = 0.74


@dataclass(frozen=True)
class Layer:
    """A tensor of real numbers that depends on the inputs. The conversions that follow it count as its own."""

    op: Operator | None  # None for an input
    name: str
    kind: str  # the operator's name; for an activation that a twin may have fused, that of the one before it
    tensor: int  # behind the conversions


def layers_of(graph: Graph) -> list[Layer]:
    consumers, producers, live = graph.consumers(), graph.producers(), set(graph.inputs)
    made: list[tuple[Operator | None, int]] = [(None, index) for index in graph.inputs]
    for op in graph.operators:
        if any(x.index in live for x in op.inputs):
            live.update(x.index for x in op.outputs)
            made += [(op, x.index) for x in op.outputs if op.name not in _CONVERSIONS]
    layers = []
    for maker, index in made:
        x, kind = graph.operands[index], maker.name if maker else "input"
        while len(readers := consumers.get(index, [])) == 1 and readers[0].name in _CONVERSIONS:
            index = readers[0].output.index
        if maker and kind in _FUSIBLE:
            kind = producers.get(maker.inputs[0].index, maker).name
        if (x.scale or x.dtype.kind == "f") and not x.unsupported:
            layers.append(Layer(maker, x.name, kind, index))
    return layers


def fingerprint(values: np.ndarray) -> tuple[Shape, np.ndarray]:
    """A tensor's shape, and the same few of its elements for every tensor of that size."""
    places = np.random.default_rng(0).integers(values.size, size=_SAMPLED) if values.size > _SAMPLED else slice(None)
    return values.shape, np.nan_to_num(values.ravel()[places].astype(float), posinf=0, neginf=0)


Probes = Sequence[Sequence[tuple[Shape, np.ndarray]]]  # for a few samples, each layer's fingerprint


def pair(ours: Sequence[Layer], our_probes: Probes, theirs: Sequence[Layer], their_probes: Probes) -> dict[int, int]:
    """Positions in `ours`, in order, with those in `theirs`. Among layers of one shape, the most alike pair first."""
    pairs, their_groups = {}, _by_shape(their_probes)
    for shapes, rows in _by_shape(our_probes).items():
        if not (columns := their_groups.get(shapes)):
            continue
        likeness = _unit_vectors(our_probes, rows) @ _unit_vectors(their_probes, columns).T
        likeness += _signs([ours[i] for i in rows], [theirs[i] for i in columns])
        for _ in range(min(likeness.shape)):
            row, column = np.unravel_index(likeness.argmax(), likeness.shape)
            if likeness[row, column] < _ENOUGH:
                break
            pairs[rows[row]] = columns[column]
            likeness[row], likeness[:, column] = -np.inf, -np.inf
    return dict(sorted(pairs.items()))


def _by_shape(probes: Probes) -> dict[tuple[Shape, ...], list[int]]:
    groups = defaultdict(list)
    for position, prints in enumerate(zip(*probes)):
        if any(values.size for _, values in prints):
            groups[tuple(shape for shape, _ in prints)].append(position)
    return groups


def _unit_vectors(probes: Probes, positions: Sequence[int]) -> np.ndarray:
    """Centred and normalised, so that their products are correlations."""
    vectors = np.stack([np.concatenate([probe[i][1] for probe in probes]) for i in positions])
    vectors -= vectors.mean(axis=1, keepdims=True)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)


def _signs(ours: Sequence[Layer], theirs: Sequence[Layer]) -> np.ndarray:
    """What speaks for each pair besides the values, which say nothing behind a layer that is ruined."""
    kinds, names, places = (np.equal.outer(a, b) for a, b in zip(_traits(ours), _traits(theirs)))
    inputs = np.not_equal.outer(*([layer.op is None for layer in side] for side in (ours, theirs)))
    return np.where(inputs, -np.inf, _SAME_KIND * kinds + _SAME_NAME * names + _SAME_PLACE * (kinds & places))


def _traits(layers: Sequence[Layer]) -> list[np.ndarray]:
    """Kinds, names and places. A place is the same only among equally many of a kind."""
    kinds = [layer.kind for layer in layers]
    places = [f"{kinds[:i].count(kind)} of {kinds.count(kind)}" for i, kind in enumerate(kinds)]
    return [np.array(column, object) for column in (kinds, [layer.name for layer in layers], places)]
