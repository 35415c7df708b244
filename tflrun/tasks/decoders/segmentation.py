"""A mask of classes, from a map of class indices or of scores."""

import numpy as np

from tflrun.tasks.decoders.base import Decoding, Output, are_probabilities, named

NEEDS = "a map of classes or of scores"
_THRESHOLD = 0.5


def decode(decoding: Decoding) -> bool:
    found = next(((x, maps) for x in decoding.outputs if (maps := _maps(decoding, x)) is not None), None)
    if found is None:
        return False
    output, maps = found
    if maps.shape[2] > 1:
        mask, labels = maps.argmax(axis=2), decoding.labels_for(output, maps.shape[2])
    elif maps.dtype.kind == "f":
        mask, names = (maps[..., 0] > decoding.threshold(output, _THRESHOLD)).astype(np.uint8), output.labels or ()
        labels = ["background", *(names or ["foreground"])] if len(names) < 2 else decoding.labels_for(output, 2)
    else:
        mask, op = maps[..., 0].astype(np.int64, copy=False), output.producer
        if op and op.name == "ARG_MAX" and op.inputs[0].shape[:-1] == output.stored.shape:
            labels = decoding.labels_for(output, op.inputs[0].shape[-1])
        else:
            labels = decoding.labels_covering(output, [int(mask.max())])
    shown = mask[decoding.viewport.covered(1, mask.shape[0]), decoding.viewport.covered(0, mask.shape[1])]
    classes, counts = (numbers.tolist() for numbers in _histogram(shown))
    decoding.answer.mask = mask
    decoding.answer.result["segments"] = [
        named(labels, i) | {"pixels": count, "share": count / shown.size}
        for count, i in sorted(zip(counts, classes), key=lambda pair: (-pair[0], pair[1]))
    ]
    return True


def _maps(decoding: Decoding, output: Output) -> np.ndarray | None:
    """[height, width, channels], if the output looks like a segmentation or one is asked for."""
    stored = output.stored
    if stored.ndim not in (3, 4) or stored.shape[0] != 1:
        return None
    layouts = [stored[0, ..., None]] if stored.ndim == 3 else [stored[0], stored[0].transpose(1, 2, 0)]
    if decoding.picture and decoding.picture[1].channels_first:
        layouts.reverse()
    maps = next((maps for maps in layouts if _has_aspect_ratio(decoding, maps)), None)
    if decoding.forced:
        return output.spec.real(layouts[0] if maps is None else maps)
    if maps is None or not (decoding.single or output.spec.metadata.get("files")):
        return None
    maps, channels = output.spec.real(maps), maps.shape[2]
    if channels == 1:
        top = 1 if maps.dtype.kind == "f" else 255
        return maps if output.labels or (maps.min() >= 0 and maps.max() <= top) else None
    return (
        maps if output.labels or (channels != 3 and channels <= 256) or are_probabilities(output.spec, maps) else None
    )


def _has_aspect_ratio(decoding: Decoding, maps: np.ndarray) -> bool:
    """Whether its first two axes could be the rows and columns of the model's picture."""
    if decoding.picture is None or min(maps.shape[:2]) < 2:
        return False
    source, axes = decoding.picture
    scales = maps.shape[0] / source.shape[axes.rows], maps.shape[1] / source.shape[axes.columns]
    return source.shape_signature[axes.rows] == -1 or (min(scales) >= 1 / 8 and max(scales) < 1.1 * min(scales))


def _histogram(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its classes, and how many pixels each has. Counting in bins is several times as fast as sorting."""
    if mask.min() < 0 or mask.max() > mask.size:
        return np.unique_counts(mask)
    counts = np.bincount(mask.ravel())
    return np.flatnonzero(counts), counts[counts > 0]
