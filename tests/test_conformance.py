"""Every generated case against LiteRT's reference kernels: all on NumPy, and on OpenCL a selection or all."""

from cases import CASES
from cases.base import reaching, selection
from support import assert_matches, ours, portable_gpu


def pytest_generate_tests(metafunc):
    usual = {
        test_case_on_numpy: lambda: CASES,
        test_case_on_opencl: selection,
        test_case_with_portable_gpu_kernels: reaching,
        test_case_with_simple_kernels: lambda: reaching("simple"),
    }
    metafunc.parametrize("name", CASES if metafunc.config.getoption("--everything") else usual[metafunc.function]())


def conforms(name, device, **options):
    case = CASES[name]
    assert_matches(ours(case.content, case.feed, device, **options), case.expected)


def test_case_on_numpy(name):
    conforms(name, "numpy")


def test_case_on_opencl(name, device):
    conforms(name, device)


def test_case_with_portable_gpu_kernels(name, device):
    conforms(name, portable_gpu(device))


def test_case_with_simple_kernels(name, device):
    conforms(name, device, kernels="simple")
