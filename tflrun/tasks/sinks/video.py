"""An MP4 file of H.264, with each answer drawn on its frame and with the source's sound."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tflrun.core import files
from tflrun.errors import InputError
from tflrun.tasks.drawing import draw
from tflrun.tasks.media import containers
from tflrun.tasks.media.recordings import VIDEO, Recording
from tflrun.tasks.sinks import Moment, Sink

_TICKS = 90_000  # in a second
_DRAWN_AT_ONCE = 4
_BT601 = 6  # FFmpeg's number for the matrix by which PyAV converts RGB
_SOUND_CODECS = ("aac", "mp3", "opus", "flac", "alac", "ac3", "eac3")  # those that MP4 can hold


@contextmanager
def writing(path: Path, source: Recording, notes: list[str]) -> Iterator[Sink]:
    av = containers.pyav(f"writing {path}")
    with files.replacing(path) as file, ExitStack() as stack:
        original = None
        if source.kind == VIDEO:
            original = stack.enter_context(containers.open_container(stack.enter_context(source.file())))
        encoder = _Encoder(av, stack.enter_context(av.open(file, "w", "mp4")), original, notes)
        pool, pending = stack.enter_context(ThreadPoolExecutor(_DRAWN_AT_ONCE)), deque[tuple[Moment, Future[Any]]]()

        def encode(left: int) -> None:
            while len(pending) > left:
                moment, future = pending.popleft()
                encoder.add(future.result(), moment.start, moment.end)

        def add(moment: Moment) -> None:
            if moment.entry.get("task") == "raw":
                raise InputError("these outputs are no scores, mask, boxes or keypoints: name the --task")
            pending.append((moment, pool.submit(_drawn, moment)))
            encode(2 * _DRAWN_AT_ONCE)

        try:
            yield add
            encode(0)
            encoder.finish()
        except av.FFmpegError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None


def _drawn(moment: Moment) -> np.ndarray:
    """With an even width and height, which 4:2:0 needs."""
    assert moment.pixels is not None and moment.viewport is not None
    pixels = moment.pixels
    if "error" not in moment.entry:
        pixels = np.asarray(draw(Image.fromarray(pixels), moment.viewport, moment.answer, steady=True))
    height, width, _ = pixels.shape
    return np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge") if height % 2 or width % 2 else pixels


class _Encoder:
    """Frames keep their times, and are scaled to the size of the first."""

    def __init__(self, av: Any, container: Any, original: Any, notes: list[str]) -> None:
        self._av, self._container, self._reformatter = av, container, av.video.reformatter.VideoReformatter()
        video = original and containers.best_stream(original, VIDEO)
        self._stream = container.add_stream("h264", video and video.guessed_rate, {"preset": "veryfast", "crf": "20"})
        codec, self._durations, self._started = self._stream.codec_context, dict[int, int](), False
        codec.time_base, codec.colorspace, codec.thread_type = Fraction(1, _TICKS), _BT601, "AUTO"
        self._sound: Iterator[Any] = iter(())
        self._heard = 0.0  # the seconds of sound that are written
        if video and video.sample_aspect_ratio:
            codec.sample_aspect_ratio = video.sample_aspect_ratio
        if sound := original and containers.best_stream(original, "audio"):
            if sound.codec_context and sound.codec_context.codec.canonical_name in _SOUND_CODECS:
                origin = (video.start_time or 0) * video.time_base
                self._sound = self._copied(original.demux(sound), container.add_stream_from_template(sound), origin)
            else:
                notes.append("The sound is left out: MP4 cannot hold its encoding.")

    def add(self, pixels: np.ndarray, start: float, end: float) -> None:
        codec = self._stream.codec_context
        if not self._started:
            (codec.height, codec.width, _), self._started = pixels.shape, True
        frame = self._av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
        frame = self._reformatter.reformat(frame, codec.width, codec.height, "yuv420p")
        frame.pts, frame.time_base = round(start * _TICKS), codec.time_base
        self._durations[frame.pts] = round(end * _TICKS) - frame.pts
        self._write(self._stream.encode(frame))
        while self._heard < end and (packet := next(self._sound, None)) is not None:
            self._heard = float((packet.dts + (packet.duration or 0)) * packet.time_base)
            self._container.mux(packet)

    def finish(self) -> None:
        self._write(self._stream.encode(None))

    def _write(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    def _copied(self, packets: Iterator[Any], stream: Any, origin: Fraction) -> Iterator[Any]:
        """The sound's packets on the video's clock, as far as they are whole and in order."""
        last = None
        with suppress(self._av.FFmpegError):
            for packet in packets:
                if packet.dts is None or packet.is_corrupt or (last is not None and packet.dts <= last):
                    continue
                last, packet.stream = packet.dts, stream
                packet.pts = packet.dts = packet.dts - round(origin / packet.time_base)
                yield packet
