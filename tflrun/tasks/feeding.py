"""From media, texts and arrays to a model's inputs. Decoding processes import this, so it stays light."""

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from PIL import Image

from tflrun.core import files
from tflrun.core.ir import STRING
from tflrun.errors import Error, InputError
from tflrun.metadata.archive import open_archive
from tflrun.metadata.tensor_spec import TensorSpec, find
from tflrun.tasks.media import pictures, recordings, texts
from tflrun.tasks.media.containers import best_stream
from tflrun.tasks.media.pictures import Viewport
from tflrun.tasks.media.pixels import Conventions, Numbers, Pixels
from tflrun.tasks.media.recordings import ANIMATION, SOUND, VIDEO, Recording
from tflrun.tasks.media.sounds import Waveform
from tflrun.tasks.media.wav import Wav

_NPY = b"\x93NUMPY"
_FIRST_FRAME = "only the first frame of the animation (--output FILE.jsonl or FILE.mp4 takes them all)"
Follow = Literal["never", "long", "always"]


@dataclass
class Sample:
    """The arrays for some of a model's inputs, by position."""

    arrays: dict[int, np.ndarray] = field(default_factory=dict)
    viewport: Viewport | None = None  # of the first picture
    picture: Image.Image | None = None
    notes: list[str] = field(default_factory=list)  # what was chosen
    recording: Recording | None = None  # a file of which `arrays` has only the start


