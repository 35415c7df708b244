"""The answer of the boxes that a tail has kept, with their keypoints or masks."""

from typing import Any

import numpy as np

from tflrun.tasks.decoders.base import Decoding, Output, named
from tflrun.tasks.decoders.heads import masks
from tflrun.tasks.decoders.heads.base import Head
from tflrun.tasks.decoders.heads.coco import COCO
from tflrun.tasks.decoders.heads.tail import Kept
from tflrun.tasks.decoders.skeletons import COCO_BODY


def decode(decoding: Decoding, head: Head, output: Output, kept: Kept) -> None:
    result, viewport = decoding.answer.result, decoding.viewport
    rows = kept.rows[np.isfinite(kept.rows).all(axis=1)].astype(float)
    classes, result["threshold"] = rows[:, 5].astype(int).tolist(), head.threshold
    labels = decoding.labels_for(output, head.classes) if head.classes else decoding.labels_covering(output, classes)
    if not labels and (labels := head.names) is COCO:
        decoding.remark("The model has 80 classes and no names: taking COCO's. --labels gives others.")
    if not classes:
        decoding.answer.notes.append(f"The best score is {kept.best:.2g}; --threshold is {head.threshold:g}.")
    corners = np.sort(rows[:, :4].reshape(-1, 2, 2), axis=1) / head.size
    decoding.answer.unclipped = unclipped = viewport.points(corners).reshape(-1, 4)
    boxes = np.clip(unclipped, 0, viewport.size * 2)
    result["detections"] = detections = [
        named(labels, index) | {"score": score, "box": box}
        for index, score, box in zip(classes, rows[:, 4].tolist(), boxes.round(4).tolist())
    ]
    if head.prototypes and kept.prototypes is not None:
        masks.add(decoding, head, kept.prototypes, rows[:, 6:], boxes)
    elif head.keypoints:
        keypoints = _keypoints(decoding, head, rows[:, 6:].reshape(-1, *head.keypoints), classes)
        if head.task == "pose":
            result["poses"] = [item | {"keypoints": points} for item, points in zip(detections, keypoints)]
        else:
            result["detections"] = [item | {"keypoints": points} for item, points in zip(detections, keypoints)]


def _keypoints(decoding: Decoding, head: Head, table: np.ndarray, classes: list[int]) -> list[list[dict[str, Any]]]:
    """Some exports normalise the boxes but not the keypoints. A keypoint without a score of its own gets 1."""
    count, places = table.shape[1], table[..., :2]
    places = places / head.size if places.any() and np.median(np.abs(places[places != 0])) > 2 else places
    places = decoding.viewport.points(places)
    if head.task == "pose":  # Ultralytics clips them as it does boxes; MediaPipe's crops need those beyond the edge
        places = np.clip(places, 0, decoding.viewport.size)
    scores: Any = table[..., 2] if table.shape[2] == 3 else np.ones(table.shape[:2])
    usual = COCO_BODY.names if count == len(COCO_BODY.names) else ()
    return [
        [
            named(head.keypoint_names.get(index, usual), i) | {"x": x, "y": y, "score": score}
            for i, ((x, y), score) in enumerate(zip(points, own))
        ]
        for index, points, own in zip(classes, places.round(4).tolist(), scores.tolist())
    ]
