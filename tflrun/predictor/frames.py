"""Frames through the model in batches. On a GPU they are resized and normalised there."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from tflrun.errors import Error
from tflrun.predictor.device_fit import DeviceFit
from tflrun.predictor.runner import Arrays, Outcome, Runner
from tflrun.tasks.feeding import Sample
from tflrun.tasks.media import pictures
from tflrun.tasks.media.pictures import Viewport

if TYPE_CHECKING:
    from tflrun.predictor import Predictor

_FITTING_DEVICES = ("gpu",)  # on a CPU, Pillow is as fast as a kernel and needs no build


class Frames:
    """`sample` says which input takes the frames, and has the arrays for the others. By default they get zeros."""

    def __init__(self, predictor: "Predictor", runner: Runner, sample: Sample | None = None) -> None:
        self._predictor, self._runner, feeder, sample = predictor, runner, predictor.feeder, sample or Sample()
        self._position = sample.recording.position if sample.recording else feeder.picture_position(sample, "a frame")
        self._feed, self._pixels, self._fit = feeder.complete(sample), feeder.pixels[self._position], feeder.fit
        self._batch_size, self._fitted = runner.batch_size, list[np.ndarray]()

    @cached_property
    def _on_device(self) -> DeviceFit | None:
        device = self._runner.device
        if device and device.kind in _FITTING_DEVICES and DeviceFit.suits(self._pixels):
            return DeviceFit(device, self._pixels, self._fit, self._batch_size)
        return None

    def outcomes(self, frames: Iterable[Any]) -> Iterator[Outcome]:
        """If `frames` fails, or gives what is no frame, those before it are still answered."""
        stream = iter(frames)
        while True:
            viewports, held, failure = list[Viewport](), list[np.ndarray](), None
            try:
                for frame in islice(stream, self._batch_size):
                    viewports.append(self._put(len(viewports), pixels := pictures.frame(frame)))
                    held += [pixels.copy()] if self._predictor.landmarker else []  # the caller may reuse its array
            except Exception as error:
                failure = error
            if viewports:
                outcomes = map(self._predictor.outcome, self._run(len(viewports)), viewports)
                yield from self._predictor.with_landmarks(outcomes, held, self._runner.batch_size)
            if failure:
                raise failure
            if not viewports:
                return

    def _put(self, row: int, frame: np.ndarray) -> Viewport:
        if self._on_device:
            return self._on_device.put(row, frame)
        array, viewport, _ = self._pixels.array(Image.fromarray(frame), self._fit)
        self._fitted[row:] = [array]
        return viewport

    def _run(self, count: int) -> Sequence[Arrays | Error]:
        feed, position = self._feed, self._position
        if self._on_device:
            return self._runner.run_stack(feed, position, self._on_device.finished(), count)
        return self._runner.run([[*feed[:position], array, *feed[position + 1 :]] for array in self._fitted])
