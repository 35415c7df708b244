"""WAV files of PCM or floats. Python's `wave` reads neither floats nor the header that editors write for 24 bits."""

import io
import struct
import sys
from collections.abc import Iterator
from typing import IO, Self

import numpy as np

from tflrun.tasks.media.containers import CUT_OFF
from tflrun.tasks.media.truncation import PIPED_SIZE

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_BLOCK_BYTES = 1 << 20


class Wav:
    """A `sounds.Sound`."""

    def __init__(self, file: IO[bytes], size: int, floats: bool, width: int, channels: int, rate: int) -> None:
        self._file, self._start, self._floats, self._width, self.channels = file, file.tell(), floats, width, channels
        held = file.seek(0, io.SEEK_END) - self._start
        self._count, self.rate = min(size, held) // (width * channels), rate
        self.duration: float | None = self._count / rate
        self.damage = CUT_OFF if held < size < PIPED_SIZE else None

    @classmethod
    def open(cls, file: IO[bytes]) -> Self | None:
        """None for any other file, and for another encoding, such as ADPCM or mu-law."""
        file.seek(0)
        if (start := file.read(12))[:4] + start[8:] != b"RIFFWAVE":
            return None
        position, chunks = 12, dict[bytes, tuple[int, int]]()
        while len(chunks) < 2:
            file.seek(position)
            if len(header := file.read(8)) < 8:
                raise ValueError("it lacks a format or samples")
            name, size = struct.unpack("<4sI", header)
            if name in (b"fmt ", b"data"):
                chunks[name] = position + 8, size
            position += 8 + size + size % 2
        file.seek(chunks[b"fmt "][0])
        if len(form := file.read(min(chunks[b"fmt "][1], 26))) < 16:
            raise ValueError("it lacks a format or samples")
        kind, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", form)
        kind = struct.unpack_from("<H", form, 24)[0] if kind == _EXTENSIBLE else kind
        if bits not in {_PCM: (8, 16, 24, 32), _FLOAT: (32, 64)}.get(kind, ()):
            return None
        if not channels or not rate:
            raise ValueError("it holds no sound")
        first, size = chunks[b"data"]
        if size == 0xFFFFFFFF or (not size and 8 + int.from_bytes(start[4:8], "little") <= first):
            size = sys.maxsize  # the recorder never came back to write it
        file.seek(first)
        return cls(file, size, kind == _FLOAT, bits // 8, channels, rate)

    def __iter__(self) -> Iterator[np.ndarray]:
        frame = self._width * self.channels
        step = _BLOCK_BYTES // frame
        self._file.seek(self._start)
        for first in range(0, self._count, step):
            raw = np.frombuffer(self._file.read(min(step, self._count - first) * frame), np.uint8)
            yield self._samples(raw).reshape(-1, self.channels)

    def _samples(self, raw: np.ndarray) -> np.ndarray:
        if self._floats:
            return raw.view(f"<f{self._width}").astype(np.float32, copy=False)
        if self._width == 1:
            return raw / np.float32(128) - 1
        whole = np.pad(raw.reshape(-1, 3), ((0, 0), (1, 0))) if self._width == 3 else raw
        width = self._width + self._width % 2
        return np.multiply(whole.view(f"<i{width}"), np.float32(2.0 ** (1 - 8 * width)), dtype=np.float32)
