"""Building programs quickly: side by side, and from binaries."""

from unittest import mock

import numpy as np
import pyopencl as cl
import pytest

from cases import CASES
from support import HOPPER, graph_of
from tflrun.compiler.options import Options
from tflrun.compiler.plan import plan_graph
from tflrun.core import cache
from tflrun.kernels.target import Target
from tflrun.opencl import builders, driver, programs

TEXTS = [f"kernel void k(global int* x) {{ *x = {'1' * n}; }}" for n in range(6, 0, -1)]


def test_a_helper_builds_on_the_opencl_device_of_its_number(device):
    right, wrong = builders.Helper(device.position), builders.Helper((device.position[0], 99))
    assert [helper.build([([], TEXTS[0])]) for helper in (right, wrong)] == [True, False]


def test_helpers_share_only_the_new_programs(monkeypatch, tmp_path):
    def handed_over(texts, identity=("a driver",)):
        shares = []
        helper = mock.Mock(build=lambda requests: shares.append([text for _, text in requests]))
        monkeypatch.setattr(builders, "Helper", lambda device: helper)
        assert builders.Builders((0, 0), identity, 2).build(str.upper, texts, HOPPER) == [*map(str.upper, texts)]
        return shares

    assert handed_over(TEXTS[:2]) == [TEXTS[1:2]]
    assert handed_over(TEXTS[:4]) == [TEXTS[3:4]]
    assert handed_over(TEXTS[:4]) == []
    assert [*map(len, handed_over(TEXTS, identity=("a newer driver",)))] == [2, 2]
    monkeypatch.setenv("CUDA_CACHE_PATH", str(tmp_path))
    assert handed_over(TEXTS[:2]) == [TEXTS[1:2]]


def test_a_plan_that_runs_once_has_the_same_kernels_in_a_program_for_each_builder():
    graph = graph_of(CASES["dense-blocks-appending-float32"].content)
    usual, once = (plan_graph(graph, Target(HOPPER, builders=count), Options()) for count in (1, 3))
    assert (usual.launch_count, once.launch_count) == (1, 3)
    assert [spec.source for spec in usual.specs] == [spec.source for spec in once.specs]


@pytest.fixture
def without_own_cache(device, monkeypatch):
    """Runs a text as on a driver that caches nothing. Gives its result, and what its program was made from."""
    if device.is_nvidia:
        pytest.skip("NVIDIA's driver can hang on a binary")
    monkeypatch.delenv("TFLRUN_MAX_CACHE_BYTES")
    monkeypatch.setattr(programs, "_CACHING_PLATFORMS", ())

    def run(text, identity=device.identity):
        with mock.patch.object(programs, "cl", mock.Mock(wraps=cl, Error=cl.Error)) as watched:
            program = programs.build(device.context, device.handle, identity, text, [])
        queue, buffer, result = device.queue(), device.buffer(4), np.zeros(1, np.int32)
        driver.launcher(queue, driver.kernel(program, "k", [buffer]), 1, 1)()
        driver.copy(queue, result, buffer)
        return result[0], "source" if watched.Program.call_args.args[-1] is text else "binary"

    return run


def test_an_opencl_program_comes_from_its_binary_the_second_time(without_own_cache, tmp_path):
    assert [without_own_cache(TEXTS[-1]) for _ in range(2)] == [(1, "source"), (1, "binary")]
    (entry,) = (tmp_path / "tflrun/compiled").iterdir()
    assert without_own_cache(TEXTS[-1], identity=("a newer driver",)) == (1, "source")
    cache.write(entry.name, [b"whole, but of no use to the driver"])
    assert [without_own_cache(TEXTS[-1]) for _ in range(2)] == [(1, "source"), (1, "binary")]
