"""A mask for each box: a weighted sum of the model's prototypes, where it is above 0 within the box.

In the answer, a mask is COCO's uncompressed run-length encoding: `size` is the height and the width, and `counts` the
lengths of the runs of pixels outside and inside by turns, column by column.
"""

from typing import Any

import numpy as np

from tflrun.tasks.decoders.base import Decoding
from tflrun.tasks.decoders.heads.base import Head
from tflrun.tasks.decoders.heads.yolo import mask_axis
from tflrun.tasks.media.pictures import Viewport


def add(decoding: Decoding, head: Head, stored: np.ndarray, coefficients: np.ndarray, boxes: np.ndarray) -> None:
    """Give each detection its `mask`, and the answer the `segments` of their classes. One without a pixel goes."""
    assert head.prototypes is not None
    result, viewport = decoding.answer.result, decoding.viewport
    if viewport.size == (1, 1):  # there is no picture
        viewport, boxes = Viewport(head.size, (0, 0, *head.size)), boxes * (head.size * 2)
    maps = np.moveaxis(stored[0], mask_axis(head.prototypes, head.size) - 1, 2)
    covered: dict[int, np.ndarray] = {}
    for item, weights, edges in zip(result["detections"], coefficients, np.ceil(boxes).astype(int).tolist()):
        left, top, right, bottom = edges
        (rows, down), (columns, across) = _taps(viewport, 1, maps, top, bottom), _taps(viewport, 0, maps, left, right)
        inside = across @ (head.prototypes.real(maps[rows, columns]) @ weights.astype(np.float32)).T @ down.T > 0
        if not inside.any():
            continue
        item["mask"] = _encoded(inside, left, top, viewport.size)
        if item["index"] not in covered:
            covered[item["index"]] = np.zeros(viewport.size, bool)
        covered[item["index"]][left:right, top:bottom] |= inside
    result["detections"] = [item for item in result["detections"] if "mask" in item]
    labels = {item["index"]: item["label"] for item in result["detections"]}
    counts = sorted(((np.count_nonzero(x), i) for i, x in covered.items()), key=lambda pair: (-pair[0], pair[1]))
    area = viewport.size[0] * viewport.size[1]
    result["segments"] = [{"index": i, "label": labels[i], "pixels": int(n), "share": n / area} for n, i in counts]


def decoded(mask: dict[str, Any]) -> np.ndarray:
    """[height, width] of bools."""
    return (np.arange(len(mask["counts"])) % 2 == 1).repeat(mask["counts"]).reshape(mask["size"][::-1]).T


def _taps(viewport: Viewport, axis: int, maps: np.ndarray, start: int, end: int) -> tuple[slice, np.ndarray]:
    """The map's columns (axis 0) or rows that these of the picture read, and the matrix that interpolates them."""
    count, (near, far) = maps.shape[1 - axis], viewport.window[axis::2]
    places = np.clip((np.arange(start, end) + 0.5 - near) / (far - near) * count - 0.5, 0, count - 1)
    first, last = (int(places[0]), min(int(places[-1]) + 2, count)) if len(places) else (0, 0)
    weights = np.maximum(1 - np.abs(places[:, None] - np.arange(first, last)), 0)
    seen = viewport.cells(axis, count)[start:end, None] >= 0
    return slice(first, last), (weights * seen).astype(np.float32)


def _encoded(inside: np.ndarray, left: int, top: int, size: tuple[int, int]) -> dict[str, Any]:
    """`inside` is [columns, rows] of the box with this corner."""
    width, height = size
    columns, rows = np.nonzero(np.diff(inside, axis=1, prepend=False, append=False))
    changes, times = np.unique_counts((columns + left) * height + rows + top)
    changes = changes[(times == 1) & (changes < width * height)]  # a run may go on in the next column
    return {"size": [height, width], "counts": np.diff(changes, prepend=0, append=width * height).tolist()}
