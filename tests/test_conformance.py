"""Every generated case against LiteRT's reference kernels: all on NumPy, and on OpenCL a selection or all."""

import numpy as np
import pytest

from cases import CASES
from cases.base import reaching, selection
from support import assert_matches, ours, portable_gpu


def pytest_generate_tests(metafunc):
    usual = {
        test_case_on_numpy: lambda: CASES,
        test_case_on_opencl: selection,
        test_case_with_portable_gpu_kernels: reaching,
        test_case_with_simple_kernels: lambda: reaching("simple"),
        test_case_with_generic_kernels: lambda: ["CONV_2D-ragged-float32"],
    }
    metafunc.parametrize("name", CASES if metafunc.config.getoption("--everything") else usual[metafunc.function]())


def spoiled(x):
    """With a wrong bit in one integer, a longer string, or the median of the ordinary floats off by a hundredth."""
    x = np.array(x, order="C")
    if x.dtype.hasobject:
        x.flat[-1] += b"!"
        return x
    flat = x.reshape(-1).view(x.real.dtype)
    if x.dtype.kind not in "fcV":
        flat[-1:].view(np.uint8)[0] ^= 1
        return x
    order = np.argsort(np.abs(flat))
    ordinary = order[(np.abs(flat[order]) > 1e-3) & (np.abs(flat[order]) < 5e4)]
    if ordinary.size:
        flat[ordinary[ordinary.size // 2]] *= 0.99
    else:
        flat[order[0]] = 0.01
    return x


def conforms(name, device, **options):
    case = CASES[name]
    assert_matches(ours(case.content, case.feed, device, **options), case.expected)


def test_case_on_numpy(name):
    """The same comparison must fail once an ordinary element of any output is spoiled."""
    case = CASES[name]
    results, expected = ours(case.content, case.feed, "numpy"), case.expected
    assert_matches(results, expected)
    for result, right in zip(results, expected):
        if right.size:
            with pytest.raises(AssertionError, match="1 of"):
                assert_matches([result], [spoiled(right)])


def test_case_on_opencl(name, device):
    conforms(name, device)


def test_case_with_portable_gpu_kernels(name, device):
    conforms(name, portable_gpu(device))


def test_case_with_simple_kernels(name, device):
    conforms(name, device, kernels="simple")


@pytest.mark.parametrize("portable", [False, True])
def test_case_with_generic_kernels(name, device, portable, monkeypatch, caplog):
    monkeypatch.setenv("TFLRUN_MAX_SPECIALIZED_SHAPES", "0")
    caplog.set_level("DEBUG", "tflrun")
    conforms(name, portable_gpu(device) if portable else device)
    assert "no shape-generic plan" not in caplog.text
