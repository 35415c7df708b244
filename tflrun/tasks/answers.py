"""What a model's outputs mean: the first decoder that recognises them gives the answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tflrun.core.ir import STRING, is_bfloat16, type_name
from tflrun.errors import InputError, Invalid
from tflrun.metadata.calibration import Calibration
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.model import Model
from tflrun.tasks.decoders import classification, detection, pose, segmentation
from tflrun.tasks.decoders.base import LISTED, Answer, Decoding, Output
from tflrun.tasks.media.pictures import Viewport
from tflrun.tasks.media.pixels import layout

# A decoder is a module with `decode(decoding) -> bool`, and `NEEDS`, which describes the outputs that it takes.
_DECODERS = {"detect": detection, "pose": pose, "segment": segmentation, "classify": classification}
TASKS = ("auto", *_DECODERS, "raw")
_VALUE_PRESERVING = ("QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE")
_UNIT = Viewport((1, 1), (0, 0, 1, 1))  # without a picture, coordinates stay normalised


class Reader:
    """Turns one model's outputs into answers. `labels` take the place of the model's own, and have to fit."""

    def __init__(
        self,
        model: Model,
        task: str = "auto",
        labels: Sequence[str] | None = None,
        threshold: float | None = None,
        sigmoid: bool = False,
    ) -> None:
        if task not in TASKS:
            raise InputError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
        if threshold is not None and np.isnan(threshold):
            raise InputError("threshold must be a number")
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
        head = self._outputs[0][1] if len(self._outputs) == 1 else None
        while head and head.name in _VALUE_PRESERVING and head.inputs:
            head = producers.pop(head.inputs[0].index, None)
        self._head = head.name if head else None
        self.names = [(model.signature is None and spec.tensor_name) or spec.name for spec in model.outputs]
        self._headings = [{"name": name, "index": spec.index} for name, spec in zip(self.names, model.outputs)]
        self._picture = next(((spec, axes) for spec in model.inputs if (axes := layout(spec))), None)

    def __call__(self, arrays: Sequence[np.ndarray], viewport: Viewport | None = None) -> Answer:
        outputs = [
            Output(*known, array, heading | _summary(array))
            for known, heading, array in zip(self._outputs, self._headings, arrays)
        ]
        answer = Answer({"task": "raw", "outputs": [output.summary for output in outputs]})
        decoding = Decoding(
            outputs=[output for output in outputs if output.stored.size and output.stored.dtype.kind in "biuf"],
            single=len(outputs) == 1,
            head=self._head,
            picture=self._picture,
            viewport=viewport or _UNIT,
            forced=self._task != "auto",
            user_labels=self._labels is not None,
            user_threshold=self._threshold,
            answer=answer,
            sigmoid=self._sigmoid,
        )
        tasks = (task for task in _DECODERS if self._task in ("auto", task) and _DECODERS[task].decode(decoding))
        answer.result["task"] = task = next(tasks, "raw")
        self.remark = decoding.last_remark or self.remark
        if task == "raw" and self._task != "raw" and (decoding.forced or decoding.user_labels):
            shapes = ", ".join(str(list(array.shape)) for array in arrays)
            if decoding.forced:
                needs = _DECODERS[self._task].NEEDS
                raise InputError(f"the task '{self._task}' needs {needs}, but the outputs are {shapes}")
            count = len(self._labels or ())
            raise InputError(f"there are {count} labels, but no output has that many scores: they are {shapes}")
        return answer


def _calibration(model: Model, spec: TensorSpec) -> Calibration | str | None:
    try:
        return Calibration(spec.metadata, model.files) if "calibration" in spec.metadata else None
    except Invalid as error:
        return str(error)


def _summary(array: np.ndarray) -> dict[str, Any]:
    summary = {"dtype": type_name(array.dtype), "shape": list(array.shape)}
    array = array.astype(np.float32) if is_bfloat16(array.dtype) else array
    if array.dtype == STRING:
        summary["values"] = [text.decode(errors="backslashreplace") for text in array.flat]
    elif array.size and array.dtype.kind in "biuf":
        summary |= {"min": array.min().item(), "max": array.max().item()}
        if array.size <= LISTED:
            summary["values"] = array.ravel().tolist()
    return summary
