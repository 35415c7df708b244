"""The front end of speech models: a spectrogram, and its mel-frequency cepstral coefficients."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tflrun.core import limits
from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import MAX_ELEMENTS, Value, apply, constant
from tflrun.ops.elementwise.convert import calculate
from tflrun.ops.recurrent.dense import sums
from tflrun.ops.registry import FLOAT, Lowering, define, flexible_options, single
from tflrun.ops.signal.spectral import transformed

_QUIETEST = np.float32(1e-12)  # of a mel band, before the logarithm


def _framing(op: Operator) -> tuple[int, int, int, bool]:
    """The window, the stride, the length of the transform, and whether magnitudes are squared."""
    with flexible_options(op) as given:
        window, stride, squared = int(given["window_size"]), int(given["stride"]), bool(given.get("magnitude_squared"))
    require(2 <= window <= MAX_ELEMENTS and stride >= 1, f"it cannot have the window {window} and stride {stride}")
    return window, stride, 1 << (window - 1).bit_length(), squared


def _hann(length: int) -> np.ndarray:
    return np.sin(np.pi / length * np.arange(length)) ** 2


def _infer_spectrogram(op: Operator) -> Shape:
    x, (window, stride, length, _) = op.inputs[0], _framing(op)
    require(x.rank == 2, f"the input {list(x.shape)} must be samples by channels")
    return x.shape[1], max((x.shape[0] - window) // stride + 1, 0), length // 2 + 1


def _spectrogram(op: Operator, x: np.ndarray) -> np.ndarray:
    window, stride, length, squared = _framing(op)
    frames = sliding_window_view(x.T, window, axis=1)[:, ::stride]
    return np.abs(np.fft.rfft(frames * _hann(window), length)) ** (1 + squared)


def _lower_spectrogram(op: Operator, ctx: Lowering, x: Value) -> Value:
    (window, stride, length, squared), (channels, count, bins) = _framing(op), op.output.shape
    frames = x.restride((channels, count, window), (1, stride * channels * (count > 1), channels))
    spectra = transformed(ctx, apply("x0 * x1", x.dtype, frames, constant(_hann(window), x.dtype)), length, bins)
    return calculate("x0.x * x0.x + x0.y * x0.y" if squared else "hypot(x0.x, x0.y)", x.dtype, spectra, cost=12)


define("AudioSpectrogram", FLOAT, _infer_spectrogram, _spectrogram, _lower_spectrogram, builtin=False)


def _bands(op: Operator) -> tuple[int, int, int, int]:
    """The lowest and highest frequency in whole hertz, and the counts of bands and coefficients."""
    names = "lower_frequency_limit", "upper_frequency_limit", "filterbank_channel_count", "dct_coefficient_count"
    with flexible_options(op) as given:
        low, high, bands, coefficients = (int(given[name]) for name in names)
    require(0 <= low < high, f"the frequencies from {low} to {high} are no range")
    require(1 <= coefficients <= bands, f"{bands} bands cannot give {coefficients} coefficients")
    return low, high, bands, coefficients


def _infer_mfcc(op: Operator) -> Shape:
    x, rate, (_, _, bands, coefficients) = op.inputs[0], single(op.inputs[1], "sample rate"), _bands(op)
    require(x.rank == 3 and x.shape[2] >= 2, f"the input {list(x.shape)} must be channels by frames by frequencies")
    require(rate > 0, f"the sample rate {rate} must be above 0")
    limits.enforce(
        "memory_bytes", 8 * bands * (x.shape[2] + coefficients + x.size // x.shape[2]), "Mfcc needs {} bytes"
    )
    return (*x.shape[:2], coefficients)


def _matrices(op: Operator) -> tuple[range, np.ndarray, np.ndarray]:
    """The frequencies that count, each band's triangle over them, and the cosine transform."""
    (low, high, bands, coefficients), bins = _bands(op), op.inputs[0].shape[2]
    hertz = single(op.inputs[1], "sample rate") / 2 / (bins - 1)
    used = range(int(1.5 + low / hertz), int(high / hertz) + 1) if high / hertz < bins else range(0)
    corners, spacing = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, retstep=True)
    triangles = np.maximum(1 - np.abs(np.log1p(np.array(used) * hertz / 700) - corners[1:-1, None]) / spacing, 0)
    cosines = np.sqrt(2 / bands) * np.cos(np.pi / bands * np.outer(np.arange(coefficients), np.arange(bands) + 0.5))
    return used, triangles, cosines * (high / hertz < bins)


def _mfcc(op: Operator, x: np.ndarray, _: np.ndarray | None = None) -> np.ndarray:
    used, triangles, cosines = _matrices(op)
    return np.log(np.maximum(np.sqrt(x[..., used.start : used.stop]) @ triangles.T, _QUIETEST)) @ cosines.T


def _lower_mfcc(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    used, triangles, cosines = _matrices(op)
    if not used:
        return constant(_mfcc(op, np.zeros((1, 1, 0))), x.dtype).broadcast(op.output.shape)
    magnitudes = ctx.store(apply("square_root(x0)", x.dtype, x.slice(2, used.start, len(used)), cost=12))
    bands = sums(magnitudes, constant(triangles, x.dtype))
    return sums(
        ctx.store(apply("log(MAX(x0, least))", x.dtype, bands, cost=20, least=_QUIETEST)), constant(cosines, x.dtype)
    )


define(
    "Mfcc",
    FLOAT,
    _infer_mfcc,
    _mfcc,
    _lower_mfcc,
    inputs=(2, 2),
    host_inputs=(1,),
    builtin=False,
    remark="As in LiteRT, a highest frequency beyond the spectrogram gives zeros.",
)
