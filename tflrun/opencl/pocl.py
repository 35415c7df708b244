"""PoCL's cache of programs. PoCL lists no device if it cannot write there, and aborts on a damaged entry."""

import atexit
import glob
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

PLATFORM = "Portable Computing Language"
_CACHE_BYTES = 32 << 20
_ENTRIES = ("[A-P][A-P]/*/program.bc", "[A-P][A-P]/*/*/*/*.so")
_STARTS = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b", b"\x7fELF", b"\xcf\xfa\xed\xfe")  # bitcode, wrapped bitcode, ELF, Mach-O


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("POCL_CACHE_DIR") or f"{home}/pocl/kcache").absolute()


def ensure_cache() -> None:
    """If its own is read-only or full, give PoCL a temporary one. It looks only once, when the drivers are loaded."""
    place = next(path for path in (_folder(), *_folder().parents) if os.path.lexists(path))
    if not (os.path.isdir(place) and os.access(place, os.W_OK) and shutil.disk_usage(place).free > _CACHE_BYTES):
        with suppress(OSError):
            os.environ["POCL_CACHE_DIR"] = temporary = tempfile.mkdtemp(prefix="tflrun-")
            atexit.register(shutil.rmtree, temporary, ignore_errors=True)


@cache
def drop_damaged_entries() -> None:
    """PoCL moves each file into place once it is whole, so one that is newer than its folder has been altered."""
    for path in (path for pattern in _ENTRIES for path in glob.iglob(f"{glob.escape(str(_folder()))}/{pattern}")):
        with suppress(OSError):  # another process may be doing the same
            with open(path, "rb", buffering=0) as file:
                altered = os.fstat(file.fileno()).st_mtime_ns > os.stat(os.path.dirname(path)).st_mtime_ns
                sound = not altered and file.read(4) in _STARTS
            if not sound:
                os.unlink(path)
