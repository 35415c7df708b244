"""WAV files as input tensors. Python's `wave` reads neither floats nor the header that editors write for 24 bits."""

import math
import struct
from typing import IO

import numpy as np

from tflrun.core.limits import enforce
from tflrun.errors import InputError
from tflrun.metadata.tensor_spec import TensorSpec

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


def _resampled(samples: np.ndarray, count: int) -> np.ndarray:
    """The same stretch of time in `count` samples, without the frequencies that those cannot hold."""
    return np.fft.irfft(np.fft.rfft(samples, axis=0), count, axis=0) * (count / len(samples))


def waveform(spec: TensorSpec, samples: np.ndarray, rate: int) -> tuple[np.ndarray, str]:
    """The input's array, and what was done. It has an axis of time, and otherwise axes of 1 or one of two channels."""
    shape = list(spec.shape)
    time = max(range(len(shape)), key=lambda i: (shape[i], spec.shape_signature[i] == -1, i > 0), default=0)
    channels = math.prod(shape) // shape[time] if shape and all(shape) else 0
    if channels not in (1, 2) or spec.dtype.kind not in "fiu":
        raise InputError(f"the input {spec}, which no waveform fits; give its features in a .npy file")
    interleaved = spec.metadata.get("channels", 1) == 2 and channels == 1 and shape[time] % 2 == 0
    width = 2 if interleaved else channels
    wanted = spec.metadata.get("sample_rate") or rate
    steps = [
        f"{len(samples) / rate:.3g} s at {rate} Hz"
        + ("" if "sample_rate" in spec.metadata else " (the model names no rate)")
    ]
    if samples.shape[1] != width:
        samples = samples.mean(axis=1, keepdims=True).repeat(width, axis=1)
        steps.append("mixed to mono")
    if wanted != rate:
        count = max(round(len(samples) * wanted / rate), 1)
        enforce("memory_bytes", 64 * count, f"resampling to {wanted} Hz needs {{}} bytes")
        samples = _resampled(samples, count)
        steps.append(f"resampled to {wanted} Hz")
    if spec.shape_signature[time] == -1:
        shape[time] = samples.size // channels
    length = math.prod(shape) // width
    if length != len(samples):
        steps.append(f"{'cut' if length < len(samples) else 'padded with silence'} to {length} samples")
        samples = np.pad(samples[:length], ((0, max(length - len(samples), 0)), (0, 0)))
    if spec.dtype.kind != "f" and not spec.scale:
        samples = samples * 2 ** (min(8 * spec.dtype.itemsize, 16) - 1) + 128 * (spec.dtype == np.uint8)
    return spec.stored(samples.T if 2 in shape[:time] else samples).reshape(shape), ", ".join(steps)