class Feeder:
    """Reads files for these inputs. `mean` and `std` apply to pixels from 0 to 255, and override the metadata.

    `follow` says which files get a `recording`: none, videos and sounds longer than their input, or all media.
    """

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        mean: Numbers = None,
        std: Numbers = None,
        fit: str = "stretch",
        *,
        bgr: bool = False,
        conventions: Conventions | None = None,
        rate: int | None = None,
        hop: float | None = None,
        follow: Follow = "never",
    ) -> None:
        if fit not in pictures.FITS:
            raise InputError(f"fit must be one of {', '.join(pictures.FITS)}, not {fit!r}")
        if rate is not None and not 0 < rate < 2**31:
            raise InputError(f"rate must be a number of samples a second, not {rate}")
        if hop is not None and not 0 < hop < 1e9:
            raise InputError(f"hop must be a number of seconds above 0, not {hop}")
        self.inputs, self.fit, self._follow = inputs, fit, follow
        self.keeps_pictures = False  # whether `sample` leaves the picture in, for a second stage
        self.waveforms = [Waveform(spec, rate, hop) for spec in inputs]
        self.pixels = [Pixels(spec, mean, std, bgr, conventions) for spec in inputs]
        if mean is not None or std is not None:
            self.describe()  # refuses bad numbers before any file is read

    def describe(self) -> str | None:
        """What becomes of a picture, if an input takes one."""
        return next((pixels.describe(self.fit) for pixels in self.pixels if pixels.layout), None)

    def sample(self, path: Path, content: bytes | None = None) -> Sample | str:
        """One of many files, or why it cannot be used. All pictures fare alike, so they go without notes."""
        sample = Sample()
        try:
            if content is None and os.path.exists(path) and not os.path.isfile(path):
                raise InputError(f"{path} is not a regular file")
            self.read(sample, path, content=content)
        except (Error, MemoryError) as error:
            return str(error)
        if sample.recording and sample.recording.kind == VIDEO:
            return f"{path} is a video: `tflrun MODEL FILE --output frames.jsonl` answers for its frames"
        notes = [note for note in sample.notes if not sample.viewport or _FIRST_FRAME in note]
        return Sample(
            sample.arrays, sample.viewport, sample.picture if self.keeps_pictures else None, notes, sample.recording
        )

    def read(self, sample: Sample, path: Path, position: int | None = None, content: bytes | None = None) -> None:
        """Add a file, by its content and not its name. Without `position` it goes to a free input that suits it."""
        what = str(path)
        with files.reading(what), path.open("rb") if content is None else io.BytesIO(content) as opened:
            file: IO[bytes] = opened if opened.seekable() else io.BytesIO(opened.read())
            start, size = file.read(64), file.seek(0, io.SEEK_END)
            file.seek(0)
            if not size:
                raise ValueError("it is empty")
            strings = [i for i, spec in enumerate(self.inputs) if spec.dtype == STRING]
            if strings and position in (None, *strings) and b"\0" not in start:  # pictures, sounds and arrays have one
                position = self._free(sample, what, position, strings)
                sample.arrays[position] = texts.strings(self.inputs[position], file.read(), what)
                return None
            if start.startswith(b"PK"):
                with files.reading(f"{what} as a .npz archive"):
                    return self._archive(sample, _arrays(file, what), what, position)
            if start.startswith(_NPY):
                position = self._free(sample, what, position)
                with files.reading(f"{what} as a .npy array"):
                    array = files.read_array(file, size)
                sample.arrays[position] = self.inputs[position].fitted(array, what)
                if array.dtype.kind != "f" and self.inputs[position].dtype.kind == "f":
                    sample.notes.append(f"{path.name}: its integers become floats of the same values, not normalised.")
            else:
                source = partial(
                    Recording, path=path, content=file.getvalue() if isinstance(file, io.BytesIO) else None
                )
                sample.notes.append(f"{path.name}: {self._media(sample, file, what, position, source)}.")
        return None

    def picture_position(self, sample: Sample, what: str, wanted: int | None = None) -> int:
        return self._free(sample, what, wanted, [i for i, own in enumerate(self.pixels) if own.layout])

    def _media(
        self, sample: Sample, file: IO[bytes], what: str, wanted: int | None, source: Callable[..., Recording]
    ) -> str:
        """Add a picture, a sound's first window or a video's first frame, and say what became of it."""
        follows = self._follow != "never" and sample.recording is None
        with files.reading(f"{what} as a WAV file"):
            if sound := Wav.open(file):
                return self._sound(sample, sound, self._free(sample, what, wanted), follows, source)
        if picture := pictures.read(file, what):
            position = self.picture_position(sample, what, wanted)
            note = self._picture(sample, picture, position)
            if follows and self._follow == "always":
                sample.recording = source(ANIMATION, position=position)
            elif pictures.is_animation(file):
                return f"{_FIRST_FRAME}, {note}"
            return note
        with recordings.open_container(file, what) as container, files.reading(what):
            position = self.picture_position(sample, what, wanted)
            takes_picture = self.pixels[position].layout and self.inputs[position].metadata.get("content") != "audio"
            if not (takes_picture and best_stream(container, VIDEO)):
                sound = recordings.decoded(file, container, SOUND, what)
                return self._sound(sample, sound, self._free(sample, what, wanted), follows, source)
            if (frame := (video := recordings.decoded(file, container, VIDEO, what)).first()) is None:
                raise ValueError(f"it {video.damage or 'ends'} before its first frame")
        note = self._picture(sample, Image.fromarray(frame.pixels), position)
        if follows:
            sample.recording = source(VIDEO, position=position)
        return f"{'each frame' if follows else 'only its first frame,'} {note}"

    def _picture(self, sample: Sample, picture: Image.Image, position: int) -> str:
        sample.arrays[position], viewport, note = self.pixels[position].array(picture, self.fit)
        if sample.viewport is None:
            sample.viewport, sample.picture = viewport, picture
        return note

    def _sound(self, sample: Sample, sound: Any, position: int, follows: bool, source: Callable[..., Recording]) -> str:
        sample.arrays[position], note, longer = self.waveforms[position].first(sound, follows)
        if follows and (longer or self._follow == "always"):
            sample.recording = source(SOUND, position=position)
        return note

    def complete(self, sample: Sample) -> list[np.ndarray]:
        """An array for every input: those without a file get zeros, or empty strings."""
        return [
            sample.arrays[position]
            if position in sample.arrays
            else np.full(spec.shape, b"" if spec.dtype == STRING else spec.zero_point, spec.dtype)
            for position, spec in enumerate(self.inputs)
        ]

    def _free(self, sample: Sample, what: str, wanted: int | None, suitable: Sequence[int] = ()) -> int:
        candidates = [*suitable, *range(len(self.inputs))] if wanted is None else [wanted]
        for position in candidates:
            if position not in sample.arrays:
                return position
        reason = "the model has no input left" if wanted is None else f"'{self.inputs[wanted].name}' has a file already"
        raise InputError(f"{reason}, so {what} has no place")

    def _archive(self, sample: Sample, arrays: dict[str, np.ndarray], what: str, wanted: int | None) -> None:
        """One array goes where the file goes. Several go by their names, or in order if `np.savez` named them."""
        if wanted is not None and len(arrays) > 1:
            arrays = {name: x for name, x in arrays.items() if name in _names(self.inputs[wanted])}
        if not arrays:
            raise InputError(
                f"{what} holds no array" + ("" if wanted is None else f" for '{self.inputs[wanted].name}'")
            )
        for number, (name, array) in enumerate(arrays.items()):
            known = any(name in _names(spec) for spec in self.inputs)
            by_name = wanted is None and (known or (len(arrays) > 1 and name != f"arr_{number}"))
            position = self._free(sample, what, find(self.inputs, name) if by_name else wanted)
            sample.arrays[position] = self.inputs[position].fitted(array, f"{name!r} in {what}")


def _arrays(file: IO[bytes], what: str) -> dict[str, np.ndarray]:
    with open_archive(file, what) as archive:
        if other := next((name for name in archive.namelist() if archive.open(name).read(6) != _NPY), None):
            raise InputError(f"{what} is a ZIP archive, but no .npz file: its {other!r} is no array")
        return {
            member.filename.removesuffix(".npy"): files.read_array(archive.open(member), member.file_size)
            for member in archive.infolist()
        }


def _names(spec: TensorSpec) -> tuple[str, ...]:
    return spec.name, spec.tensor_name, spec.metadata.get("name", spec.name)
