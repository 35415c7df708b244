"""PoCL's cache of programs: PoCL lists no device if it cannot write there."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

PLATFORM = "Portable Computing Language"
_CACHE_BYTES = 32 << 20


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("POCL_CACHE_DIR") or f"{home}/pocl/kcache").absolute()


def ensure_cache() -> None:
    """Give PoCL a temporary cache if its own is read-only or full. It looks only once, when the drivers are loaded."""
    place = next(path for path in (_folder(), *_folder().parents) if os.path.lexists(path))
    if not (os.path.isdir(place) and os.access(place, os.W_OK) and shutil.disk_usage(place).free > _CACHE_BYTES):
        with suppress(OSError):
            os.environ["POCL_CACHE_DIR"] = temporary = tempfile.mkdtemp(prefix="tflrun-")
            atexit.register(shutil.rmtree, temporary, ignore_errors=True)
