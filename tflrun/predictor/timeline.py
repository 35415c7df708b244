"""A recording through the model: an answer for each window or frame, and one for the whole of a sound."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tflrun.errors import InputError
from tflrun.predictor.frames import Frames
from tflrun.predictor.runner import Runner
from tflrun.tasks.decoders.base import Answer
from tflrun.tasks.feeding import Sample
from tflrun.tasks.media.recordings import SOUND
from tflrun.tasks.media.threads import map_ahead
from tflrun.tasks.sinks import Moment

if TYPE_CHECKING:
    from tflrun.predictor import Predictor

_BLOCKS_AHEAD = 16
T = TypeVar("T")


class UnreadableError(InputError):
    """The recording has gone or changed since its start was read."""


def clock(seconds: float) -> str:
    minutes, hundredths = divmod(round(100 * seconds), 6000)
    return (f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)) + f":{hundredths / 100:05.2f}"


class Timeline:
    """The sample has a `recording`. Its other arrays go to the model with every window or frame."""

    def __init__(self, predictor: "Predictor", runner: Runner, sample: Sample) -> None:
        assert sample.recording is not None
        self._predictor, self._sample, self.recording = predictor, sample, sample.recording
        self._runner = runner
        self.key = "windows" if self.recording.kind == SOUND else "frames"
        self.duration: float | None = None
        self.count, self.end, self._task = 0, 0.0, "raw"
        self.error: str | None = None  # where the recording broke
        self._mean = _Mean(predictor)

    def moments(self) -> Generator[Moment]:
        with ExitStack() as stack:
            try:
                source = stack.enter_context(self.recording.opened())
            except InputError as error:
                raise UnreadableError(error) from None
            self.duration = source.duration
            with closing(self._windows(source) if self.recording.kind == SOUND else self._frames(source)) as moments:
                for moment in moments:
                    self.count, self.end, self._task = self.count + 1, moment.end, moment.entry.get("task", self._task)
                    yield moment
            if source.damage or not self.count:
                kept = f"the {self.count:,} {self.key} before that are answered"
                self.error = f"{self.recording.path} {source.damage or 'ends'} at {clock(self.end)}; {kept}"
                if not self.count:
                    raise UnreadableError(self.error)

    def whole(self) -> tuple[Answer, Sequence[np.ndarray]]:
        """After the moments: the answer for all of them, and its outputs. A video has only its `task`."""
        arrays = self._mean.arrays()
        answer = self._predictor.reader(arrays) if arrays else Answer({"task": self._task})
        answer.notes += self._mean.notes
        answer.result |= {"error": self.error} if self.error else {}
        return answer, arrays

    def _windows(self, sound: Any) -> Generator[Moment]:
        position, others, waiting = self.recording.position, self._sample.arrays, deque[Any]()
        waveform = self._predictor.feeder.waveforms[position]
        with closing(waveform.windows(sound, partial(map_ahead, depth=_BLOCKS_AHEAD))) as windows:
            samples = (Sample(others | {position: window.array}) for window in _noted(windows, waiting))
            for answer, arrays, _ in self._predictor.outcomes(samples, self._runner):
                start, end, _ = waiting.popleft()
                self._mean.add(answer, arrays, end - start)
                yield Moment(
                    start, end, {"start": round(start, 6), "end": round(end, 6), **answer.result}, answer, arrays
                )

    def _frames(self, video: Any) -> Generator[Moment]:
        waiting = deque[Any]()
        with closing(video.frames()) as frames:
            pictures = (frame.pixels for frame in _noted(frames, waiting))
            outcomes = Frames(self._predictor, self._runner, self._sample).outcomes(pictures)
            for number, (answer, arrays, viewport) in enumerate(outcomes):
                start, end, pixels = waiting.popleft()
                entry = {"frame": number, "time": round(start, 6), **answer.result}
                yield Moment(start, end, entry, answer, arrays, pixels, viewport)


def _noted(items: Iterable[T], waiting: deque[T]) -> Iterator[T]:
    for item in items:
        waiting.append(item)
        yield item


class _Mean:
    """Each output's mean over time, so a padded last window counts by its share of sound.

    With `sigmoid` it is the logit of the mean score. Outputs that are no real numbers stay the first window's.
    """

    def __init__(self, predictor: "Predictor") -> None:
        self._specs, self._sigmoid = predictor.outputs, predictor.choices["sigmoid"]
        self._first: Sequence[np.ndarray] = ()
        self._sums: dict[int, np.ndarray] = {}
        self._logits, self._seconds = set[int](), 0.0

    def add(self, answer: Answer, arrays: Sequence[np.ndarray], seconds: float) -> None:
        if arrays and not self._first:
            self._first = [np.array(x) for x in arrays]
            self._sums = {
                i: np.zeros(x.shape) for i, x in enumerate(arrays) if self._specs[i].real(x).dtype.kind == "f"
            }
            self._logits = {i for i, x in enumerate(answer.result["outputs"]) if self._sigmoid and "top" in x}
        for i, total in list(self._sums.items()) if arrays else ():
            real = self._specs[i].real(arrays[i])
            if real.shape == total.shape:
                total += np.float64(seconds) * (
                    np.exp(-np.logaddexp(0, -real, dtype=float)) if i in self._logits else real
                )
            else:
                del self._sums[i]
        self._seconds += seconds * bool(arrays)

    def arrays(self) -> list[np.ndarray]:
        arrays = list(self._first)
        for i, total in self._sums.items():
            mean = np.asarray(total / self._seconds)
            if i in self._logits:
                mean = np.clip(mean, 1e-300, 1 - 1e-16)
                mean = np.log(mean) - np.log1p(-mean)
            arrays[i] = np.asarray(self._specs[i].stored(mean))
        return arrays

    @property
    def notes(self) -> list[str]:
        others = (spec for i, spec in enumerate(self._specs) if self._first and i not in self._sums)
        return [f"'{spec.name}' has no mean: `outputs` shows that of the first window." for spec in others]
