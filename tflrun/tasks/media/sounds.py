"""Sound as input tensors: decoded block by block, mixed, resampled, and cut into windows."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from tflrun.core.limits import enforce
from tflrun.errors import InputError
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.tasks.media.containers import Track, pyav

_BLOCK = 1 << 16  # samples that are converted or resampled at once, at the least
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 600  # a gap of so many seconds is silence; others are jitter or a new clock
_Mapper = Callable[[Callable[[np.ndarray], np.ndarray], Iterable[np.ndarray]], Iterable[np.ndarray]]


class Sound(Protocol):
    rate: int
    channels: int
    duration: float | None  # in seconds, as the file states or suggests it

    @property
    def damage(self) -> str | None:
        """Why the blocks ended early, once they have."""

    def __iter__(self) -> Iterator[np.ndarray]:
        """Blocks of float32 samples from -1 to 1, as [time, channels]."""


class Decoded:
    """The `Sound` of a track. One that changes its rate or its channels is converted to those at its start."""

    def __init__(self, track: Track) -> None:
        frames = iter(track)
        if (first := next(frames, None)) is None:
            raise ValueError(f"it {track.damage or 'holds no sound'}")
        self._track, self._frames, self._layout = track, chain([first], frames), first.frame.layout
        self.rate, self.channels, self.duration = first.frame.sample_rate, self._layout.nb_channels, track.duration

    @property
    def damage(self) -> str | None:
        return self._track.damage

    def __iter__(self) -> Iterator[np.ndarray]:
        """Frames are short, and converting one costs as much as decoding it, so they are joined first."""
        av, known = pyav(), None
        fifo = converter = None
        for frame, _, _, gap in self._frames:
            form = frame.format.name, frame.layout.name, frame.sample_rate
            paused = _SHORTEST_PAUSE < gap < _LONGEST_PAUSE
            if fifo is None or paused or form != known:
                yield from _drained(fifo, converter, last=True) if fifo else ()
                fifo, converter, known = av.AudioFifo(), av.AudioResampler("flt", self._layout, self.rate), form
                for left in range(round(gap * self.rate) * paused, 0, -_BLOCK):
                    yield np.zeros((min(left, _BLOCK), self.channels), np.float32)
            frame.pts = None  # or the queue insists that they are exact
            fifo.write(frame)
            if fifo.samples >= _BLOCK:
                yield from _drained(fifo, converter)
        yield from _drained(fifo, converter, last=True)


def _drained(fifo: Any, converter: Any, last: bool = False) -> list[np.ndarray]:
    frames = converter.resample(fifo.read()) if fifo.samples else []
    frames += converter.resample(None) if last else []
    return [frame.to_ndarray().reshape(frame.samples, -1) for frame in frames if frame is not None]


class Window(NamedTuple):
    start: float  # in seconds
    end: float
    array: np.ndarray


class Waveform:
    """How sound becomes one input. It has an axis of time, and otherwise axes of 1 or one of two channels."""

    def __init__(self, spec: TensorSpec, rate: int | None = None, hop: float | None = None) -> None:
        self.spec, self._rate, self._hop, shape = spec, rate or spec.metadata.get("sample_rate"), hop, spec.shape
        self._time = max(range(len(shape)), key=lambda i: (shape[i], spec.shape_signature[i] == -1, i > 0), default=0)
        self._channels = math.prod(shape) // shape[self._time] if shape and all(shape) else 0
        self.fits = self._channels in (1, 2) and spec.dtype.kind in "fiu"
        interleaved = spec.metadata.get("channels", 1) == 2 and self._channels == 1 and shape[self._time] % 2 == 0
        self._width = 2 if interleaved else self._channels

    def first(self, sound: Sound, windowed: bool) -> tuple[np.ndarray, str, bool]:
        """The first window, what is done to the sound, and whether there is more. `windowed` if that will be used."""
        if not self.fits and not sound.damage:
            raise InputError(f"the input {self.spec}, which no waveform fits; give its features in a .npy file")
        length = self._length(rate := self._rate or sound.rate)
        samples = _gathered(iter(self._fitted(sound, sound.rate, map) if self.fits else ()), length)
        longer = len(samples) > length
        if not longer and (sound.damage or not len(samples)):
            raise ValueError("it is truncated" if sound.damage else "it holds no sound")
        seconds = sound.duration if longer else len(samples) / rate
        steps = [f"{seconds:.{3 if seconds < 999 else 6}g} s at {sound.rate} Hz" if seconds else f"{sound.rate} Hz"]
        steps[0] += "" if self._rate else " (the model names no rate; --rate does)"
        steps += ["mixed to mono"] * (sound.channels != self._width)
        steps += [f"resampled to {rate} Hz"] * (rate != sound.rate)
        length = len(samples) if length == math.inf else int(length)
        if len(samples) < length:
            steps.append(f"padded with silence to {length} samples")
        elif longer and windowed:
            steps.append(f"in windows of {length / rate:.4g} s, one every {self._step(rate) / rate:.4g} s")
        elif longer:
            steps.append(f"cut to {length} samples")
        return self._array(samples[:length], length), ", ".join(steps), longer

    def windows(self, sound: Sound, mapper: _Mapper = map) -> Generator[Window]:
        """They go on until one reaches the end, which is padded with silence. `mapper` may resample in threads."""
        rate = self._rate or sound.rate
        if self._length(rate) == math.inf:
            samples = _gathered(iter(self._fitted(sound, sound.rate, map)), math.inf)
            yield Window(0.0, len(samples) / rate, self._array(samples, len(samples)))
            return
        length, step, number = int(self._length(rate)), self._step(rate), 0
        held, offset, start, covered = np.zeros((0, self._width), np.float32), 0, 0, 0  # `held` begins at `offset`
        for block in self._fitted(sound, sound.rate, mapper):
            passed, begin = min(start - offset, len(held)), offset + len(held)
            seam = np.concatenate([held[passed:], block[:length]]), offset + passed  # so that the rest is not copied
            for held, offset in [seam, (block, begin)][: 1 + (len(block) > length)]:
                while start + length <= offset + len(held):
                    covered, number = start + length, number + 1
                    samples = held[start - offset : covered - offset]
                    yield Window(start / rate, covered / rate, self._array(samples, length))
                    start = round(number * step)
        if max(start, covered) < (end := offset + len(held)):
            yield Window(start / rate, end / rate, self._array(held[start - offset :], length))

    def _length(self, rate: int) -> float:
        """Of a window, in samples. An input of open length takes a hop, or else all."""
        if self.fits and self.spec.shape_signature[self._time] != -1:
            return math.prod(self.spec.shape) // self._width
        return max(round(self._hop * rate), 1) if self._hop else math.inf

    def _step(self, rate: int) -> float:
        return max(self._hop * rate, 1) if self._hop else self._length(rate)

    def _fitted(self, blocks: Iterable[np.ndarray], source: int, mapper: _Mapper) -> Iterable[np.ndarray]:
        """The blocks, with the input's channels and rate."""
        mixed, rate = map(self._mixed, blocks), self._rate or source
        if rate == source:
            return mapper(np.ascontiguousarray, mixed)
        start = _gathered(mixed, longest := (self._length(rate) + 0.5) * source / rate)
        if len(start) <= longest:
            return [_resampled(start, max(round(len(start) * rate / source), 1))] if len(start) else []
        return _resampled_in_segments(chain([start], mixed), source, rate, mapper)

    def _mixed(self, block: np.ndarray) -> np.ndarray:
        if block.shape[1] == self._width:
            return block
        mono = reduce(np.add, block.T) / np.float32(block.shape[1])  # `mean` is slow along so short an axis
        return np.broadcast_to(mono[:, None], (len(block), self._width))

    def _array(self, samples: np.ndarray, length: int) -> np.ndarray:
        spec, shape = self.spec, list(self.spec.shape)
        shape[self._time] = length * self._width // self._channels
        if len(samples) < length:
            samples = np.pad(samples, ((0, length - len(samples)), (0, 0)))
        if spec.dtype.kind != "f" and not spec.scale:
            samples = samples * 2 ** (min(8 * spec.dtype.itemsize, 16) - 1) + 128 * (spec.dtype == np.uint8)
        samples = samples.T if 2 in shape[: self._time] else samples
        return (samples if samples.dtype == spec.dtype else spec.stored(samples)).reshape(shape)


