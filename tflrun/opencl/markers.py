"""Empty files in the user's cache folder, each of which records that something was done once."""

import hashlib
import os
from contextlib import suppress

import platformdirs


class Marker:
    """The file in `folder` that is named by a hash of `key`. One that cannot be written is never set."""

    def __init__(self, folder: str, *key: object) -> None:
        self._path = (
            platformdirs.user_cache_path("tflrun") / folder / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        )

    def is_set(self) -> bool:
        return os.path.isfile(self._path)

    def set(self) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
