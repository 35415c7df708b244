"""Choosing a device and its kernels, testing a driver on first use, and the errors that drivers cause."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import chain, repeat
from unittest.mock import DEFAULT, Mock

import numpy as np
import pyopencl as cl
import pytest

from cases import CASES
from cases.base import Recipe
from commands import ROOT
from support import allocated, assert_matches, oracle, ours
from tflrun.core import cache
from tflrun.errors import DeviceError
from tflrun.kernels.codegen import entry
from tflrun.kernels.target import Capabilities
from tflrun.opencl import capabilities, discovery, driver, pocl, selftest, tuning_cache
from tflrun.opencl.device import Device
from tflrun.perf.timing import caller
from tools.builder import Tensor


@pytest.fixture
def twins(device, monkeypatch):
    """Three equal cards, of which the first is unusable."""
    cards = tuple(Device(device.handle) for _ in range(3))
    for card, verdict in zip(cards, ["it is broken", device.caps, device.caps]):
        vars(card)["_verdict"] = verdict
    monkeypatch.setattr(discovery, "_devices", lambda: cards)
    return cards


def test_a_number_picks_among_equal_opencl_devices(twins):
    kind, name = twins[0].kind, twins[0].name
    assert discovery.find(kind) is discovery.find(f"{kind}:1") is twins[1]
    assert (
        discovery.find(f"{kind.upper()}:2")
        is discovery.find(f"{name}:2")
        is discovery.find(f"{name[2:9]}:2")
        is twins[2]
    )
    with pytest.raises(DeviceError, match=r"no usable .* it is broken"):
        discovery.find(f"{kind}:0")
    with pytest.raises(DeviceError, match=f"matching '{kind}:3' was found .* the numbers start at 0"):
        discovery.find(f"{kind}:3")


def test_equal_opencl_devices_are_told_apart_in_every_process(device):
    if device.platform != pocl.PLATFORM:
        pytest.skip("only PoCL can be made to list equal devices")
    text = """
