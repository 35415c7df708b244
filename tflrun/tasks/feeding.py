"""From pictures, sounds and arrays to a model's inputs. Decoding processes import this, so it stays light."""

import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from tflrun import files, quant
from tflrun.errors import Error, InputError
from tflrun.limits import enforce
from tflrun.metadata.archive import open_archive
from tflrun.metadata.tensor_spec import TensorSpec, find
from tflrun.tasks.media import pictures, sounds
from tflrun.tasks.media.pictures import Frame

Numbers = float | Sequence[float] | None
_NPY = b"\x93NUMPY"
_LEVELS = np.arange(256.0)[:, None]


class Layout(NamedTuple):
    """Which axes of a tensor hold a picture."""

    rows: int
    columns: int
    channels: int
    channels_first: bool = False


def layout(spec: TensorSpec) -> Layout | None:
    shape = spec.shape
    if spec.dtype.kind not in "fiu" or not all(shape):
        return None
    if len(shape) == 3 and shape[0] == 1 and min(shape[1:]) > 3:
        return Layout(1, 2, 1)
    if len(shape) == 4 or (len(shape) == 3 and sorted(shape)[1] > 3):
        rank = len(shape)
        if shape[-1] in (1, 3) and spec.shape_signature[-1] != -1:
            return Layout(rank - 3, rank - 2, shape[-1])
        if shape[-3] in (1, 3):
            return Layout(rank - 2, rank - 1, shape[-3], True)
    return None


@dataclass
class Sample:
    """The arrays for some of a model's inputs, by position."""

    arrays: dict[int, np.ndarray] = field(default_factory=dict)
    frame: Frame | None = None  # of the first picture
    picture: Image.Image | None = None
    notes: list[str] = field(default_factory=list)  # what was chosen


