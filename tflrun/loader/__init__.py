"""From a .tflite file, or a bundle that holds one, to a `ModelFile`. Constants are views of the file."""

import mmap
import os
import re
import struct
from collections.abc import Sequence

from tflrun.core import progress
from tflrun.core.ir import ModelFile
from tflrun.errors import Error, Invalid, ModelError
from tflrun.loader import bundle
from tflrun.loader.reader import Reader

_READ_BYTES = 64 << 20  # a larger file is mapped, so it must not be overwritten while it is in use
_FOREIGN = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model itself with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": "a web page; download the raw file",
    rb"\x1f\x8b": "compressed with gzip; unpack it",
    rb"\x89HDF": "a Keras HDF5 model; convert it",
    rb"\x08[\x01-\x14][\x12\x1a\x22\x28\x32\x3a]": "an ONNX model; convert it",
    rb"\x89PNG|\xff\xd8\xff|BM....\0\0\0\0": "a picture; the model comes first",
}


def load_file(path: str | os.PathLike[str]) -> ModelFile:
    """`path` may be FILE#NAME, which chooses one of the models of a bundle."""
    file, name = split_path(path)
    return load_bytes(read_file(file), file, name)


def split_path(path: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The file, and the name of a model in it if the path gives one."""
    whole = os.fsdecode(path)
    file, _, name = whole.rpartition("#")
    return (file, name) if not os.path.exists(whole) and os.path.isfile(file) else (whole, None)


def read_file(path: str) -> bytes | mmap.mmap:
    if os.path.isdir(path):
        raise ModelError(f"{path} is a folder, not a .tflite file")
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size > _READ_BYTES else file.read(size)
    except OSError as error:
        raise ModelError(f"cannot open the model {path}: {error.strerror}") from None
    except ValueError:
        raise ModelError("the model's path has a null byte; a model's own bytes go in model_content") from None


def load_bytes(content: bytes | mmap.mmap, origin: str = "the model", name: str | None = None) -> ModelFile:
    if bundle.is_bundle(content):
        return load_part(choose(bundle.parts(content, origin), origin, name), origin)
    if name is not None:
        raise ModelError(f"{origin} is not a bundle, so it has no model {name!r} inside")
    return _load(content, origin)


def choose(parts: Sequence[bundle.Part], origin: str, name: str | None) -> bundle.Part:
    """The model of that name or number, or without either the only one."""
    models = [part for part in parts if part.kind == bundle.MODEL]
    if not models:
        raise ModelError(f"{origin} is a bundle or zip archive with no .tflite model inside")
    chosen = [part for number, part in enumerate(models) if name in (None, part.name, str(number))]
    if len(chosen) != 1:
        fault = "holds several models" if chosen else f"has no model {name!r}"
        listed = ", ".join(part.name for part in models)
        raise ModelError(f"{origin} {fault}; add #NAME, or #NUMBER from 0, to its path to choose among {listed}")
    return chosen[0]


def load_part(part: bundle.Part, origin: str) -> ModelFile:
    return _load(part.content, f"{origin}#{part.name}")


def _load(content: bytes | mmap.mmap | memoryview, origin: str) -> ModelFile:
    if len(content) == 0:
        raise ModelError(f"{origin} is empty")
    if content[4:8] != b"TFL3":
        kinds = (f"it is {kind}" for start, kind in _FOREIGN.items() if re.match(start, content[:256], re.DOTALL))
        raise ModelError(f"{origin} is not a .tflite model: {next(kinds, 'it lacks the identifier TFL3')}")
    try:
        with progress.shown("Reading the model"):
            return Reader(content).model()
    except Invalid as error:
        raise ModelError(f"{origin} is damaged: {error}") from None
    except Error:
        raise
    except (struct.error, IndexError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{origin} is truncated or damaged: an offset in it points outside the file") from error
