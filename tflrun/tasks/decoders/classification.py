"""A classifier's top five."""

import re
from dataclasses import replace

import numpy as np

from tflrun.metadata.labels import fitting
from tflrun.tasks.decoders.base import LISTED, Decoding, Output, are_probabilities, named

NEEDS = "a vector of scores"
_TOP = 5
_IMAGENET = (1000, 1001)
_EMBEDDING = re.compile(r"embed|descriptor|feature.?vector|^features?$", re.IGNORECASE)
_COORDINATES = re.compile(r"landmark|key.?point|coord|(\b|_|b)box", re.IGNORECASE)


def decode(decoding: Decoding) -> bool:
    outputs = [_as_vector(decoding, output) for output in decoding.outputs]
    vectors = [output for output in outputs if output.stored.size == max(output.stored.shape, default=1)]
    chosen = [output for output in vectors if output.labels and fitting(output.labels, output.stored.size)]
    vectors = [output for output in vectors if output.stored.size > 1]
    chosen = chosen or [output for output in vectors if are_probabilities(output.spec, output.real.ravel())]
    if not chosen and vectors:
        if decoding.forced or (decoding.single and vectors[0].labels):
            chosen = vectors
        elif meaning := decoding.single and decoding.picture and _other_meaning(decoding, vectors[0]):
            name = vectors[0].spec.name
            decoding.remark(f"'{name}' looks like {meaning}; --labels or --task classify ranks it as scores.")
        elif decoding.single and decoding.picture:
            chosen = vectors
    for output in chosen:
        _rank(decoding, output)
    return bool(chosen)


def _rank(decoding: Decoding, output: Output) -> None:
    raw, spec = output.stored.ravel(), output.spec
    labels, scores = decoding.labels_for(output, raw.size), decoding.calibrated(output, np.arange(raw.size), raw.size)
    keys = raw if scores is None else scores
    best = _largest(keys)
    values, scale = [raw.item(i) for i in best], spec.scale or 1.0
    tops = [(x - spec.zero_point) * scale for x in values] if scores is None else [scores.item(i) for i in best]
    if decoding.sigmoid:
        tops = np.exp(-np.logaddexp(0, np.negative(tops))).tolist()
    items = [named(labels, i) | {"score": score, "raw": x} for i, score, x in zip(best, tops, values)]
    if (threshold := decoding.threshold(output, None)) is not None:
        output.summary["threshold"], items = threshold, [x for x in items if np.float32(x["score"]) >= threshold]
    output.summary["top"] = items


def _largest(keys: np.ndarray) -> list[int]:
    """The first of equals comes first, and NaN last. Picking five floats is several times as fast as sorting all."""
    if keys.dtype.kind != "f":
        return np.argsort(~keys, kind="stable")[:_TOP].tolist()
    left, best = keys.copy(), []
    for _ in range(min(_TOP, len(keys))):
        if not left.item(i := int(left.argmax())) > -np.inf:
            return np.argsort(-keys, kind="stable")[:_TOP].tolist()
        left[i] = -np.inf
        best.append(i)
    return best


def _as_vector(decoding: Decoding, output: Output) -> Output:
    """Scores by label: from a lone sigmoid for the second of two, or as means of rows, like audio frames."""
    shape, labels = output.stored.shape, output.labels
    if not labels or fitting(labels, output.stored.size) or output.real.dtype.kind != "f":
        return output
    if output.stored.size == 1 and decoding.head == "LOGISTIC" and fitting(labels, 2):
        scores = np.array([1 - output.real.item(), output.real.item()])
    elif len(shape) == 2 and shape[1] > 1 and fitting(labels, shape[1]):
        decoding.remark(f"The scores of '{output.spec.name}' are the means of its rows.")
        scores = output.real.mean(axis=0)
    else:
        return output
    return replace(output, stored=scores, spec=replace(output.spec, scale=0.0, zero_point=0))


def _other_meaning(decoding: Decoding, output: Output) -> str | None:
    """What a picture model's only vector holds, if it does not look like logits or scores."""
    assert decoding.picture is not None
    spec, values, size, sigmoid = output.spec, output.real.ravel(), output.stored.size, decoding.head == "LOGISTIC"
    if decoding.head in ("SOFTMAX", "LOG_SOFTMAX") or spec.metadata.keys() & {"threshold", "calibration"}:
        return None
    names = spec.metadata.get("name", ""), spec.name
    if decoding.head == "L2_NORMALIZATION" or any(map(_EMBEDDING.search, names)):
        return "an embedding"
    if size in _IMAGENET or size < 4:
        return None
    if any(map(_COORDINATES.search, names)):
        return "coordinates"
    if not sigmoid and (size % 64 == 0 or (size > LISTED and abs(np.linalg.norm(values.astype(float)) - 1) < 0.01)):
        return "an embedding"
    if values.dtype.kind != "f" or (size % 2 and size % 3) or (sigmoid and size <= LISTED):
        return None
    # Logits lie around 0, and most scores of a multi-label model near 0, but points around a picture's middle.
    median, (source, axes) = np.median(values), decoding.picture
    in_pixels = 16 < median < max(source.shape[axes.rows], source.shape[axes.columns])
    return "coordinates" if in_pixels or (0.2 < median < 0.8 and values.min() > -0.25 and values.max() < 1.25) else None
