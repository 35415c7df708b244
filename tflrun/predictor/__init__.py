"""Many inputs through one model, in batches. A `Predictor` can be pickled, and suits Ray Data's `map_batches`."""

import hashlib
import inspect
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from tflrun.core import files
from tflrun.core.ir import ModelFile, Shape
from tflrun.errors import Error, InputError
from tflrun.interpreter import Interpreter
from tflrun.metadata.tensor_spec import find
from tflrun.model import load
from tflrun.predictor.frames import Frames
from tflrun.predictor.landmarker import Landmarker
from tflrun.predictor.runner import Arrays, Outcome, Runner, Traits
from tflrun.predictor.timeline import Timeline, UnreadableError
from tflrun.runtime.backend import choose_device
from tflrun.tasks.answers import Reader, conventions_of
from tflrun.tasks.decoders.base import Answer
from tflrun.tasks.feeding import Feeder, Sample
from tflrun.tasks.media import pictures
from tflrun.tasks.media.pictures import Viewport
from tflrun.tasks.media.pixels import Numbers

_ALWAYS_IN_DIGEST = ("fit", "labels", "mean", "precision", "signature", "std", "task", "threshold")  # never add one
_NEVER_IN_DIGEST = ("device", "kernels")


class Predictor:
    """Gives each input the answer that `tflrun MODEL INPUT` would. The device is opened on first use.

    Args:
        model: a .tflite file or its bytes, which travel with a pickle.
        batch_size: how many samples run at once. By default up to 64 on a GPU, and otherwise 1.
        keywords: for `Interpreter`. The other arguments are the command line's options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        *,
        signature: str | None = None,
        labels: Sequence[str] | None = None,
        task: str = "auto",
        threshold: float | None = None,
        iou: float | None = None,
        landmarks: str | os.PathLike[str] | bytes | None = None,
        mean: Numbers = None,
        std: Numbers = None,
        fit: str = "stretch",
        bgr: bool = False,
        hop: float | None = None,
        rate: int | None = None,
        sigmoid: bool = False,
        batch_size: int | None = None,
        **keywords: Any,
    ) -> None:
        if isinstance(labels, str | os.PathLike):
            raise InputError("labels must be a list of names; tflrun.labels.read gives one for a file")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        labels = labels.tolist() if isinstance(labels, np.ndarray) else labels
        threshold, iou = (None if x is None else float(x) for x in (threshold, iou))
        hop, rate = None if hop is None else float(hop), None if rate is None else int(rate)
        self._keywords, self._wanted_batch = {"signature": signature, **keywords}, batch_size
        self.choices: dict[str, Any] = dict(
            labels=labels, task=task, threshold=threshold, mean=mean, std=std, fit=fit, **self._keywords
        )
        self.choices |= dict(hop=hop, rate=rate, sigmoid=bool(sigmoid), bgr=bool(bgr), iou=iou)
        with load(model, **self._keywords | {"device": "numpy"}) as host:
            self.content = bytes(host._stored.content)
            mapped = not isinstance(host._stored.content.obj, bytes)  # then the file could change under it
            self._stored: Any = self.content if mapped else host._stored
            self.feeder = Feeder(
                host.inputs,
                mean,
                std,
                fit,
                bgr=bgr,
                conventions=conventions_of(host),
                rate=rate,
                hop=hop,
                follow="long",
            )
            self.reader, self.outputs = Reader(host, task, labels, threshold, sigmoid, iou), host.outputs
            self._traits = Traits.of(self.reader.with_tail(host))
            if not isinstance(model, ModelFile):  # the command has checked that
                _ = self._traits.shapes  # refuses a model that cannot run
        self.landmarker = None if landmarks is None else Landmarker(landmarks, self.reader, **keywords)
        self.choices["landmarks"] = self.landmarker and self.landmarker.content
        self.feeder.keeps_pictures = landmarks is not None
        self._lock = threading.Lock()
        self.largest_batch = self._traits.largest_batch(batch_size)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds only this class's path and its arguments, so it outlives changes to all else."""
        return partial(type(self), batch_size=self._wanted_batch, **self.choices), (self.content,)

    def with_choices(self, **changes: Any) -> Self:
        """A new predictor for the same model, with some other arguments."""
        return type(self)(self.content, **{"batch_size": self._wanted_batch, **self.choices, **changes})

    @property
    def digest(self) -> str:
        """Stands for the model and the choices that change an answer.

        Stored results carry it, so an option that tflrun gains enters only where it departs from its default.
        """
        parameters = {**inspect.signature(Interpreter).parameters, **inspect.signature(Predictor).parameters}
        choices = {
            key: value
            for key, value in self.choices.items()
            if key in _ALWAYS_IN_DIGEST or (key not in _NEVER_IN_DIGEST and value != parameters[key].default)
        }
        return hashlib.sha256(repr(sorted(choices.items())).encode() + self.content).hexdigest()[:12]

    @cached_property
    def batch_size(self) -> int:
        device = choose_device(self._keywords.get("device"))
        return self.largest_batch if self._wanted_batch or (device and device.kind == "gpu") else 1

    @cached_property
    def _runner(self) -> Runner:
        return self._runner_for(self.batch_size)

    @cached_property
    def _one_frame(self) -> Frames:
        return Frames(self, self._runner if self.batch_size == 1 else self._runner_for(1))

    def _runner_for(self, batch_size: int, keep_outputs: bool = False) -> Runner:
        """It gives what the reader takes. With `keep_outputs`, the model's own outputs come first in any case."""
        opened, reader, traits = partial(load, self._stored, **self._keywords), self.reader, self._traits
        if keep_outputs and reader.has_tail:
            with opened(device="numpy") as host:
                traits = Traits.of(reader.with_tail(host, keep_outputs))
        return Runner(lambda **keywords: reader.with_tail(opened(**keywords), keep_outputs), traits, batch_size)

    @cached_property
    def _runner_with_outputs(self) -> Runner:
        return self._runner_for(self.batch_size, keep_outputs=True) if self.reader.has_tail else self._runner

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Columns to columns: from `path` or `bytes` to `result` in JSON, or from arrays to the model's outputs."""
        if any(isinstance(rows, str | bytes) or not isinstance(rows, Sized) for _, rows in batch.items()):
            raise InputError("each column must be a list or an array, with a row for each sample")
        lengths = {name: len(rows) for name, rows in batch.items()}
        if len({*lengths.values()}) > 1:
            raise InputError(f"the columns differ in length: {lengths}")
        if "path" not in batch and "bytes" not in batch:
            return self._columns(batch)
        paths = batch["path"] if "path" in batch else ["the input"] * len(batch["bytes"])
        with ThreadPoolExecutor() as pool:
            samples = pool.map(self.feeder.sample, map(Path, paths), batch.get("bytes", [None] * len(paths)))
            results = [files.to_json(result) for result in self.results(samples)]
        return {key: column for key, column in batch.items() if key != "bytes"} | {"result": np.array(results, object)}

    def predict(self, frame: np.ndarray | Image.Image) -> dict[str, Any]:
        """The answer for a Pillow picture, or for an array of uint8 as [height, width, 3] in RGB order."""
        with self._lock:
            (outcome,) = self._one_frame.outcomes([frame])
        return _unless_failed(outcome)

    def predict_many(self, frames: Iterable[np.ndarray | Image.Image]) -> Iterator[dict[str, Any]]:
        """`predict` for each, in order. It reads `batch_size` frames ahead, and is done with each before the next."""
        return map(_unless_failed, Frames(self, self._runner).outcomes(frames))

    def results(self, samples: Iterable[Sample | str]) -> Iterator[dict[str, Any]]:
        """For each sample its answer, or `error`. A text in place of a sample says why it could not be read."""
        stream = iter(samples)
        while group := list(islice(stream, self.batch_size)):
            outcomes = iter(
                [*self.outcomes([x for x in group if isinstance(x, Sample) and not x.recording], self._runner)]
            )
            for sample in group:
                if isinstance(sample, str):
                    yield {"error": sample}
                else:
                    result = self._over_time(sample) if sample.recording else next(outcomes).answer.result
                    yield result | ({"notes": sample.notes} if sample.notes and "outputs" in result else {})

    def timeline(self, sample: Sample, keep_outputs: bool = False) -> Timeline:
        """For a sample that has a `recording`. `keep_outputs` reads back a detector's own outputs, too."""
        return Timeline(self, (self._runner_with_outputs if keep_outputs else self._runner).continuous(), sample)

    def outcomes(self, samples: Iterable[Sample], runner: Runner) -> Iterator[Outcome]:
        stream = iter(samples)
        while group := list(islice(stream, runner.batch_size)):
            outputs = runner.run([self.feeder.complete(sample) for sample in group])
            outcomes = map(self.outcome, outputs, (sample.viewport for sample in group))
            frames = (sample.picture and pictures.frame(sample.picture) for sample in group)
            yield from self.with_landmarks(outcomes, frames, runner.batch_size)

    def with_landmarks(self, outcomes: Iterable[Outcome], frames: Iterable[Any], batch_size: int) -> Iterable[Outcome]:
        """The outcomes of one batch, after the second stage if there is one."""
        if self.landmarker:
            outcomes = list(outcomes)
            self.landmarker.add([outcome.answer for outcome in outcomes], list(frames), batch_size)
        return outcomes

    def _over_time(self, sample: Sample) -> dict[str, Any]:
        timeline = self.timeline(sample)
        try:
            entries = [moment.entry for moment in timeline.moments()]
        except UnreadableError as error:
            return {"error": str(error)}
        return timeline.whole()[0].result | {timeline.key: entries}

    def outcome(self, arrays: Arrays | Error, viewport: Viewport | None) -> Outcome:
        """Outputs that cannot be read are this sample's error, unless the task or the labels fit no sample's."""
        if isinstance(arrays, Error):
            return Outcome(Answer({"error": str(arrays)}), (), viewport)
        try:
            return Outcome(self.reader(arrays, viewport), arrays, viewport)
        except InputError as error:
            shapes = [array.shape for array in arrays]
            if (
                any(0 in shape for shape in shapes)
                or self._reads_zeros(shapes)
                or self._reads_zeros(self._traits.shapes)
            ):
                return self.outcome(error, viewport)
            raise

    def _reads_zeros(self, shapes: Sequence[Shape]) -> bool:
        try:
            self.reader(
                [np.full(shape, tensor.zero_point, tensor.dtype) for tensor, shape in zip(self._traits.outputs, shapes)]
            )
        except InputError:
            return False
        return True

    def _columns(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = self.feeder.inputs
        columns = {0 if len(inputs) == len(batch) == 1 else find(inputs, name): rows for name, rows in batch.items()}
        feeds = [
            self.feeder.complete(Sample({i: inputs[i].fitted(np.asarray(x), "a row") for i, x in zip(columns, row)}))
            for row in zip(*columns.values())
        ]
        rows, runner = [], self._runner_with_outputs
        for start in range(0, len(feeds), self.batch_size):
            for arrays in runner.run(feeds[start : start + self.batch_size]):
                if isinstance(arrays, Error):
                    raise arrays
                rows.append([array[0] if array.shape[:1] == (1,) else array for array in arrays])
        return {
            tensor.name: np.stack(column) if len({x.shape for x in column}) == 1 else list(column)
            for tensor, column in zip(self.outputs, zip(*rows))
        }


def _unless_failed(outcome: Outcome) -> dict[str, Any]:
    if "error" in outcome.answer.result:
        raise InputError(outcome.answer.result["error"])
    return outcome.answer.result
