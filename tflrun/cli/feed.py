"""From the files on the command line to a model's inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tflrun.cli.common import note
from tflrun.errors import InputError
from tflrun.interpreter import Interpreter
from tflrun.passes.specialize import check_support
from tflrun.samples import caller, random_inputs


def read_inputs(interpreter: Interpreter, paths: Sequence[Path], seed: int) -> list[np.ndarray]:
    """One array for each input. An input whose shape the file leaves open is resized to fit its array."""
    check_support(interpreter._graph)
    details = interpreter.get_input_details()
    if len(paths) > len(details):
        raise InputError(f"the model takes {len(details)} inputs, but {len(paths)} files were given")
    if not paths:
        note(f"No input was given: using random data with seed {seed}.")
        return random_inputs(interpreter, seed)
    feed = []
    for path, detail in zip(paths, details):
        array = _fitted(
            path, _read_array(path) if path.suffix.lower() == ".npy" else _read_picture(path, detail), detail
        )
        if array.shape != tuple(detail["shape"]):
            interpreter.resize_tensor_input(detail["index"], array.shape)
        feed.append(array)
    for detail in details[len(paths) :]:
        note(f"No file was given for the input '{detail['name']}': using zeros.")
        feed.append(np.full(detail["shape"], detail["quantization"][1], detail["dtype"]))
    return feed


def run_once(model: Path, paths: Sequence[Path], seed: int, **options: Any) -> tuple[Interpreter, list[np.ndarray]]:
    """An interpreter that has been invoked on the files, and its inputs."""
    interpreter = Interpreter(model, **options)
    feed = read_inputs(interpreter, paths, seed)
    interpreter.allocate_tensors()
    caller(interpreter, [])(feed)
    return interpreter, feed


def _read_array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # a damaged header raises whatever its parser runs into
        raise InputError(f"cannot read {path} as a .npy array: {getattr(error, 'strerror', None) or error}") from None


def _fitted(path: Path, array: np.ndarray, detail: dict[str, Any]) -> np.ndarray:
    """A batch axis of 1 may be missing, and the type may be another if no value changes beyond float rounding."""
    dtype, signature = np.dtype(detail["dtype"]), detail["shape_signature"].tolist()
    held = f"{array.dtype.name}{list(array.shape)}"
    problem = f"{path} holds {held}, but the input '{detail['name']}' is {dtype.name}{signature}"
    if array.ndim == len(signature) - 1 and signature[0] in (1, -1):
        array = array[None]
    if array.ndim != len(signature) or any(wanted not in (-1, n) for wanted, n in zip(signature, array.shape)):
        raise InputError(problem)
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f") != (dtype.kind == "f"):
        raise InputError(problem)
    converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(problem)
    return converted


def _read_picture(path: Path, detail: dict[str, Any]) -> np.ndarray:
    from PIL import Image, ImageOps

    shape, dtype = detail["shape"].tolist(), np.dtype(detail["dtype"])
    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"cannot read {path} as a picture or a .npy array: {getattr(error, 'strerror', None) or error}"
        ) from None
    last = shape[-1:] in ([1], [3])
    if (
        len(shape) != 4
        or not (last or shape[1] in (1, 3))
        or not all(shape)
        or dtype.name not in ("uint8", "int8", "float32")
    ):
        raise InputError(
            f"the input '{detail['name']}' is {dtype.name}{shape}, which no picture fits; give a .npy file"
        )
    height, width, channels = shape[1:] if last else (*shape[2:], shape[1])
    if picture.mode.startswith("I;16"):  # Pillow would clip these to 255 rather than scale them
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    picture = picture.convert("RGB" if channels == 3 else "L").resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(picture).reshape(height, width, channels)
    pixels = np.broadcast_to(pixels if last else pixels.transpose(2, 0, 1), shape)
    values, span = {"u": (pixels, "0 to 255"), "i": (pixels - 128.0, "-128 to 127"), "f": (pixels / 255, "0 to 1")}[
        dtype.kind
    ]
    note(f"{path.name}: stretched to {width}x{height}, values {span}.")
    return values.astype(dtype)


def read_labels(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").rstrip().splitlines()]
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot read the labels in {path}: {getattr(error, 'strerror', None) or 'it is not UTF-8 text'}"
        ) from None
