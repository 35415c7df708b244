"""`--device` (or TFLRUN_DEVICE) picks the OpenCL device for the whole suite."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from tflrun.errors import DeviceError
from tflrun.kernels.codegen import entry
from tflrun.opencl import discovery

ROOT = Path(__file__).parent.parent
IN_CI = bool(os.environ.get("CI"))
os.environ["TFLRUN_MAX_CACHE_BYTES"] = "0"  # tests replace parts of the compiler, which a plan's key does not cover


def pytest_addoption(parser):
    parser.addoption("--device", default=os.environ.get("TFLRUN_DEVICE") or "auto", help="the OpenCL device to test")
    parser.addoption("--everything", action="store_true", help="run every case on OpenCL, with every kind of kernel")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--everything"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def missing(what):
    (pytest.fail if IN_CI else pytest.skip)(what)


@pytest.fixture(scope="session")
def device(request):
    wanted = request.config.getoption("--device")
    try:
        return discovery.find(wanted)
    except DeviceError as error:
        if wanted not in ("auto", "numpy"):
            raise
        return missing(str(error))


@pytest.fixture(params=["numpy", "opencl"])
def backend(request):
    return "numpy" if request.param == "numpy" else request.getfixturevalue("device")


@pytest.fixture
def tensor_cores(device, monkeypatch):
    """The device if it has tensor cores, else an imitation of them."""
    if device.caps.mma:
        return device
    header, emulation = entry.header, (ROOT / "tests/kernels/mma_emulation.cl").read_text()
    monkeypatch.setattr(entry, "header", lambda *arguments: header(*arguments) + emulation)
    return device.assuming(replace(device.portable.caps, mma=True))


@pytest.fixture(scope="session")
def public():
    """The folder of public models and pictures."""
    places = (
        [os.environ["TFLRUN_MODELS"]]
        if os.environ.get("TFLRUN_MODELS")
        else [ROOT.parent / "shared/models", ROOT / "models/public"]
    )
    for place in map(Path, places):
        if (place / "benchmark").is_dir():
            return place
    return missing("no public models: set TFLRUN_MODELS, or run `python -m tools.fetch_models`")


@pytest.fixture(autouse=True)
def no_user_choices(monkeypatch, tmp_path):
    monkeypatch.delenv("TFLRUN_KERNELS", raising=False)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)


_opencl_passes = []


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed and "opencl" in report.nodeid.partition("::")[2]:
        _opencl_passes.append(report.nodeid)


def pytest_sessionfinish(session):
    if IN_CI and not hasattr(session.config, "workerinput") and not _opencl_passes and session.exitstatus == 0:
        print("\nno OpenCL test ran")
        session.exitstatus = 1
