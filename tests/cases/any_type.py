"""`case` and `each_type` for operators that move complex numbers too. Those are compared by their parts."""

from cases import base
from tools.builder import Tensor


def _parts(r, y):
    return [r.op(name, [y], Tensor()) for name in ("REAL", "IMAG")] if r.dtype(y) == "complex64" else [y]


def _drawing_complex(function):
    def recipe(r, *arguments):
        real = r.data

        def data(dtype, shape):
            return real("float32", (*shape, 2)).view(dtype)[..., 0] if dtype == "complex64" else real(dtype, shape)

        r.data = data
        outputs = function(r, *arguments)
        return [part for y in (outputs if isinstance(outputs, list) else [outputs]) for part in _parts(r, y)]

    return recipe


def case(*arguments, **details):
    return lambda function: base.case(*arguments, **details)(_drawing_complex(function))


def each_type(*arguments, **details):
    return lambda function: base.each_type(*arguments, **details)(_drawing_complex(function))
