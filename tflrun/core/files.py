"""Arrays, read as data only; JSON; and files that are replaced whole."""

import json
import math
import mmap
import os
import shutil
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tflrun.errors import Error, InputError


@contextmanager
def reading(what: str) -> Iterator[None]:
    """A decoder raises whatever it runs into in a damaged file; here that becomes an `InputError`."""
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise MemoryError(str(error) or f"the host has too little memory to read {what}") from None
    except Exception as error:
        raise InputError(f"cannot read {what}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete. Links to it and its permissions stay."""
    target = Path(os.path.realpath(path)) if os.path.isfile(path) or not os.path.exists(path) else path
    draft = target.parent / f".tflrun.{os.getpid()}.part"
    try:
        try:
            with draft.open("wb") as file:
                yield file
            with suppress(OSError):
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def release_pages(content: bytes | memoryview) -> None:
    """Give back the pages of a mapped file that have been read. The system reads them again if they are needed."""
    if isinstance(mapping := memoryview(content).obj, mmap.mmap) and sys.platform != "win32":
        mapping.madvise(mmap.MADV_DONTNEED)


def read_array(file: IO[bytes], size: int) -> np.ndarray:
    """A .npy file of `size` bytes. Its header is not trusted with an allocation."""
    first = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it is too short for {dtype.name}{list(shape)}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def write_arrays(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz file. `np.savez`'s own parameters would clash with tensors named "file" or "allow_pickle"."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            inside = name.replace("\\", "_").replace("..", "__").replace("\0", "_").lstrip("/")
            with archive.open(f"{inside}.npy", "w", force_zip64=True) as member:
                plain = {"O": np.bytes_, "V": np.float32}.get(array.dtype.kind)  # .npy lacks objects and bfloat16
                npy.write_array(member, array.astype(plain) if plain else array, allow_pickle=False)


def to_json(data: object, indent: int | None = None) -> str:
    """JSON in ASCII. It has no NaN or infinity, so they become null."""
    try:
        return json.dumps(data, indent=indent, allow_nan=False, default=np.ndarray.tolist)
    except ValueError:
        return json.dumps(
            json.loads(json.dumps(data, default=np.ndarray.tolist), parse_constant=lambda _: None), indent=indent
        )
