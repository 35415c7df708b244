"""Choosing a device and its kernels, testing a driver on first use, and the errors that drivers cause."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from cases import CASES
from commands import ROOT
from support import allocated, assert_matches
from tflrun import building, tuning
from tflrun import device as driver
from tflrun.device import Device
from tflrun.errors import DeviceError
from tflrun.samples import caller


@pytest.fixture
def twins(device, monkeypatch):
    """Three equal cards, of which the first is unusable."""
    cards = tuple(Device(device.handle) for _ in range(3))
    for card, verdict in zip(cards, ["it is broken", device.caps, device.caps]):
        vars(card)["_verdict"] = verdict
    monkeypatch.setattr(driver, "_devices", lambda: cards)
    return cards


def test_a_number_picks_among_equal_opencl_devices(twins):
    kind, name = twins[0].kind, twins[0].name
    assert driver.find(kind) is driver.find(f"{kind}:1") is twins[1]
    assert driver.find(f"{kind.upper()}:2") is driver.find(f"{name}:2") is driver.find(f"{name[2:9]}:2") is twins[2]
    with pytest.raises(DeviceError, match=r"no usable .* it is broken"):
        driver.find(f"{kind}:0")
    with pytest.raises(DeviceError, match=f"matching '{kind}:3' was found .* the numbers start at 0"):
        driver.find(f"{kind}:3")


def test_equal_opencl_devices_are_told_apart_in_every_process(device):
    if device.platform != "Portable Computing Language":
        pytest.skip("only PoCL can be made to list equal devices")
    text = """
from tflrun import cli, device
assert device.find("cpu:1").handle == device.devices()[0].handle.platform.get_devices()[1]
assert [device.find(f"cpu:{n}")._position[1] for n in (0, 1)] == [0, 1]
cli.main(["devices", "--json"])
"""
    kind = "pthread" if device.name.startswith("pthread") else "cpu"
    environment = os.environ | {"POCL_DEVICES": f"{kind} {kind}"}
    listed = json.loads(subprocess.check_output([sys.executable, "-c", text], env=environment, cwd=ROOT))
    assert [d["selector"] for d in listed if d["name"] == device.name] == ["cpu:0", "cpu:1"]


def test_a_helper_builds_on_the_opencl_device_of_its_number(device):
    with pytest.raises(subprocess.CalledProcessError) as caught:
        building.build_elsewhere("kernel void k() {}", (device._position[0], 99), [])
    assert b"IndexError" in caught.value.stderr


@pytest.mark.parametrize("from_variable", [False, True])
def test_portable_kernels_are_a_plain_gpu_s_on_opencl(from_variable, device, monkeypatch):
    case = CASES["inverted-residuals-uint8"]
    monkeypatch.setenv("TFLRUN_KERNELS", "portable" if from_variable else "simple")
    interpreter = allocated(case.content, device, kernels=None if from_variable else "portable")
    plan = interpreter._session.first.runner.plan
    caps = plan.target.caps
    assert not (caps.cpu or caps.ptx or caps.mma or plan.one_launch or plan.shared) and caps.group_size > 1
    assert "TiledConv" in {type(kernel).__name__ for kernel in plan.kernels}
    assert_matches(caller(interpreter)(case.feed), case.expected)
    assert interpreter.context == device.context and tuning.path(device.portable) != tuning.path(device)


def test_the_functional_operators_take_portable_kernels_on_opencl(device, monkeypatch):
    import pyopencl.array

    from tflrun import functional

    monkeypatch.setenv("TFLRUN_KERNELS", "portable")
    x, before = np.arange(77, dtype=np.float32).reshape(1, 7, 11, 1), device.portable.builds
    result = functional.resize(pyopencl.array.to_device(device.queue(), x), (7, 11))
    assert np.array_equal(result.get(), x) and device.portable.builds > before
