"""Every generated case against LiteRT's reference kernels."""

from cases import CASES
from support import assert_matches, ours, portable_gpu


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("--everything") or metafunc.function is test_case
    metafunc.parametrize("name", [name for name, case in CASES.items() if everything or case.core])


def conforms(name, device, **options):
    case = CASES[name]
    assert_matches(ours(case.content, case.feed, device, **options), case.expected)


def test_case(name, backend):
    conforms(name, backend)


def test_case_with_portable_gpu_kernels(name, device):
    conforms(name, portable_gpu(device))


def test_case_with_simple_kernels(name, device):
    conforms(name, device, kernels="simple")
