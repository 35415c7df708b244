"""What a model's outputs mean. The task follows from the metadata, the last operators, shapes and values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from tflrun.errors import InputError, Invalid
from tflrun.ir import Operator
from tflrun.metadata.calibration import Calibration
from tflrun.metadata.labels import fitting, is_placeholder
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.model import Model
from tflrun.ops.detection import POST_PROCESS, class_count
from tflrun.tasks.media.pictures import Viewport
from tflrun.tasks.media.pixels import layout

TASKS = ("auto", "classify", "segment", "detect", "pose", "raw")
JOINTS = (
    "nose",
    *(
        f"{side} {part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)
_TOP = 5
_LISTED = 16  # an output this small is shown whole
_THRESHOLDS = {"segment": 0.5, "detect": 0.3, "pose": 0.2}
_NEEDS = {
    "classify": "a vector of scores",
    "segment": "a map of classes or of scores",
    "detect": "boxes [1, N, 4], classes [1, N] and scores [1, N]",
    "pose": "keypoints [..., K, 3]",
}
_PASSING = ("QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE")
_IMAGENET = (1000, 1001)
_EMBEDDING = re.compile(r"embed|descriptor|feature.?vector|^features?$", re.IGNORECASE)
_COORDINATES = re.compile(r"landmark|key.?point|coord|(\b|_|b)box", re.IGNORECASE)
_UNIT = Viewport((1, 1), (0, 0, 1, 1))  # without a picture, positions are shares of the input


@dataclass
class Answer:
    result: dict[str, Any]  # for JSON
    mask: np.ndarray | None = None  # classes over the model's input
    notes: list[str] = field(default_factory=list)


@dataclass
class _Output:
    port: TensorSpec
    stored: np.ndarray
    producer: Operator | None
    labels: Sequence[str] | None
    summary: dict[str, Any]

    @property
    def real(self) -> np.ndarray:
        return self.port.real(self.stored)


class Reader:
    """Turns one model's outputs into answers. `labels` take the place of the model's own, and have to fit."""

    def __init__(
        self, model: Model, task: str = "auto", labels: Sequence[str] | None = None, threshold: float | None = None
    ) -> None:
        if task not in TASKS:
            raise InputError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
        if threshold is not None and np.isnan(threshold):
            raise InputError("threshold must be a number")
        self._task, self._given, self._threshold = task, labels, threshold
        self.remark: str | None = None  # on the labels, for all inputs
        producers = model.graph.producers()
        self._outputs = [(port, producers.get(port.index), labels or model.labels_of(port)) for port in model.outputs]
        last = self._outputs[0][1] if len(self._outputs) == 1 else None
        while last and last.name in _PASSING and last.inputs:
            last = producers.pop(last.inputs[0].index, None)
        self._last = last.name if last else None
        self._calibrations: dict[int, Calibration | str] = {}
        for port in model.outputs:
            try:
                if "calibration" in port.metadata:
                    self._calibrations[port.index] = Calibration(port.metadata, model.files)
            except Invalid as error:
                self._calibrations[port.index] = str(error)
        self._headings = [
            {"name": (model.signature is None and port.tensor_name) or port.name, "index": port.index}
            for port in model.outputs
        ]
        self._picture = next(((port, axes) for port in model.inputs if (axes := layout(port))), None)

    def __call__(self, arrays: Sequence[np.ndarray], viewport: Viewport | None = None) -> Answer:
        outputs = [
            _Output(port, array, producer, labels, heading | _summary(array))
            for (port, producer, labels), heading, array in zip(self._outputs, self._headings, arrays)
        ]
        usable = [output for output in outputs if output.stored.size and output.stored.dtype.kind in "biuf"]
        answer = Answer({"task": "raw", "outputs": [output.summary for output in outputs]})
        readers = {"detect": self._detect, "pose": self._pose, "segment": self._segment, "classify": self._classify}
        for task, read in readers.items():
            if self._task in ("auto", task) and read(usable, viewport, answer):
                answer.result["task"] = task
                return answer
        shapes = ", ".join(str(list(array.shape)) for array in arrays)
        if self._task in readers:
            raise InputError(f"the task '{self._task}' needs {_NEEDS[self._task]}, but the outputs are {shapes}")
        if self._given is not None and self._task != "raw":
            count = len(self._given)
            raise InputError(f"there are {count} labels, but no output has that many scores: they are {shapes}")
        return answer

    def _fitting(self, output: _Output, count: int, answer: Answer) -> Sequence[str]:
        labels = fitting(output.labels, count) if output.labels else ()
        if labels is None and output.labels:
            short = len(output.labels) == count - 1 and class_count(output.producer) is None
            hint = '; is "background" missing from the first line?' if short else ""
            self._misfit(f"{len(output.labels)} labels, but '{output.port.name}' has {count} classes{hint}", answer)
        return labels or ()

    def _covering(self, output: _Output, classes: Sequence[int], answer: Answer) -> Sequence[str]:
        if output.labels and classes and max(classes) >= len(output.labels):
            self._misfit(f"{len(output.labels)} labels, but '{output.port.name}' holds class {max(classes)}", answer)
            return ()
        return output.labels or ()

    def _detectable(self, output: _Output, classes: Sequence[int], answer: Answer) -> Sequence[str]:
        """A detector's classes leave out the background, which label files often have on their first line."""
        labels, count = output.labels, class_count(output.producer)
        if not labels or count is None:
            return self._covering(output, classes, answer)
        if len(labels) == count + 1 and is_placeholder(labels[0]):
            return labels[1:]
        if len(labels) <= count or fitting(labels, count):
            return self._fitting(output, count, answer)
        self._remark(
            f"There are {len(labels)} labels, but the model detects {count} classes: the rest go unused.", answer
        )
        return labels

    def _misfit(self, reason: str, answer: Answer) -> None:
        if self._given is not None:
            raise InputError(f"there are {reason}")
        self._remark(f"The model's labels go unused: there are {reason}", answer)

    def _remark(self, text: str, answer: Answer) -> None:
        self.remark = text
        answer.notes.append(text)

    def _bar(self, task: str, output: _Output, answer: Answer) -> float:
        bar = output.port.metadata.get("threshold", _THRESHOLDS[task]) if self._threshold is None else self._threshold
        answer.result["threshold"] = bar
        return bar

    def _calibrated(self, output: _Output, classes: np.ndarray, count: int | None, answer: Answer) -> np.ndarray | None:
        """None if the model has no usable calibration for the output's `count` classes."""
        calibration = self._calibrations.get(output.port.index)
        if isinstance(calibration, Calibration):
            if count is None or count - 1 <= calibration.lines <= count:  # an empty last line leaves no trace
                return calibration(output.real.ravel(), classes)
            calibration = f"it has {calibration.lines} lines for {count} classes"
        if calibration:
            self._remark(f"The model's score calibration goes unused: {calibration}.", answer)
        return None

    def _other_meaning(self, output: _Output) -> str | None:
        """What a picture model's only vector holds, if it has no labels and does not look like scores."""
        port, values, size = output.port, output.real.ravel(), output.stored.size
        if output.labels or self._task == "classify" or self._picture is None or _are_shares(port, values):
            return None
        if self._last in ("SOFTMAX", "LOG_SOFTMAX") or port.metadata.keys() & {"threshold", "calibration"}:
            return None
        names = port.metadata.get("name", ""), port.name
        if self._last == "L2_NORMALIZATION" or any(map(_EMBEDDING.search, names)):
            return "an embedding"
        if size in _IMAGENET or size < 4:
            return None
        if any(map(_COORDINATES.search, names)):
            return "coordinates"
        if size % 64 == 0 and self._last != "LOGISTIC":
            return "an embedding"
        if values.dtype.kind != "f":
            return None
        if size > _LISTED and self._last != "LOGISTIC" and abs(np.linalg.norm(values.astype(float)) - 1) < 0.01:
            return "an embedding"
        # Logits lie around 0, and most scores of a multi-label model near 0, but points around a picture's middle.
        middle, (source, axes) = np.median(values), self._picture
        in_pixels = 16 < middle < max(source.shape[axes.rows], source.shape[axes.columns])
        normalised = 0.2 < middle < 0.8 and values.min() > -0.25 and values.max() < 1.25
        if (size % 2 == 0 or size % 3 == 0) and (in_pixels or normalised):
            return "coordinates" if self._last != "LOGISTIC" or size > _LISTED else None
        return None

    def _classify(self, outputs: list[_Output], viewport: Viewport | None, answer: Answer) -> bool:
        outputs = [self._as_vector(output, answer) for output in outputs]
        vectors = [output for output in outputs if output.stored.size == max(output.stored.shape, default=1)]
        chosen = [output for output in vectors if output.labels and fitting(output.labels, output.stored.size)]
        vectors = [output for output in vectors if output.stored.size > 1]
        if not chosen:
            alone = len(self._outputs) == 1 and (self._picture or self._outputs[0][2])
            if alone and vectors and (meaning := self._other_meaning(vectors[0])):
                name = vectors[0].port.name
                self._remark(f"'{name}' looks like {meaning}; --labels or --task classify ranks it as scores.", answer)
                return False
            chosen = [output for output in vectors if alone or _are_shares(output.port, output.real.ravel())]
        for output in chosen or (vectors if self._task == "classify" else []):
            labels, raw, port = self._fitting(output, output.stored.size, answer), output.stored.ravel(), output.port
            scores = self._calibrated(output, np.arange(raw.size), raw.size, answer)
            keys = raw if scores is None else scores
            best = np.argsort(~keys if keys.dtype.kind in "biu" else -keys, kind="stable")[:_TOP]
            if scores is None:
                scores = (raw.astype(float) - port.zero_point) * (port.scale or 1.0)
            if (bar := port.metadata.get("threshold") if self._threshold is None else self._threshold) is not None:
                output.summary["threshold"] = answer.result["threshold"] = bar
                best = best[scores[best].astype(np.float32) >= bar]
            output.summary["top"] = [
                {"index": i, "label": _label(labels, i), "score": scores[i].item(), "raw": raw[i].item()}
                for i in best.tolist()
            ]
        return any("top" in output.summary for output in vectors + chosen)

    def _as_vector(self, output: _Output, answer: Answer) -> _Output:
        """Scores by label: from a lone sigmoid for the second of two, or as means of rows, like audio frames."""
        shape, labels = output.stored.shape, output.labels
        if not labels or fitting(labels, output.stored.size) or output.real.dtype.kind != "f":
            return output
        if output.stored.size == 1 and self._last == "LOGISTIC" and fitting(labels, 2):
            scores = np.array([1 - output.real.item(), output.real.item()])
        elif len(shape) == 2 and shape[1] > 1 and fitting(labels, shape[1]):
            self._remark(f"The scores of '{output.port.name}' are the means of its rows.", answer)
            scores = output.real.mean(axis=0)
        else:
            return output
        return replace(output, stored=scores, port=replace(output.port, scale=0.0, zero_point=0))

    def _segment(self, outputs: list[_Output], viewport: Viewport | None, answer: Answer) -> bool:
        found = next(((output, maps) for output in outputs if (maps := self._maps(output)) is not None), None)
        if found is None:
            return False
        output, maps = found
        if maps.shape[2] > 1:
            mask, labels = maps.argmax(axis=2), self._fitting(output, maps.shape[2], answer)
        elif maps.dtype.kind == "f":
            mask, names = (maps[..., 0] > self._bar("segment", output, answer)).astype(np.uint8), output.labels or ()
            labels = ["background", *(names or ["foreground"])] if len(names) < 2 else self._fitting(output, 2, answer)
        else:
            mask, op = maps[..., 0].astype(np.int64, copy=False), output.producer
            if op and op.name == "ARG_MAX" and op.inputs[0].shape[:-1] == output.stored.shape:
                labels = self._fitting(output, op.inputs[0].shape[-1], answer)
            else:
                labels = self._covering(output, [int(mask.max())], answer)
        viewport = viewport or _UNIT
        shown = mask[viewport.covered(1, mask.shape[0]), viewport.covered(0, mask.shape[1])]
        classes, counts = (numbers.tolist() for numbers in _counted(shown))
        answer.mask = mask
        answer.result["segments"] = [
            {"index": i, "label": _label(labels, i), "pixels": count, "share": count / shown.size}
            for count, i in sorted(zip(counts, classes), key=lambda pair: (-pair[0], pair[1]))
        ]
        return True

    def _maps(self, output: _Output) -> np.ndarray | None:
        """[height, width, channels], if the output looks like a segmentation or one is asked for."""
        stored = output.stored
        if stored.ndim not in (3, 4) or stored.shape[0] != 1:
            return None
        readings = [stored[0, ..., None]] if stored.ndim == 3 else [stored[0], stored[0].transpose(1, 2, 0)]
        if self._picture and self._picture[1].channels_first:
            readings.reverse()
        maps = next(filter(self._in_proportion, readings), None)
        if self._task == "segment":
            return output.port.real(readings[0] if maps is None else maps)
        if maps is None or (len(self._outputs) > 1 and not output.port.metadata.get("files")):
            return None
        channels = maps.shape[2]
        maps = output.port.real(maps)
        if channels == 1:
            top = 1 if maps.dtype.kind == "f" else 255
            return maps if output.labels or (maps.min() >= 0 and maps.max() <= top) else None
        if output.labels or (channels != 3 and channels <= 256) or _are_shares(output.port, maps):
            return maps
        return None

    def _in_proportion(self, maps: np.ndarray) -> bool:
        """Whether its first two axes could be the rows and columns of the model's picture."""
        if self._picture is None or min(maps.shape[:2]) < 2:
            return False
        source, axes = self._picture
        scales = maps.shape[0] / source.shape[axes.rows], maps.shape[1] / source.shape[axes.columns]
        return source.shape_signature[axes.rows] == -1 or (min(scales) >= 1 / 8 and max(scales) < 1.1 * min(scales))

    def _detect(self, outputs: list[_Output], viewport: Viewport | None, answer: Answer) -> bool:
        if (parts := self._detection(outputs)) is None:
            return False
        boxes, classes, scores, count = parts
        values, ids, bar = scores.real.ravel(), classes.real.ravel(), self._bar("detect", scores, answer)
        if (calibrated := self._calibrated(scores, ids, None, answer)) is not None:
            values = calibrated
        corners = self._corners(boxes)
        usable = np.isfinite(ids) & np.isfinite(corners).all(axis=(1, 2))
        if count is not None:
            usable &= np.arange(len(values)) < count.real.item()
        kept = [i for i in np.argsort(-values, kind="stable").tolist() if usable[i] and values[i] >= bar]
        if not kept and usable.any():
            answer.notes.append(f"The best score is {values[usable].max():.2g}; --threshold is {bar:g}.")
        labels, viewport = self._detectable(classes, [int(ids[i]) for i in kept], answer), viewport or _UNIT
        answer.result["detections"] = [
            {
                "index": int(ids[i]),
                "label": _label(labels, int(ids[i])),
                "score": values[i].item(),
                "box": np.clip(viewport.points(corners[i]), 0, viewport.size).round(4).ravel().tolist(),
            }
            for i in kept
        ]
        return True

    def _detection(self, outputs: list[_Output]) -> tuple[_Output, _Output, _Output, _Output | None] | None:
        """Boxes, classes, scores and their count, in whichever order the model lists them."""
        boxes = next((o for o in outputs if o.stored.ndim == 3 and o.stored.shape[::2] == (1, 4)), None)
        if boxes is None:
            return None
        pair = [output for output in outputs if output.stored.shape == boxes.stored.shape[:2]]
        count = next((output for output in outputs if output.stored.shape in ((), (1,))), None)
        if len(pair) != 2:
            return None

        def unlike_classes(output: _Output) -> tuple[bool, ...]:
            op, values, facts = output.producer, output.real, output.port.metadata
            placed = op is not None and op.name == POST_PROCESS and op.outputs[1].index == output.port.index
            named = facts.get("name", "").lower() in ("category", "classes")
            return not placed, not named, bool((values != np.round(values.astype(float))).any())

        classes, scores = sorted(pair, key=unlike_classes)
        return None if self._task == "auto" and all(unlike_classes(classes)) else (boxes, classes, scores, count)

    def _corners(self, boxes: _Output) -> np.ndarray:
        """[N, 2, 2]: (x, y) at the top left and at the bottom right, as shares of the input."""
        facts = boxes.port.metadata
        pairs = boxes.real[0].astype(float)[:, facts.get("order", [1, 0, 3, 2])].reshape(-1, 2, 2)
        if facts.get("form", "corners") != "corners":
            pairs[:, 0] -= pairs[:, 1] / 2 * (facts["form"] == "centre and size")
            pairs[:, 1] += pairs[:, 0]
        if facts.get("in_pixels") and self._picture:
            port, axes = self._picture
            pairs /= port.shape[axes.columns], port.shape[axes.rows]
        return np.sort(pairs, axis=1)

    def _pose(self, outputs: list[_Output], viewport: Viewport | None, answer: Answer) -> bool:
        """MoveNet gives (y, x, score) for 17 joints. For each of several people it adds a box and a score."""
        for output in outputs:
            shape = output.stored.shape
            if shape == (1, 6, 56):
                people, scores = output.real[0, :, :51].reshape(6, 17, 3), output.real[0, :, 55]
            elif shape in ((1, 17, 3), (1, 1, 17, 3)) or (self._task == "pose" and len(shape) > 1 and shape[-1] == 3):
                people = output.real.reshape(-1, *shape[-2:])
                scores = people[..., 2].mean(axis=1)
            else:
                continue
            bar, count = self._bar("pose", output, answer), people.shape[1]
            labels = self._fitting(output, count, answer) or (JOINTS if count == len(JOINTS) else ())
            places = (viewport or _UNIT).points(people[..., 1::-1].astype(float)).round(4).tolist()
            answer.result["poses"] = [
                {
                    "score": score.item(),
                    "keypoints": [
                        {"index": i, "label": _label(labels, i), "x": x, "y": y, "score": person[i, 2].item()}
                        for i, (x, y) in enumerate(points)
                    ],
                }
                for person, points, score in zip(people, places, scores)
                if len(people) == 1 or score >= bar
            ]
            return True
        return False


_type_name = cache(lambda dtype: dtype.name)  # NumPy works it out in Python each time


def _summary(array: np.ndarray) -> dict[str, Any]:
    summary = {"dtype": _type_name(array.dtype), "shape": list(array.shape)}
    if array.size and array.dtype.kind in "biuf":
        summary |= {"min": array.min().item(), "max": array.max().item()}
        if array.size <= _LISTED:
            summary["values"] = array.ravel().tolist()
    return summary


def _counted(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its classes, and how many pixels each has. Counting in bins is several times as fast as sorting."""
    if mask.min() < 0 or mask.max() > mask.size:
        return np.unique_counts(mask)
    counts = np.bincount(mask.ravel())
    return np.flatnonzero(counts), counts[counts > 0]


def _label(labels: Sequence[str], index: int) -> str:
    return labels[index] if 0 <= index < len(labels) else ""


def _are_shares(port: TensorSpec, values: np.ndarray) -> bool:
    """Whether they add up to 1 along the last axis, give or take their rounding."""
    slack = min(0.01 + values.shape[-1] * port.scale / 2, 0.3)
    return values.dtype.kind == "f" and bool(values.min() >= 0 and np.abs(values.sum(axis=-1) - 1).max() <= slack)
