"""From the bytes of a .tflite file to a `ModelFile`. Constants are views of those bytes."""

import mmap
import os
import re
import struct

from tflrun.core.ir import ModelFile
from tflrun.errors import Error, Invalid, ModelError
from tflrun.loader.reader import Reader

_READ_BYTES = 64 << 20  # a larger file is mapped, so it must not be overwritten while it is in use
_FOREIGN = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model itself with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": "a web page; download the raw file",
    rb"\0{0,64}PK\x03\x04": "a zip archive, such as a .task bundle; unzip it and use the .tflite file inside",
    rb"\x1f\x8b": "compressed with gzip; unpack it",
    rb"\x89HDF": "a Keras HDF5 model; convert it",
    rb"LITERTLM": "a LiteRT-LM bundle",
    rb"\x08[\x01-\x14][\x12\x1a\x22\x28\x32\x3a]": "an ONNX model; convert it",
    rb"\x89PNG|\xff\xd8\xff|BM....\0\0\0\0": "a picture; the model comes first",
}


def load_file(path: str | os.PathLike[str]) -> ModelFile:
    if os.path.isdir(path):
        raise ModelError(f"{os.fspath(path)} is a folder, not a .tflite file")
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size > _READ_BYTES else file.read(size)
    except OSError as error:
        raise ModelError(f"cannot open the model {os.fspath(path)}: {error.strerror}") from None
    except ValueError:
        raise ModelError("the model's path has a null byte; a model's own bytes go in model_content") from None
    return load_bytes(content, os.fspath(path))


def load_bytes(content: bytes | mmap.mmap, origin: str = "the model") -> ModelFile:
    if len(content) == 0:
        raise ModelError(f"{origin} is empty")
    if content[4:8] != b"TFL3":
        kinds = (f"it is {kind}" for start, kind in _FOREIGN.items() if re.match(start, content[:256], re.DOTALL))
        raise ModelError(f"{origin} is not a .tflite model: {next(kinds, 'it lacks the identifier TFL3')}")
    try:
        return Reader(content).model()
    except Invalid as error:
        raise ModelError(f"{origin} is damaged: {error}") from None
    except Error:
        raise
    except (struct.error, IndexError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{origin} is truncated or damaged: an offset in it points outside the file") from error
