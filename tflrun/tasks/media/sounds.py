"""WAV files. Python's `wave` reads neither floats nor the header that editors write for 24 bits."""

import struct
from typing import IO

import numpy as np

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE


def read(file: IO[bytes]) -> tuple[np.ndarray, int]:
    """Samples from -1 to 1 as [time, channels], and how many there are in a second."""
    content, position, chunks = memoryview(file.read()), 12, dict[bytes, memoryview]()
    while position + 8 <= len(content) and len(chunks.keys() & {b"fmt ", b"data"}) < 2:
        name, size = struct.unpack_from("<4sI", content, position)
        chunks[name] = content[position + 8 : position + 8 + size]
        if len(chunks[name]) < size < 0x7FFF0000:  # a program that writes to a pipe puts a huge size there
            raise ValueError("it is truncated")
        position += 8 + size + size % 2
    if len(chunks.get(b"fmt ", b"")) < 16 or b"data" not in chunks:
        raise ValueError("it lacks a format or samples")
    kind, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
    kind = struct.unpack_from("<H", chunks[b"fmt "], 24)[0] if kind == _EXTENSIBLE else kind
    if bits not in {_PCM: (8, 16, 24, 32), _FLOAT: (32, 64)}.get(kind, ()):
        raise ValueError(f"its encoding ({kind}, with {bits} bits) is neither PCM nor float")
    width = bits // 8
    if not channels or not rate or not (count := len(chunks[b"data"]) // (width * channels)):
        raise ValueError("it holds no sound")
    raw = np.frombuffer(chunks[b"data"], np.uint8, count * channels * width).reshape(-1, width)
    if kind == _FLOAT:
        samples = raw.view(f"<f{width}")
    elif width == 1:
        samples = raw / np.float32(128) - 1
    else:
        samples = np.pad(raw, ((0, 0), (4 - width, 0))).view("<i4").astype(np.float32) / 2**31
    return samples.astype(np.float32).reshape(count, channels), rate


def resampled(samples: np.ndarray, count: int) -> np.ndarray:
    """The same stretch of time in `count` samples, without the frequencies that those cannot hold."""
    return np.fft.irfft(np.fft.rfft(samples, axis=0), count, axis=0) * (count / len(samples))