from tflrun import cli
from tflrun.opencl import discovery
assert discovery.find("cpu:1").handle == discovery.devices()[0].handle.platform.get_devices()[1]
assert [discovery.find(f"cpu:{n}").position[1] for n in (0, 1)] == [0, 1]
cli.main(["devices", "--json"])
"""
    kind = "pthread" if device.name.startswith("pthread") else "cpu"
    environment = os.environ | {"POCL_DEVICES": f"{kind} {kind}"}
    listed = json.loads(subprocess.check_output([sys.executable, "-c", text], env=environment, cwd=ROOT))
    assert [d["selector"] for d in listed if d["name"] == device.name] == ["cpu:0", "cpu:1"]


@pytest.mark.parametrize("from_variable", [False, True])
def test_portable_kernels_are_a_plain_gpu_s_on_opencl(from_variable, device, monkeypatch):
    case = CASES["inverted-residuals-uint8"]
    monkeypatch.setenv("TFLRUN_KERNELS", "portable" if from_variable else "simple")
    interpreter = allocated(case.content, device, kernels=None if from_variable else "portable")
    plan = interpreter._session.first.executor.plan
    caps = plan.target.caps
    assert not (caps.cpu or caps.ptx or caps.mma or plan.persistent or plan.zero_copy) and caps.group_size > 1
    assert "TiledConv" in {type(kernel).__name__ for kernel in plan.kernels}
    assert_matches(caller(interpreter)(case.feed), case.expected)
    assert interpreter.context == device.context and tuning_cache.path(device.portable) != tuning_cache.path(device)


@pytest.mark.parametrize("name", ["NON_MAX_SUPPRESSION-V5-soft-float32", "RIGHT_SHIFT-int8"])
def test_portable_kernels_that_once_crashed_mesa_on_opencl(name, device):
    assert_matches(ours(CASES[name].content, CASES[name].feed, device, kernels="portable"), CASES[name].expected)


@pytest.mark.parametrize("doubles", [False, True])
def test_portable_kernels_round_tied_zero_points_as_litert_on_opencl(doubles, device):
    """A range whose zero lies halfway between two steps, for every such place and at many scales."""
    random, depths = np.random.default_rng(0), np.arange(511).repeat(40)
    scales = random.integers(1, 1 << 15, len(depths)) * 2.0 ** random.integers(-60, 60, len(depths))
    ties = np.stack([-depths, 510 - depths], axis=1) * scales[:, None]
    x = np.concatenate([ties, random.uniform(0.1, 9, (2000, 1)) * [-1, 1], random.normal(size=(2000, 2))])
    r = Recipe(0)
    identity = Tensor("int8", (2, 2), 0.5, data=np.eye(2, dtype="int8"))
    y = r.op("FULLY_CONNECTED", [r.x("float32", x.shape, x), identity, None], asymmetric_quantize_inputs=True)
    content, caps = r.finish(y), device.portable.caps
    (found,) = ours(content, r.feed, device.assuming(replace(caps, doubles=doubles and caps.doubles)))
    np.testing.assert_allclose(found, oracle(content, r.feed)[0], rtol=1e-6)


def test_the_functional_operators_take_portable_kernels_on_opencl(device, monkeypatch):
    import pyopencl.array

    from tflrun import functional

    monkeypatch.setenv("TFLRUN_KERNELS", "portable")
    x, before = np.arange(77, dtype=np.float32).reshape(1, 7, 11, 1), device.portable.builds
    result = functional.resize(pyopencl.array.to_device(device.queue(), x), (7, 11))
    assert np.array_equal(result.get(), x) and device.portable.builds > before


def test_a_gpu_s_persistent_kernel_stays_within_its_buffers_on_opencl(device, monkeypatch):
    """Work-groups of 32 on PoCL, with guard bytes around each buffer."""
    if device.platform != pocl.PLATFORM:
        pytest.skip("the guards need buffers in host memory")
    guarded, margin = [], 1 << 16

    def upload(self, data):
        memory = np.full(data.nbytes + 3 * margin, 0xAB, np.uint8)
        start = margin + -memory.ctypes.data % margin
        before, inside, after = np.split(memory, [start, start + data.nbytes])
        inside[:] = data.reshape(-1).view(np.uint8)
        guarded.extend([before, after])
        return cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=inside)

    gpu = device.assuming(
        replace(
            device.caps, cpu=False, compute_units=2, group_size=32, local_bytes=32768, vector_width=4, host_memory=False
        )
    )
    # In a switch, PoCL 3.1 lets all work-items follow the first at a branch that comes straight after a barrier.
    header, spaced = entry.header, '#define barrier(fence) do { barrier(fence); __asm__ volatile(""); } while (0)\n'
    monkeypatch.setattr(entry, "header", lambda *arguments: spaced + header(*arguments))
    monkeypatch.setattr(Device, "upload", upload)
    monkeypatch.setattr(Device, "buffer", lambda self, size: upload(self, np.zeros(max(size, 1), np.uint8)))
    case = CASES["dense-block-float32"]
    interpreter = allocated(case.content, gpu)
    assert interpreter._session.first.executor.plan.persistent
    for _ in range(2):
        assert_matches(caller(interpreter)(case.feed), case.expected)
    assert guarded and all((guard == 0xAB).all() for guard in guarded)


@pytest.fixture
def verdict(device):
    """The problem of a device that is met anew, as in another process, and whether a convolution was built for it."""

    def find_out():
        fresh, built = Device(device.handle, device.context), []
        compile_ = fresh.compile
        fresh.compile = lambda text, caps: built.append(text) or compile_(text, caps)
        return fresh.problem, any("_kernel(" in text for text in built)

    return find_out


def miscompile(monkeypatch):
    """As a driver that drops a saturation, which spoils under 2% of the results."""
    header = entry.header
    monkeypatch.setattr(entry, "header", lambda caps: header(caps) + "#undef CLAMP\n#define CLAMP(x, a, b) (x)\n")


def test_a_miscompiling_opencl_driver_is_refused_every_time(verdict, device, monkeypatch):
    assert verdict() == (None, True)
    miscompile(monkeypatch)
    monkeypatch.setattr(cache, "code_digest", lambda: "another source, so the record of the first does not count")
    for _ in range(2):
        assert re.fullmatch(r"its driver miscompiles kernels: \d+ of .* 32768 results are wrong", verdict()[0])
    with pytest.raises(DeviceError, match="unusable: its driver miscompiles"):
        allocated(CASES["MEAN-float32"].content, Device(device.handle, device.context))


def test_a_pass_is_recorded_for_one_opencl_driver_version(verdict, monkeypatch):
    assert [verdict(), verdict()] == [(None, True), (None, False)]
    monkeypatch.setattr(Device, "driver", "newer")
    assert [verdict(), verdict()] == [(None, True), (None, False)]


def test_a_passing_error_of_the_opencl_driver_does_not_cost_a_capability_for_good(device):
    def met(errors):
        fresh = Device(device.handle, device.context)
        fresh.compile = Mock(side_effect=chain(errors, repeat(DEFAULT)), wraps=fresh.compile)
        return fresh.problem or fresh.caps

    assert met([cl.RuntimeError("out of resources")]) != device.caps or not (device.caps.vnni or device.caps.ptx)
    assert met([]) == device.caps


def test_a_pass_of_the_portable_opencl_kernels_does_not_hide_better_ones(device, monkeypatch):
    """A GPU's last claim is the portable one."""
    claims = [replace(device.caps, host_memory=False), device.portable.caps]
    monkeypatch.setattr(capabilities, "_claims", lambda handle, only_portable: claims[only_portable:])
    met = [Device(device.handle, device.context, only_portable=portable).caps for portable in (True, False)]
    assert met == [device.portable.caps, device.caps]


