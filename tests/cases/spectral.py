import numpy as np
from flatbuffers import flexbuffers

from cases.base import case, variants
from tools.builder import Tensor, const

TRANSFORMS = {
    "short": [((3, 1, 16), [1, 16]), ((2, 2), [2, 2]), ((1, 5), [1, 2]), ((4, 3), [4, 2])],
    "audio": [((5, 1, 400), [1, 512]), ((1, 4096), [1, 4096])],
    "planes": [((2, 3, 5, 9), [8, 8]), ((70, 20), [64, 32])],
}


def parts(r, z, names=("REAL", "IMAG")):
    return [r.op(name, [z], Tensor()) for name in names]


@variants("RFFT2D", ("float32",), {name: {"table": table} for name, table in TRANSFORMS.items()}, core=("float32",))
def _(r, dtype, table):
    spectra = [r.op("RFFT2D", [r.x(dtype, shape), const(lengths)], Tensor("complex64")) for shape, lengths in table]
    return [part for z in spectra for part in parts(r, z)]


@case("RFFT2D-of-nothing", ("float32",))
def _(r, dtype):
    return parts(r, r.op("RFFT2D", [r.x(dtype, (2, 0, 3)), const([2, 4])], Tensor("complex64")))


@case("complex", ("complex64",))
def _(r, dtype):
    a, b = (r.x(dtype, shape, r.data("float32", (*shape, 2)).view(dtype)) for shape in ((5, 8), (8,)))
    widened = [r.op("CAST", [r.x(kind, (6,))], Tensor(dtype)) for kind in ("float32", "int32", "bool", "float16")]
    return [
        *parts(r, r.op("MUL", [a, b]), ("REAL", "IMAG", "COMPLEX_ABS")),
        *(r.op("CAST", [a], Tensor(kind)) for kind in ("float32", "int8", "bool", "float16")),
        *(part for z in widened for part in parts(r, z)),
    ]


def spectrogram(r, x, window, stride, squared=True):
    options = {"window_size": window, "stride": stride, "magnitude_squared": squared}
    return r.op("AudioSpectrogram", [x], custom=flexbuffers.Dumps(options))


def mfcc(r, x, rate, low=20, high=4000, bands=40, coefficients=13):
    names = "lower_frequency_limit", "upper_frequency_limit", "filterbank_channel_count", "dct_coefficient_count"
    return r.op("Mfcc", [x, rate], custom=flexbuffers.Dumps(dict(zip(names, (low, high, bands, coefficients)))))


@case("AudioSpectrogram", ("float32",))
def _(r, dtype):
    table = [((100, 2), 16, 5, False), ((50, 3), 2, 7, True), ((40, 1), 33, 100, False), ((5, 2), 8, 1, True)]
    return [spectrogram(r, r.x(dtype, shape), *framing) for shape, *framing in table]


@case("Mfcc", ("float32",))
def _(r, dtype):
    x = r.x(dtype, (2, 3, 65), r.random.random((2, 3, 65)) ** 4 * np.arange(3)[:, None])
    table = [(8000, 0, 4000, 10, 10), (22050, 300.5, 7600.5, 30, 4), (4000, 20, 4000, 8, 3), (48000, 10, 20, 2, 2)]
    return [mfcc(r, x, const([rate]), *bands) for rate, *bands in table]


@case("speech-front-end", ("float32",), core=("float32",))
def _(r, dtype):
    return mfcc(r, spectrogram(r, r.x(dtype, (4000, 1)), 480, 160), r.parameter([16000]))


@case("aeq.hadamard_rotation", ("float32",))
def _(r, dtype):
    results = []
    for shape, size in ((3, 24), 8), ((2, 3, 512), 256), ((1, 5), 1), ((1, 2), 2):
        options = flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1] * size})
        results.append(r.op("aeq.hadamard_rotation", [r.x(dtype, shape)], Tensor(dtype, shape), custom=options))
    return results
