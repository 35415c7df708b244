"""What a model's outputs mean: the first decoder that recognises them gives the answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflrun.core.ir import STRING, is_bfloat16, type_name
from tflrun.errors import InputError, Invalid
from tflrun.metadata.calibration import Calibration
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.model import Model
from tflrun.tasks.decoders import classification, detection, pose, segmentation
from tflrun.tasks.decoders.base import LISTED, Answer, Decoding, Output
from tflrun.tasks.decoders.heads import blaze, instances, tail, yolo
from tflrun.tasks.decoders.heads.base import Head
from tflrun.tasks.media.pictures import Viewport
from tflrun.tasks.media.pixels import Conventions, layout

# A decoder is a module with `decode(decoding) -> bool`, and `NEEDS`, which describes the outputs that it takes.
_DECODERS = {"detect": detection, "pose": pose, "segment": segmentation, "classify": classification}
TASKS = ("auto", *_DECODERS, "raw")
_VALUE_PRESERVING = ("QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE")
_LARGEST = 1 << 24  # pixels of an input whose anchors are worked out
_UNIT = Viewport((1, 1), (0, 0, 1, 1))  # without a picture, coordinates stay normalised


def conventions_of(model: Model) -> Conventions | None:
    """How its makers prepare a picture, if it is of a family that tflrun knows."""
    return head.conventions if (head := _head_of(model)) else None


def _head_of(model: Model, task: str = "auto", labels: Sequence[str] | None = None) -> Head | None:
    if len(model.inputs) != 1 or not (axes := layout(model.inputs[0])):
        return None
    shape = model.inputs[0].shape
    size = shape[axes.columns], shape[axes.rows]
    if min(size) == 1 or size[0] * size[1] > _LARGEST or any(x.dtype.kind not in "fiu" for x in model.outputs):
        return None
    return blaze.recognise(model, size) or yolo.recognise(model, size, task, labels)


class Reader:
    """Turns the outputs of `with_tail(model)` into answers. `labels` replace the model's own, and have to fit."""

    def __init__(
        self,
        model: Model,
        task: str = "auto",
        labels: Sequence[str] | None = None,
        threshold: float | None = None,
        sigmoid: bool = False,
        iou: float | None = None,
    ) -> None:
        if task not in TASKS:
            raise InputError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
        if threshold is not None and np.isnan(threshold):
            raise InputError("threshold must be a number")
        if iou is not None and not 0 <= iou <= 1:
            raise InputError(f"iou must be from 0 to 1, not {iou}")
        if sigmoid and task not in ("auto", "classify"):
            raise InputError(f"sigmoid is for a classifier's logits, not for the task {task!r}")
        self._task, self._labels, self._threshold = "classify" if sigmoid else task, labels, threshold
        self._sigmoid = sigmoid
        self.remark: str | None = None  # the latest note that holds for all inputs
        producers = model.graph.producers()
        self._outputs = [
            (spec, producers.get(spec.index), labels or model.labels_of(spec), _calibration(model, spec))
            for spec in model.outputs
        ]
        self._last_operator = last_operator(model, model.outputs[0]) if len(model.outputs) == 1 else None
        self.names = [(model.signature is None and spec.tensor_name) or spec.name for spec in model.outputs]
        self._headings = [{"name": name, "index": spec.index} for name, spec in zip(self.names, model.outputs)]
        self._picture = next(((spec, axes) for spec in model.inputs if (axes := layout(spec))), None)
        self._detector, self._obstacle = self._chosen(_head_of(model, task, labels), iou)

    def _chosen(self, head: Head | None, iou: float | None) -> tuple[Head | None, str | None]:
        """The head with the user's choices, or else why it stays undecoded."""
        if iou is not None and (head is None or head.iou is None):
            raise InputError("--iou is for a detector whose boxes tflrun suppresses, and this model is none")
        if head is None or self._task not in ("auto", "detect", head.task):
            return None, None
        if head.obstacle:
            if self._task != "auto" or self._labels:
                raise InputError(head.obstacle)
            return None, f"The answer is raw: {head.obstacle}."
        if self._task == "detect" and head.task != "detect":
            head = replace(head, task="detect", keypoints=None, prototypes=None)
        threshold = (
            head.output.metadata.get("threshold", head.threshold) if self._threshold is None else self._threshold
        )
        return replace(head, threshold=threshold, iou=head.iou if iou is None else iou), None

    @property
    def has_tail(self) -> bool:
        return self._detector is not None

    @property
    def subject(self) -> str | None:
        """What it finds, if it is one of MediaPipe's detectors."""
        return self._detector.names[0] if isinstance(self._detector, blaze.Blaze) else None

    def with_tail(self, model: Model, keep_outputs: bool = False) -> Model:
        """The model to run: `model` itself, or with the part of the decoding that runs on the device behind it.

        `model` may be on any device and have any batch size. With `keep_outputs`, its own outputs still come first.
        """
        return tail.extended(model, self._detector, keep_outputs) if self._detector else model

    def __call__(self, arrays: Sequence[np.ndarray], viewport: Viewport | None = None) -> Answer:
        head = self._detector
        kept = tail.Kept.of(head, arrays) if head else None
        if kept:
            summaries = [_outline(known[0], ends) for known, ends in zip(self._outputs, kept.ranges)]
            arrays = [np.zeros(0)] * len(summaries)
        else:
            summaries = [*map(_summary, arrays)]
        outputs = [
            Output(*known, array, heading | summary)
            for known, heading, summary, array in zip(self._outputs, self._headings, summaries, arrays)
        ]
        answer = Answer({"task": "raw", "outputs": [output.summary for output in outputs]})
        decoding = Decoding(
            outputs=[output for output in outputs if output.stored.size and output.stored.dtype.kind in "biuf"],
            single=len(outputs) == 1,
            head=self._last_operator,
            picture=self._picture,
            viewport=viewport or _UNIT,
            forced=self._task != "auto",
            user_labels=self._labels is not None,
            user_threshold=self._threshold,
            answer=answer,
            sigmoid=self._sigmoid,
        )
        if head and kept:
            instances.decode(decoding, head, next(x for x in outputs if x.spec.index == head.output.index), kept)
            task = head.task
        elif self._obstacle:
            decoding.remark(self._obstacle)
            task = "raw"
        else:
            tasks = (task for task in _DECODERS if self._task in ("auto", task) and _DECODERS[task].decode(decoding))
            task = next(tasks, "raw")
        answer.result["task"] = task
        self.remark = decoding.last_remark or self.remark
        if task == "raw" and self._task != "raw" and (decoding.forced or decoding.user_labels):
            shapes = ", ".join(str(list(array.shape)) for array in arrays)
            if decoding.forced:
                needs = _DECODERS[self._task].NEEDS
                raise InputError(f"the task '{self._task}' needs {needs}, but the outputs are {shapes}")
            count = len(self._labels or ())
            raise InputError(f"there are {count} labels, but no output has that many scores: they are {shapes}")
        return answer


