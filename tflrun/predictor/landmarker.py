"""The second stage of MediaPipe's pipelines: each detection is cut out upright and given to a landmark model."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tflrun.errors import Error, InputError
from tflrun.model import load
from tflrun.predictor.runner import Runner, Traits
from tflrun.tasks.answers import Reader
from tflrun.tasks.decoders import landmarks
from tflrun.tasks.decoders.base import Answer
from tflrun.tasks.media import pictures
from tflrun.tasks.media.pictures import Viewport
from tflrun.tasks.media.pixels import Pixels


class Landmarker:
    """`detector` reads the first stage. `keywords` are `Interpreter`'s; the device is opened on first use."""

    def __init__(self, model: str | os.PathLike[str] | bytes, detector: Reader, **keywords: Any) -> None:
        if (subject := detector.subject) is None:
            raise InputError("--landmarks goes with one of MediaPipe's detectors of faces, palms or people as MODEL")
        with load(model, **keywords | {"device": "numpy"}) as host:
            self.content, self._pixels = bytes(host._stored.content), Pixels(host.inputs[0], None, None)
            axes = self._pixels.layout
            kind = (
                axes
                and axes.channels == 3
                and len(host.inputs) == 1
                and landmarks.kind_of(host.inputs[0], host.outputs)
            )
            if not kind or kind.subject != subject:
                found = f"is for a {kind.subject}" if kind else "is none of MediaPipe's landmark models"
                raise InputError(f"the detector finds a {subject}, but the model for --landmarks {found}")
            self._reader, self._traits = Reader(host, "pose"), Traits.of(host)
        self._subject, self._load = subject, partial(load, self.content, **keywords)
        self._runners: dict[int, Runner] = {}

    def add(self, answers: Sequence[Answer], frames: Sequence[np.ndarray | None], batch_size: int = 1) -> None:
        """Give each answer `poses`. A pose has `detection`, the position of its own among `detections`."""
        runner = self._runners.setdefault(batch_size, Runner(self._load, self._traits, batch_size))
        shape, regions = self._pixels.spec.shape, []
        for answer, frame in zip(answers, frames):
            if frame is not None and "detections" in answer.result:
                answer.result |= {"task": "pose", "poses": []}
                for number, found in enumerate(zip(answer.result["detections"], answer.unclipped)):
                    regions.append((answer.result, number, frame, self._region(*found, frame)))
        for start in range(0, len(regions), batch_size):
            group = regions[start : start + batch_size]
            crops = (pictures.warped(frame, viewport, (max(shape),) * 2) for _, _, frame, viewport in group)
            outputs = runner.run([[self._pixels.converted(crop, shape)] for crop in crops])
            for (result, number, _, viewport), arrays in zip(group, outputs):
                if isinstance(arrays, Error):
                    raise arrays
                result["poses"] += [{"detection": number} | x for x in self._reader(arrays, viewport).result["poses"]]

    def _region(self, detection: dict[str, Any], box: Sequence[float], frame: np.ndarray) -> Viewport:
        """A square in which the eyes are level, the fingers point up, or the body stands, hips in the middle."""
        points = [complex(point["x"], point["y"]) for point in detection["keypoints"]]
        left, top, right, bottom = box
        centre, side = complex(left + right, top + bottom) / 2, max(right - left, bottom - top)
        if self._subject == "face":
            level, side = points[1] - points[0], 1.5 * side
        elif self._subject == "palm":
            level = (points[2] - points[0]) * 1j
            centre, side = centre - 0.5j * (bottom - top) * level / (abs(level) or 1), 2.6 * side
        else:
            level = (points[1] - points[0]) * 1j
            centre, side = points[0], 2.5 * abs(level)
        window = centre.real - side / 2, centre.imag - side / 2, centre.real + side / 2, centre.imag + side / 2
        return Viewport((frame.shape[1], frame.shape[0]), window, math.atan2(level.imag, level.real))