def _gathered(blocks: Iterator[np.ndarray], count: float) -> np.ndarray:
    """The next blocks as one, until there are more than `count` samples or none are left."""
    parts, total = [], 0
    for block in blocks:
        parts.append(block)
        enforce("memory_bytes", 16 * (total := total + len(block)), "the sound for one run needs {} bytes")
        if total > count:
            break
    return np.concatenate(parts) if parts else np.zeros((0, 1), np.float32)


def _resampled(samples: np.ndarray, count: int) -> np.ndarray:
    """The same stretch of time in `count` samples, without the frequencies that those cannot hold."""
    enforce("memory_bytes", 64 * count, "resampling needs {} bytes")
    return np.fft.irfft(np.fft.rfft(samples, axis=0), count, axis=0) * (count / len(samples))


def _resampled_in_segments(blocks: Iterator[np.ndarray], old: int, new: int, mapper: _Mapper) -> Iterable[np.ndarray]:
    """By overlap-save: the margins of each segment, where the transform wraps around, are thrown away."""
    period = old // math.gcd(old, new)  # after this many samples, one falls on one of the new rate
    size = period << max(math.ceil(math.log2(_BLOCK * min(old / new, 1) / period)), 2)
    margin = period * math.ceil(size / period / 16)

    def segments() -> Iterator[np.ndarray]:
        held = np.pad(next(blocks), ((margin, 0), (0, 0)))
        for block in chain([held[:0]], blocks):
            held = np.concatenate([held, block])
            while len(held) >= size:
                yield held[:size]
                held = held[size - 2 * margin :]
        yield np.pad(held, ((0, margin), (0, 0)))

    def inner(segment: np.ndarray) -> np.ndarray:
        padded = segment if len(segment) == size else np.pad(segment, ((0, 2 * size - len(segment)), (0, 0)))
        first, count = margin * new // old, round((len(segment) - 2 * margin) * new / old)
        return _resampled(padded, len(padded) * new // old)[first : first + count]

    return mapper(inner, segments())