def last_operator(model: Model, output: TensorSpec) -> str | None:
    """The name of the one that computes an output's values."""
    producers = model.graph.producers()
    op = producers.get(output.index)
    while op and op.name in _VALUE_PRESERVING and op.inputs:
        op = producers.pop(op.inputs[0].index, None)
    return op.name if op else None


def _calibration(model: Model, spec: TensorSpec) -> Calibration | str | None:
    try:
        return Calibration(spec.metadata, model.files) if "calibration" in spec.metadata else None
    except Invalid as error:
        return str(error)


def _outline(spec: TensorSpec, ends: np.ndarray) -> dict[str, Any]:
    """The summary of an output that stays on the device, from its least and its largest real value."""
    least, largest = spec.stored(ends).tolist()
    return {"dtype": type_name(spec.dtype), "shape": list(spec.shape), "min": least, "max": largest}


def _summary(array: np.ndarray) -> dict[str, Any]:
    summary = {"dtype": type_name(array.dtype), "shape": list(array.shape)}
    array = array.astype(np.float32) if is_bfloat16(array.dtype) else array
    if array.dtype == STRING:
        summary["values"] = [text.decode(errors="backslashreplace") for text in array.flat]
    elif array.size and array.dtype.kind in "biuf":
        summary |= {"min": array.item(array.argmin()), "max": array.item(array.argmax())}  # NaN wins both
        if array.size <= LISTED:
            summary["values"] = array.ravel().tolist()
    return summary
