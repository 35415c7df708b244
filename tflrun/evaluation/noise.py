"""Each layer's signal-to-noise ratio against a more precise twin: that of the whole run, and the layer's own.

For its own, the reference's layer is given the very inputs that the other's had, so no earlier noise counts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from tflrun.core.ir import Graph
from tflrun.evaluation.pairing import Layer, fingerprint, layers_of, pair
from tflrun.model import Model
from tflrun.predictor.runner import Arrays

EXACT = 120.0  # dB; less noise is only the rounding of float32, and counts as none
PROBES = 3  # the samples on which layers are paired


def precision(model: Model) -> tuple[float, int]:
    """Greater for the twin that has wider activations, or else wider weights."""
    operands = model.graph.operands
    widths = [
        (layer.op.output if layer.op else operands[layer.tensor]).dtype.itemsize for layer in layers_of(model.graph)
    ]
    return fmean(widths or [0]), sum(x.stored.nbytes for x in operands.values() if x.stored is not None)


class _Exposed:
    """A graph of a model, with some of its tensors as outputs."""

    def __init__(self, model: Model, graph: Graph, tensors: Iterable[int]) -> None:
        self.model = model._with_graph(replace(graph, outputs=tuple(tensors)))

    def __call__(self, feed: Arrays) -> list[np.ndarray]:
        self.model.reset()
        return [spec.real(array) for spec, array in zip(self.model.outputs, self.model.run(feed))]


def _cut(graph: Graph, tensors: Sequence[int]) -> Graph:
    """The graph with a further input for each of the tensors, which its readers take in its place."""
    first = max(graph.operands) + 1
    inputs = {index: replace(graph.operands[index], index=first + i) for i, index in enumerate(tensors)}
    operators = (
        replace(op, operands=tuple(x and inputs.get(x.index, x) for x in op.operands)) for op in graph.operators
    )
    added = {x.index: x for x in inputs.values()}
    return replace(
        graph, operands={**graph.operands, **added}, operators=tuple(operators), inputs=(*graph.inputs, *added)
    )


class Comparison:
    """Sums up the noise of `model` over samples. Each sample is a pair of feeds: its own, and the reference's."""

    def __init__(self, model: Model, reference: Model, probes: Sequence[Sequence[Arrays]]) -> None:
        self._layers, theirs = layers_of(model.graph), layers_of(reference.graph)
        self._ours = _Exposed(model, model.graph, (layer.tensor for layer in self._layers))
        self._theirs = _Exposed(reference, reference.graph, (layer.tensor for layer in theirs))
        our_prints, their_prints = (
            [[*map(fingerprint, run(feeds[side]))] for feeds in probes]
            for side, run in enumerate((self._ours, self._theirs))
        )
        self._pairs = pair(self._layers, our_prints, theirs, their_prints)
        self.unpaired = len(self._layers) - len(self._pairs)
        tensors = [theirs[position].tensor for position in self._pairs.values()]
        self._isolated = _Exposed(reference, _cut(reference.graph, tensors), tensors)
        self._sums = np.zeros((len(self._pairs), 2, 2))  # the whole run's and the layer's own; signal and noise

    def add(self, feed: Arrays, reference_feed: Arrays) -> None:
        if not self._pairs:
            return
        ours, theirs = self._ours(feed), self._theirs(reference_feed)
        pairs = [(ours[i], theirs[j]) for i, j in self._pairs.items()]
        specs = self._isolated.model.inputs[len(reference_feed) :]
        given = [spec.stored(x if x.shape == y.shape else y) for spec, (x, y) in zip(specs, pairs)]
        for sums, (x, y), alone in zip(self._sums, pairs, self._isolated([*reference_feed, *given])):
            sums += _powers(x, y), _powers(x, alone)

    def layers(self) -> list[dict[str, Any]]:
        return [
            _heading(self._layers[position]) | {"snr_db": _decibels(*whole), "own_snr_db": _decibels(*own)}
            for position, (whole, own) in zip(self._pairs, self._sums)
        ]


def _heading(layer: Layer) -> dict[str, Any]:
    op = layer.op
    return {"index": op and op.index, "operator": op.name if op else "input", "name": layer.name}


def _powers(values: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """Of the signal and the noise. Elements at which the reference is not finite, as in a mask, do not count."""
    if values.shape != reference.shape:  # it depends on the data
        return 0, 0
    finite = np.isfinite(reference)
    signal, noise = (x.astype(float).ravel() if finite.all() else x[finite].astype(float) for x in (reference, values))
    noise -= signal
    return signal @ signal, noise @ noise


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return EXACT
    return round(float(np.clip(10 * np.log10(signal / noise), -EXACT, EXACT)), 2) if signal / noise > 0 else -EXACT
