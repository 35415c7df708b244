"""Boxes with classes and scores, after non-maximum suppression, as TFLite_Detection_PostProcess gives them."""

from collections.abc import Sequence

import numpy as np

from tflrun.metadata.labels import fitting, is_placeholder
from tflrun.ops.detection.postprocess import POST_PROCESS, class_count
from tflrun.tasks.decoders.base import Decoding, Output, named

NEEDS = "boxes [1, N, 4], classes [1, N] and scores [1, N], or the head of a YOLO or of a MediaPipe detector"
_THRESHOLD = 0.3


def decode(decoding: Decoding) -> bool:
    outputs, viewport = decoding.outputs, decoding.viewport
    boxes = next((x for x in outputs if x.stored.ndim == 3 and x.stored.shape[::2] == (1, 4)), None)
    if boxes is None or len(pair := [x for x in outputs if x.stored.shape == boxes.stored.shape[:2]]) != 2:
        return False
    classes, scores = sorted(pair, key=_unlike_classes)
    if not decoding.forced and all(_unlike_classes(classes)):
        return False
    values, ids, threshold = scores.real.ravel(), classes.real.ravel(), decoding.threshold(scores, _THRESHOLD)
    if (calibrated := decoding.calibrated(scores, ids)) is not None:
        values = calibrated
    corners = _corners(decoding, boxes)
    valid = np.isfinite(ids) & np.isfinite(corners).all(axis=(1, 2))
    if count := next((x for x in outputs if x.stored.shape in ((), (1,))), None):
        valid &= np.arange(len(values)) < count.real.item()
    kept = [i for i in np.argsort(-values, kind="stable").tolist() if valid[i] and values[i] >= threshold]
    if not kept and valid.any():
        decoding.answer.notes.append(f"The best score is {values[valid].max():.2g}; --threshold is {threshold:g}.")
    labels = _labels(decoding, classes, [int(ids[i]) for i in kept])
    decoding.answer.result["detections"] = [
        named(labels, int(ids[i])) | {"score": values[i].item(), "box": box.round(4).ravel().tolist()}
        for i, box in zip(kept, np.clip(viewport.points(corners[kept]), 0, viewport.size))
    ]
    return True


def _unlike_classes(output: Output) -> tuple[bool, ...]:
    """Models list classes and scores in either order. These are the signs against classes, the surest first."""
    op, values = output.producer, output.real
    placed = op is not None and op.name == POST_PROCESS and op.outputs[1].index == output.spec.index
    titled = output.spec.metadata.get("name", "").lower() in ("category", "classes")
    return not placed, not titled, bool((values != np.round(values.astype(float))).any())


def _corners(decoding: Decoding, boxes: Output) -> np.ndarray:
    """[N, 2, 2]: normalised (x, y) at the top left and at the bottom right."""
    metadata = boxes.spec.metadata
    pairs = boxes.real[0].astype(float)[:, metadata.get("order", [1, 0, 3, 2])].reshape(-1, 2, 2)
    if metadata.get("form", "corners") != "corners":
        pairs[:, 0] -= pairs[:, 1] / 2 * (metadata["form"] == "centre and size")
        pairs[:, 1] += pairs[:, 0]
    if metadata.get("in_pixels") and decoding.picture:
        spec, axes = decoding.picture
        pairs /= spec.shape[axes.columns], spec.shape[axes.rows]
    return np.sort(pairs, axis=1)


def _labels(decoding: Decoding, output: Output, classes: Sequence[int]) -> Sequence[str]:
    """A detector's classes leave out the background, which label files often have on their first line."""
    labels, count = output.labels, class_count(output.producer)
    if not labels or count is None:
        return decoding.labels_covering(output, classes)
    if len(labels) == count + 1 and is_placeholder(labels[0]):
        return labels[1:]
    if len(labels) <= count or fitting(labels, count):
        return decoding.labels_for(output, count, hint=False)
    decoding.remark(f"There are {len(labels)} labels, but the model detects {count} classes: the rest go unused.")
    return labels
