"""What is compiled once and kept in the user's cache folder. The cache only saves time: any failure is a miss."""

import hashlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from tflrun.core import limits
from tflrun.version import __version__

_MOST_ENTRIES = 1000
_CHECKSUM_BYTES = 32


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def code_digest() -> str:
    """Of tflrun's own source, since a checkout changes while its version does not."""
    found = hashlib.sha256(__version__.encode())
    for folder, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted({*inner} - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".cl"))):
            with suppress(OSError), open(os.path.join(folder, name), "rb", buffering=0) as file:
                found.update(name.encode() + file.read())
    return found.hexdigest()


def is_enabled() -> bool:
    return limits.limit("cache_bytes") > 0


def _folder() -> Path:
    return platformdirs.user_cache_path("tflrun") / "compiled"


def _checksum(name: str, parts: Sequence[bytes | memoryview]) -> bytes:
    found = hashlib.sha256(name.encode())
    for part in parts:
        found.update(part)
    return found.digest()


def _is_trusted(status: os.stat_result) -> bool:
    """An entry holds code that will run, so nobody but the user and root may have been able to write it."""
    return sys.platform == "win32" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


def read(name: str) -> memoryview | None:
    """The entry, if it is there and whole."""
    path = _folder() / name
    if not is_enabled() or not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if not _is_trusted(status) or status.st_size > limits.limit("cache_bytes"):
                return None
            stored = memoryview(file.read())
    except OSError:
        return None
    if stored[-_CHECKSUM_BYTES:] != _checksum(name, [stored[:-_CHECKSUM_BYTES]]):
        return None
    with suppress(OSError):
        os.utime(path)
    return stored[:-_CHECKSUM_BYTES]


def write(name: str, parts: Sequence[bytes | memoryview]) -> bool:
    """Store the parts as one entry, and drop the least recently used. An entry may take half of the cache."""
    room, size = limits.limit("cache_bytes"), sum(map(len, parts)) + _CHECKSUM_BYTES
    if 2 * size > room:
        return False
    draft = _folder() / f"{os.urandom(8).hex()}.part"  # one that a killed process leaves is evicted in its turn
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        _evict(room - size)
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.writelines([*parts, _checksum(name, parts)])
        draft.replace(_folder() / name)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        return False
    return True


def _evict(room: int) -> None:
    entries = []
    for entry in os.scandir(_folder()):
        with suppress(OSError):  # another process may be evicting too
            status = entry.stat(follow_symlinks=False)
            entries.append((status.st_mtime_ns, status.st_size, entry.path))
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        room -= size
        if room < 0 or count >= _MOST_ENTRIES:
            with suppress(OSError):
                os.unlink(path)
