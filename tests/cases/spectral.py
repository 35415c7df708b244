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
