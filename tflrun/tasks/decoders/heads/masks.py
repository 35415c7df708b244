"""A mask for each box: a weighted sum of the model's prototypes, where it is above 0 within the box.

In the answer, a mask is COCO's uncompressed run-length encoding: `size` is the height and the width, and `counts` the
lengths of the runs of pixels outside and inside by turns, column by column.
"""

from typing import Any, NamedTuple

import numpy as np

from tflrun.tasks.decoders.base import Decoding
from tflrun.tasks.decoders.heads.base import Head
from tflrun.tasks.decoders.heads.yolo import mask_axis
from tflrun.tasks.media.pictures import Viewport


class _Axis(NamedTuple):
    """Linear interpolation from the prototypes' `span` to a box's pixels. BLAS's threads make a matrix slower."""

    span: slice
    cells: np.ndarray  # [2, pixels], within the span
    shares: np.ndarray  # [2, pixels, 1]; 0 for a pixel that the model did not see

    @classmethod
    def of(cls, viewport: Viewport, axis: int, maps: np.ndarray, start: int, end: int) -> "_Axis":
        count, (near, far) = maps.shape[1 - axis], viewport.window[axis::2]
        places = (np.arange(start, end) + 0.5 - near) / (far - near) * count
        fraction, low = np.modf(np.clip(places - 0.5, 0, count - 1))
        cells = np.minimum([low, low + 1], count - 1).astype(int)
        first, shares = cells.min(initial=count), np.array([1 - fraction, fraction]) * (places >= 0) * (places < count)
        return cls(slice(first, cells.max(initial=0) + 1), cells - first, shares[..., None].astype(np.float32))

    def enlarged(self, x: np.ndarray) -> np.ndarray:
        """Along the first axis of a matrix."""
        return x[self.cells[0]] * self.shares[0] + x[self.cells[1]] * self.shares[1]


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
        down, across = _Axis.of(viewport, 1, maps, top, bottom), _Axis.of(viewport, 0, maps, left, right)
        logits = np.einsum("yxc,c->yx", head.prototypes.real(maps[down.span, across.span]), weights.astype(np.float32))
        inside = across.enlarged(np.ascontiguousarray(down.enlarged(logits).T)) > 0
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


def _encoded(inside: np.ndarray, left: int, top: int, size: tuple[int, int]) -> dict[str, Any]:
    """`inside` is [columns, rows] of the box with this corner."""
    width, height = size
    columns, rows = np.divmod(np.flatnonzero(np.diff(inside, prepend=False, append=False)), inside.shape[1] + 1)
    changes, times = np.unique_counts((columns + left) * height + rows + top)
    changes = changes[(times == 1) & (changes < width * height)]  # a run may go on in the next column
    return {"size": [height, width], "counts": np.diff(changes, prepend=0, append=width * height).tolist()}