class Feeder:
    """Reads files for these inputs. `mean` and `std` apply to pixels from 0 to 255, and override the metadata."""

    def __init__(
        self, inputs: Sequence[TensorSpec], mean: Numbers = None, std: Numbers = None, fit: str = "stretch"
    ) -> None:
        if fit not in pictures.FITS:
            raise InputError(f"fit must be one of {', '.join(pictures.FITS)}, not {fit!r}")
        self.inputs, self.fit = inputs, fit
        self._pixels = [_Pixels(spec, mean, std) for spec in inputs]
        if mean is not None or std is not None:
            self.describe()  # refuses bad numbers before any file is read

    def describe(self) -> str | None:
        """What becomes of a picture, if an input takes one."""
        return next((pixels.describe(self.fit) for pixels in self._pixels if pixels.layout), None)

    def sample(self, path: Path, content: bytes | None = None) -> Sample | str:
        """One of many files, or why it cannot be used. All pictures fare alike, so they go without notes."""
        sample = Sample()
        try:
            if content is None and os.path.exists(path) and not os.path.isfile(path):
                raise InputError(f"{path} is not a regular file")
            self.read(sample, path, content=content)
        except (Error, MemoryError) as error:
            return str(error)
        return Sample(sample.arrays, sample.frame, notes=[] if sample.frame else sample.notes)

    def read(self, sample: Sample, path: Path, position: int | None = None, content: bytes | None = None) -> None:
        """Add a file, by its content and not its name. Without `position` it goes to a free input that suits it."""
        what = str(path)
        with files.reading(what), path.open("rb") if content is None else io.BytesIO(content) as opened:
            file: IO[bytes] = opened if opened.seekable() else io.BytesIO(opened.read())
            start, size = file.read(12), file.seek(0, io.SEEK_END)
            file.seek(0)
            if not size:
                raise ValueError("it is empty")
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
            elif start.startswith(b"RIFF") and start.endswith(b"WAVE"):
                position = self._free(sample, what, position)
                with files.reading(f"{what} as a WAV file"):
                    sample.arrays[position], note = _sound(self.inputs[position], *sounds.read(file))
                sample.notes.append(f"{path.name}: {note}.")
            else:
                if (picture := pictures.read(file, what)) is None:
                    raise InputError(_unreadable(file, what))
                position = self._free(sample, what, position, [i for i, own in enumerate(self._pixels) if own.layout])
                sample.arrays[position], frame, note = self._pixels[position].array(picture, self.fit)
                sample.notes.append(f"{path.name}: {note}.")
                if sample.frame is None:
                    sample.frame, sample.picture = frame, picture
        return None

    def complete(self, sample: Sample) -> list[np.ndarray]:
        """An array for every input: those without a file get zeros."""
        return [
            sample.arrays[position] if position in sample.arrays else np.full(spec.shape, spec.zero_point, spec.dtype)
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


def _unreadable(file: IO[bytes], what: str) -> str:
    """What a file is that no reader takes."""
    import filetype

    file.seek(0)
    kind = filetype.guess(file.read(8192))
    known = f": its format is {kind.extension.upper()} ({kind.mime});" if kind else " as a picture, sound or array:"
    return f"cannot read {what}{known} it is no PNG, JPEG, BMP, WebP, AVIF, GIF, TIFF, PPM, WAV, .npy or .npz file"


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


class _Pixels:
    """How a picture becomes one input."""

    def __init__(self, spec: TensorSpec, mean: Numbers, std: Numbers) -> None:
        self.spec, self.layout, self._given = spec, layout(spec), {"mean": mean, "std": std}

    def array(self, picture: Image.Image, fit: str) -> tuple[np.ndarray, Frame, str]:
        spec, axes = self.spec, self.layout
        if axes is None:
            raise InputError(f"the input {spec}, which no picture fits; give a .npy file")
        shape = list(spec.shape)
        for axis, length, own in zip((axes.columns, axes.rows), spec.metadata.get("size", (0, 0)), picture.size):
            if spec.shape_signature[axis] == -1 and shape[axis] == 1:
                shape[axis] = length or own
        width, height = shape[axes.columns], shape[axes.rows]
        enforce("picture_pixels", math.prod(shape) // axes.channels, f"the input '{spec.name}' has {{}} pixels")
        values, frame = pictures.fit(picture, (width, height), axes.channels, fit)
        if (table := self.conversion[0]) is not None:
            values = np.stack([table[:, c].take(values[..., c]) for c in range(axes.channels)], axis=-1)
        values = values.transpose(2, 0, 1) if axes.channels_first else values
        values = values.reshape(shape) if values.size == math.prod(shape) else np.broadcast_to(values, shape)
        return values, frame, self.describe(fit, f"{width}x{height}")

    def describe(self, fit: str, size: str = "the input") -> str:
        assert self.layout is not None
        verb = {"stretch": "stretched", "crop": "cropped", "pad": "padded"}[fit]
        return f"{verb} to {size}, {'RGB' if self.layout.channels == 3 else 'grey'}, {self.conversion[1]}"

    @cached_property
    def conversion(self) -> tuple[np.ndarray | None, str]:
        """What each of the 256 levels of each channel becomes (None if itself), and that in words."""
        assert self.layout is not None
        spec, channels = self.spec, self.layout.channels
        given = {key: value for key, value in self._given.items() if value is not None}
        stated = {key: spec.metadata[key] for key in self._given if spec.metadata.get(key)}
        numbers = {"mean": 0, "std": 255} | stated | given
        mean, std = (np.ravel(np.asarray(numbers[key], float)) for key in ("mean", "std"))
        source = "as given" if given else "from the metadata" if stated else "assumed; --mean and --std change that"
        how = f"mean {_listed(mean)}, std {_listed(std)}"
        if {len(mean), len(std)} - {1, channels} or not np.isfinite([*mean, *std]).all() or not std.all():
            raise InputError(
                f"{how} ({source}) do not suit '{spec.name}': each takes one finite number, "
                f"or one for each of the {channels} channels, and std cannot be 0"
            )
        real = np.broadcast_to((_LEVELS - mean) / std, (256, channels))
        table = spec.stored(real)
        levels = len(np.unique(table[:, 0]))
        lossy = levels < 0.6 * 256
        if spec.dtype.kind != "f" and not given and (spec.dtype.itemsize == 1 or not spec.scale):
            raw = np.broadcast_to(_LEVELS - 128 * (spec.dtype == np.int8), table.shape)
            # A uint8 model often lists its float original's numbers, yet takes the pixels as they are.
            if not stated or not spec.scale or (spec.dtype == np.uint8 and (lossy or np.abs(table - raw).max() <= 1)):
                how = f"values {raw[0, 0]:g} to {raw[-1, 0]:g} (the pixels as they are)"
                return None if spec.dtype == np.uint8 else raw.astype(spec.dtype), how
        quantised = "" if spec.dtype.kind == "f" else f", quantised to {spec.dtype.name}"
        words = f"values {real.min():.3g} to {real.max():.3g}{quantised} ({how}, {source})"
        if lossy and quantised:
            low, high = spec.real(np.array(quant.limits(spec.dtype)))
            words += f". Beware: only {levels} of 256 levels stay apart, since the input holds {low:.3g} to {high:.3g}"
        return table, words


def _listed(numbers: np.ndarray) -> str:
    return ",".join(f"{number:g}" for number in numbers)


def _sound(spec: TensorSpec, samples: np.ndarray, rate: int) -> tuple[np.ndarray, str]:
    """The input has one axis of time, perhaps after axes of 1 and perhaps beside one of two channels."""
    shape = list(spec.shape)
    time = max(range(len(shape)), key=lambda i: (shape[i], spec.shape_signature[i] == -1, i > 0), default=0)
    channels = math.prod(shape) // shape[time] if shape and all(shape) else 0
    if channels not in (1, 2) or spec.dtype.kind not in "fiu":
        raise InputError(f"the input {spec}, which no waveform fits; give its features in a .npy file")
    interleaved = spec.metadata.get("channels", 1) == 2 and channels == 1 and shape[time] % 2 == 0
    width = 2 if interleaved else channels
    wanted = spec.metadata.get("sample_rate") or rate
    steps = [
        f"{len(samples) / rate:.3g} s at {rate} Hz"
        + ("" if "sample_rate" in spec.metadata else " (the model names no rate)")
    ]
    if samples.shape[1] != width:
        samples = samples.mean(axis=1, keepdims=True).repeat(width, axis=1)
        steps.append("mixed to mono")
    if wanted != rate:
        count = max(round(len(samples) * wanted / rate), 1)
        enforce("memory_bytes", 64 * count, f"resampling to {wanted} Hz needs {{}} bytes")
        samples = sounds.resampled(samples, count)
        steps.append(f"resampled to {wanted} Hz")
    if spec.shape_signature[time] == -1:
        shape[time] = samples.size // channels
    length = math.prod(shape) // width
    if length != len(samples):
        steps.append(f"{'cut' if length < len(samples) else 'padded with silence'} to {length} samples")
        samples = np.pad(samples[:length], ((0, max(length - len(samples), 0)), (0, 0)))
    if spec.dtype.kind != "f" and not spec.scale:
        samples = samples * 2 ** (min(8 * spec.dtype.itemsize, 16) - 1) + 128 * (spec.dtype == np.uint8)
    return spec.stored(samples.T if 2 in shape[:time] else samples).reshape(shape), ", ".join(steps)
