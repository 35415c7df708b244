"""The input files: their names, and checksums that tell them apart. Decoding processes import this."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tflrun.errors import InputError
from tflrun.tasks.feeding import Feeder, Sample

Identity = dict[str, Any]  # a file's `size` and `checksum`, each None if it cannot be had


class StoppedError(InputError):
    """Reading stops for a cause that can pass, so the run may be taken up again."""


def names(folder: Path, skipped: Path) -> Iterator[str]:
    """The path within `folder` of each file in it and below it, but for `skipped` and hidden ones."""
    root = os.path.realpath(folder)
    return _walk(root, "", os.path.realpath(skipped), Path(root))


def _walk(folder: str, prefix: str, skipped: str, root: Path | None) -> Iterator[str]:
    """A link is followed if it leads to a folder apart from `root`, and no link is followed behind it.

    A folder that is not entered counts as a file, so that it gets a line with an error.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.path == skipped:
                continue
            target = Path(os.path.realpath(entry)) if root and entry.is_symlink() and os.path.isdir(entry) else None
            apart = root and target and not (target.is_relative_to(root) or root.is_relative_to(target))
            if (apart or entry.is_dir(follow_symlinks=False)) and os.access(entry.path, os.R_OK | os.X_OK):
                yield from _walk(str(target or entry.path), f"{prefix}{entry.name}/", skipped, None if apart else root)
            else:
                yield prefix + entry.name


def identify(path: Path, by_content: bool = True) -> Identity:
    """A modification time would not do: a plain copy changes it, and unpacking can give different files the same."""
    size = checksum = None
    with suppress(OSError):
        status = path.stat()
        size = status.st_size
        if by_content and stat.S_ISREG(status.st_mode):
            with path.open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return {"size": size, "checksum": checksum}


def read(feeder: Feeder, folder: Path, name: str) -> tuple[Sample | str, Identity]:
    """A file's sample or error, and its identity. Raises `StoppedError` if the whole folder is away.

    The checksum comes first, so that a file which changes meanwhile is run again on resuming.
    """
    path = folder / name
    identity, sample = identify(path), feeder.sample(path)
    if isinstance(sample, str):
        if _is_away(folder):
            raise StoppedError(f"the folder {folder} is missing or empty now")
        if identify(path) != identity:  # the file was away or being written, so the error is not its content's
            identity = dict.fromkeys(identity)
    return sample, identity


def _is_away(folder: Path) -> bool:
    """An unmounted drive leaves an empty folder."""
    try:
        with os.scandir(folder) as entries:
            return not any(entries)
    except OSError:
        return True
