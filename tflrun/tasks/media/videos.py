"""Videos and animated pictures as upright RGB frames."""

import threading
from collections.abc import Generator
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from tflrun.core.limits import enforce
from tflrun.errors import Error
from tflrun.tasks.media import pictures
from tflrun.tasks.media.containers import DAMAGED, Timed, Track, pyav
from tflrun.tasks.media.threads import map_ahead

_AHEAD_FRAMES, _AHEAD_BYTES = 64, 256 << 20
_SHORTEST_MS, _USUAL_MS = 10, 100  # browsers show the frames of an animation for the second if it asks for the first


class Frame(NamedTuple):
    start: float  # in seconds
    end: float
    pixels: np.ndarray  # uint8 [height, width, 3]


class Video(Protocol):
    duration: float | None  # in seconds, as the file states or suggests it

    @property
    def damage(self) -> str | None:
        """Why the frames ended early, once they have."""

    def frames(self) -> Generator[Frame]: ...


class Decoded:
    """The `Video` of a track."""

    def __init__(self, track: Track, what: str) -> None:
        self._track, self._what, self.duration, self._own = track, what, track.duration, threading.local()
        self._pixel_count = track.stream.codec_context.width * track.stream.codec_context.height
        enforce("picture_pixels", self._pixel_count, what + " has {} pixels")

    @property
    def damage(self) -> str | None:
        return self._track.damage

    def first(self) -> Frame | None:
        return next(map(self._converted, self._track), None)

    def frames(self) -> Generator[Frame]:
        depth = min(_AHEAD_FRAMES, _AHEAD_BYTES // (3 * self._pixel_count + 1) + 1)
        return map_ahead(self._converted, self._track, depth)

    def _converted(self, timed: Timed) -> Frame:
        frame, start, end, _ = timed
        if not hasattr(self._own, "reformatter"):  # each thread needs its own, and a new one is slow
            self._own.reformatter = pyav().video.reformatter.VideoReformatter()
        pixels = self._own.reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        return Frame(start, end, np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90))))


class Animation:
    """The `Video` of a GIF, a WebP or a PNG, whose frames are read as any picture is."""

    def __init__(self, picture: Image.Image, what: str) -> None:
        self._picture, self._what = picture, what
        self.duration: float | None = None
        self.damage: str | None = None

    def frames(self) -> Generator[Frame]:
        picture, number, start = self._picture, 0, 0.0
        while True:
            try:
                if number and picture.format not in pictures.ANIMATED:
                    return
                picture.seek(number)
                pixels = np.asarray(pictures.flattened(picture, self._what).convert("RGB"))
            except EOFError:
                return
            except (Error, MemoryError):
                raise
            except Exception:  # a decoder raises whatever it runs into
                self.damage = DAMAGED
                return
            milliseconds = picture.info.get("duration") or 0
            end = start + (milliseconds if milliseconds > _SHORTEST_MS else _USUAL_MS) / 1000
            yield Frame(start, end, pixels)
            number, start = number + 1, end