def test_a_damaged_record_costs_only_a_test_on_opencl(verdict, tmp_path):
    verdict()
    (record,) = (tmp_path / "tflrun/self-test").iterdir()
    record.unlink()
    record.mkdir()
    assert verdict() == (None, True)
    shutil.rmtree(tmp_path / "tflrun")
    (tmp_path / "tflrun").write_bytes(b"\xff")  # nothing can be written below it, even by root
    assert [verdict(), verdict()] == [(None, True)] * 2


@pytest.mark.parametrize("units", [2, 16, 304])
def test_the_self_test_has_the_tiles_that_mesa_once_miscompiled(units):
    """Each work-item fetches the operands of two vectors ahead."""
    source = selftest.planned(Capabilities(compute_units=units))[0].source
    early, rows, columns = (int(re.search(rf"#define {name} (\d+)", source)[1]) for name in ("EARLY", "BM", "BN"))
    assert early and rows * columns == 2 * 256 * 4


def test_the_cause_comes_from_the_opencl_build_log(verdict, device, monkeypatch):
    broken = "".join(f'#warning "a warning of some length, number {n}"\n' for n in range(60)) + "#error no such luck\n"
    with pytest.raises(DeviceError, match="no such luck"):
        device.build(broken)
    monkeypatch.setattr(entry, "header", lambda caps: broken)
    problem, _ = verdict()
    assert "no such luck" in problem and "BUILD_PROGRAM_FAILURE" not in problem and len(problem) < 400


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "warning: a\n" * 99 + "error: unknown target CPU 'generic'\n1 error generated.",
            "error: unknown target CPU 'generic'",
        ),
        ("ptxas info : b\nptxas fatal   : Unresolved extern function", "ptxas fatal : Unresolved extern function"),
        ("Invalid build option: -x", "Invalid build option: -x"),
        ("", "clBuildProgram failed: BUILD_PROGRAM_FAILURE"),
    ],
    ids=["clang", "ptxas", "no error line", "empty"],
)
def test_the_cause_in_other_build_logs(log, cause):
    summary = " - ".join(["clBuildProgram failed: BUILD_PROGRAM_FAILURE"] * 3)
    assert driver.build_errors(f"{summary}\n\nBuild on <pyopencl.Device 'x'>:\n\n{log}\n(options: -w)") == cause


@pytest.mark.parametrize(
    ("text", "watchdog", "memory"),
    [
        ("clFinish failed: OUT_OF_RESOURCES", True, True),
        ("clFinish failed: INVALID_COMMAND_QUEUE", True, False),
        ("clEnqueueReadBuffer failed: <unknown error -9999>", True, False),
        ("clWaitForEvents failed: EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST", True, False),
        ("clCreateBuffer failed: OUT_OF_RESOURCES", False, True),
        ("clEnqueueNDRangeKernel failed: MEM_OBJECT_ALLOCATION_FAILURE", False, True),
    ],
)
def test_a_stopped_kernel_s_error_names_the_watchdog(text, watchdog, memory):
    message = str(driver.failure("running the model", RuntimeError(text)))
    assert text in message and ("display watchdog" in message, "free device memory" in message) == (watchdog, memory)
