"""The polynomial exponentials and activations, over all magnitudes and more strictly than conformance asks."""

import math

import numpy as np
import pytest

from support import ours, portable_gpu
from tools.builder import Builder, Tensor

ULP = 2.0**-23
# An operator, its options, its value in float64, and the error allowed: a share of the value, plus a share of |x|.
FUNCTIONS = [
    ("EXP", {}, np.exp, 3 * ULP, 0),
    ("LOGISTIC", {}, lambda x: np.where(x < -9, np.exp(x), 1 / (1 + np.exp(-x))), 4 * ULP, 0),
    ("TANH", {}, np.tanh, 3 * ULP, 0),
    ("GELU", {}, lambda x: x / 2 * np.vectorize(math.erfc)(-x / 2**0.5), ULP, ULP),
    (
        "GELU",
        {"approximate": True},
        lambda x: x / 2 * (1 + np.tanh((x + 0.044715 * x**3) * (2 / np.pi) ** 0.5)),
        ULP,
        ULP,
    ),
]


@pytest.mark.parametrize("kind", [lambda device: device, portable_gpu], ids=["own", "portable"])
def test_functions_are_accurate_on_opencl(kind, device):
    every_exponent = np.arange(0, 2**32, 2**17, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every_exponent, np.linspace(-110, 90, 2**15), np.linspace(-6, 6, 2**16)], dtype=np.float32)
    b = Builder()
    given = b.input(Tensor("float32", x.shape, name="x"))
    content = b.finish([b.op(name, [given], **options) for name, options, *_ in FUNCTIONS])
    for result, (name, _, function, relative, absolute) in zip(ours(content, [x], kind(device)), FUNCTIONS):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64))
            finite = np.isfinite(expected.astype(np.float32))
            limit = relative * np.abs(expected) + absolute * np.minimum(np.abs(x), 2) + 2.0**-148
            assert (np.abs(result - expected) / limit)[finite].max() <= 1, name
            np.testing.assert_array_equal(result[~finite], expected[~finite].astype(np.float32), name)
