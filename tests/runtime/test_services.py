"""Threads, processes, caches and long runs."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from commands import run
from support import allocated, assert_matches, oracle
from tflrun.opencl import pocl, tuning_cache
from tflrun.perf.timing import caller
from tflrun.verify.random_inputs import random_inputs

DEMO = Path(__file__).parents[2] / "models/colours.tflite"
PRELUDE = f"""
import multiprocessing, sys, numpy as np, tflrun
def answer(_=None):
    interpreter = tflrun.Interpreter({str(DEMO)!r})
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.full((1, 16, 16, 3), [-128, 127, -128], np.int8))
    interpreter.invoke()
    return int(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).argmax())
"""


def started(folder, text, device, **variables):
    script = folder / f"script{len(list(folder.glob('*.py')))}.py"
    script.write_text(PRELUDE + text)
    variables = {"TFLRUN_DEVICE": device.name, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True, env=environment)


def printed(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output.strip()


@pytest.mark.parametrize("name", ["inverted-residuals-int8", "variables-int32"])
def test_eight_threads_with_an_interpreter_each_on_opencl(name, device):
    content = CASES[name].content

    def results(seed, device):
        interpreter = allocated(content, device)
        return [y for iteration in range(20) for y in caller(interpreter)(random_inputs(interpreter, seed + iteration))]

    with ThreadPoolExecutor(8) as pool:
        for seed, found in enumerate(pool.map(results, range(8), [device] * 8)):
            assert_matches(found, results(seed, "numpy"))


def test_calls_on_a_shared_interpreter_take_turns_on_opencl(device):
    r = Recipe(0)
    y = r.op("NEG", [x := r.x("float32", (5000,))])
    r.signature("negate", {"x": x}, {"y": y})
    negate = tflrun.Interpreter(model_content=r.finish(y), device=device).get_signature_runner()

    def right(number):
        x = np.full(5000 + number % 2, number, np.float32)
        return np.array_equal(negate(x=x)["y"], -x)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(right, range(400)))


@pytest.mark.parametrize("host_memory", [True, False])
def test_waiting_for_the_opencl_device_releases_the_gil(host_memory, device):
    """The device is held up until another thread has run."""
    caps = replace(device.caps, host_memory=host_memory and device.caps.host_memory)
    interpreter = allocated(DEMO.read_bytes(), device.assuming(caps))
    gate = cl.UserEvent(interpreter.context)
    cl.enqueue_marker(interpreter._session.first.executor.queue, wait_for=[gate])
    opener = threading.Timer(0.2, gate.set_status, [cl.command_execution_status.COMPLETE])
    opener.start()
    interpreter.invoke()
    assert gate.command_execution_status == cl.command_execution_status.COMPLETE


def test_importing_touches_no_driver_and_workers_can_fork_or_spawn_on_opencl(device, tmp_path):
    text = """
if __name__ == "__main__":
    tflrun.Interpreter, tflrun.functional
    print(tflrun.opencl.discovery._devices.cache_info().currsize)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(pool.map(answer, range(2)))
"""
    assert printed(started(tmp_path, text, device)) == "0\n[1, 1]\n[1, 1]"


def test_use_of_opencl_after_a_fork_is_an_error(device, tmp_path):
    text = f"""
inherited = tflrun.Interpreter({str(DEMO)!r})
inherited.allocate_tensors()
def refusal(number):
    resize = lambda: tflrun.functional.resize(np.ones((1, 2, 2, 1), np.float32), (4, 4))
    try:
        [answer, inherited.invoke, resize, lambda: tflrun.Interpreter({str(DEMO)!r}, device="auto")][number]()
    except tflrun.DeviceError as error:
        return "'spawn'" in str(error)
tflrun.functional.resize(np.ones((1, 2, 2, 1), np.float32), (4, 4))
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(refusal, range(4)), answer())
"""
    assert printed(started(tmp_path, text, device)) == "[True, True, True, True] 1"


def test_a_fork_during_another_thread_s_call_does_not_hang_on_opencl(device, tmp_path):
    text = f"""
import threading
model, x = tflrun.load({str(DEMO)!r}), np.zeros((16, 16, 3), np.int8)
inside = threading.Event()
model.resize = lambda arrays: (inside.set(), threading.Event().wait())
threading.Thread(target=model, args=(x,), daemon=True).start()
inside.wait()
def refusal():
    try:
        model(x)
    except tflrun.DeviceError as error:
        return "'spawn'" in str(error)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(refusal).get(60))
"""
    assert printed(started(tmp_path, text, device)) == "True"


def test_a_buffer_beyond_the_host_s_memory_is_an_error_on_opencl(device, tmp_path):
    if device.kind != "cpu":
        pytest.skip("a cap on the process does not bound this device's memory")
    text = """
import resource
from tflrun.opencl import discovery, driver
device = discovery.find("cpu")
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
try:
    with driver.driver_errors("allocating"):
        [device.buffer(128 << 20) for _ in range(16)]
except tflrun.DeviceError as error:
    print("smaller batch" in str(error))
"""
    assert printed(started(tmp_path, text, device)) == "True"


def caches(folder):
    return dict.fromkeys(("XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"), folder)


def test_eight_processes_share_one_empty_cache_on_opencl(device, tmp_path):
    processes = [started(tmp_path, "print(answer())", device, **caches(tmp_path / "cache")) for _ in range(8)]
    assert [printed(process) for process in processes] == ["1"] * 8


def test_a_second_process_compiles_nothing_and_only_the_opencl_driver_keeps_a_cache(device, tmp_path):
    """A driver writes files for each program that it compiles."""
    variables, listings = caches(tmp_path / "driver") | {"XDG_CACHE_HOME": tmp_path / "others"}, []
    for _ in range(2):
        assert printed(started(tmp_path, "print(answer())", device, **variables)) == "1"
        listings.append(
            {
                (path, path.stat().st_mtime_ns)
                for path in (tmp_path / "driver").rglob("*")
                if path.is_file() and path.stat().st_size > 1000
            }
        )
    assert listings[0] == listings[1] != set()
    others = [path for path in (tmp_path / "others").rglob("*") if path.is_file()]
    assert [(path.parent.name, path.stat().st_size) for path in others] == [("self-test", 0)]


def test_a_cache_that_cannot_be_written_costs_only_time_on_opencl(device, tmp_path):
    (tmp_path / "file").touch()
    variables = {"XDG_CACHE_HOME": tmp_path / "file/cache", "HOME": tmp_path / "file/home"}
    assert printed(started(tmp_path, "print(answer())", device, **variables)) == "1"


def test_a_full_cache_is_left_for_a_temporary_one(tmp_path, monkeypatch):
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    pocl.ensure_cache()
    assert os.environ["POCL_CACHE_DIR"] == str(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=4096))
    pocl.ensure_cache()
    assert os.environ["POCL_CACHE_DIR"] != str(tmp_path) and os.path.isdir(os.environ["POCL_CACHE_DIR"])


def test_running_leaves_the_environment_as_it_was_on_opencl(device, tmp_path):
    text = "import os; print(answer(), 'PYOPENCL_NO_CACHE' in os.environ)"
    assert printed(started(tmp_path, text, device)) == "1 False"


@pytest.mark.parametrize("stored", ["[" * 100_000, '{"a": 1}', "\0\0", "null"], ids=["deep", "odd", "zeros", "null"])
def test_damaged_tuning_is_ignored_on_opencl(stored, device):
    tuning_cache.path(device).parent.mkdir(parents=True)
    tuning_cache.path(device).write_text(stored)
    case = CASES["CONV_2D-deep-int8"]
    assert_matches(caller(allocated(case.content, device))(case.feed), oracle(case.content, case.feed))


@pytest.fixture
def buffers(monkeypatch):
    """The device buffers that are alive, with the collector of cycles off."""
    alive = weakref.WeakSet()

    class Counted(cl.Buffer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            alive.add(self)

    monkeypatch.setattr(cl, "Buffer", Counted)
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.parametrize("name", ["inverted-residuals-int8", "variables-in-loops-and-branches-int32"])
def test_closing_frees_opencl_memory_at_once(name, device, buffers):
    with allocated(CASES[name].content, device) as interpreter:
        caller(interpreter)(CASES[name].feed)
        assert len(buffers) >= 2
    assert not buffers
    with pytest.raises(tflrun.StateError, match="closed"):
        interpreter.invoke()


@pytest.mark.parametrize("name", ["variables-in-loops-and-branches-int32", "WHILE-growing-int32"])
def test_dropping_a_model_with_stages_frees_opencl_memory(name, device, buffers):
    caller(allocated(CASES[name].content, device))(CASES[name].feed)
    assert not buffers


def test_dropping_frees_opencl_memory(device, buffers):
    for iteration in range(20):
        interpreter = allocated(DEMO.read_bytes(), device)
        interpreter.resize_tensor_input(0, [1, 8 + iteration % 2, 8, 3])
        interpreter.allocate_tensors()
        interpreter.invoke()
    del interpreter
    assert not buffers


REPEATED = ["ADD-float32", "variables-int32", "WHILE-growing-int32"]
HEAP_GROWTH = """
import gc, tracemalloc
from cases import CASES
from support import allocated
from tflrun.perf.timing import caller
from tflrun.runtime import tiers
tiers._SECONDS = 0  # hot stages are rebuilt in the first round, however fast the host is
case, sizes = CASES[{name!r}], []
call = caller(allocated(case.content, None))
gc.disable()
tracemalloc.start()
for _ in range(3):
    for _ in range(150):
        call(case.feed)
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4,096 names of attributes alive, by their addresses
    sizes.append(tracemalloc.get_traced_memory()[0])
print(sizes[2] - sizes[1])
"""


@pytest.mark.parametrize("name", REPEATED)
def test_host_memory_stays_flat_on_opencl(name, device, tmp_path):
    """In a process of its own: tracemalloc counts every thread, and xdist's allocates when it moves tests."""
    assert int(printed(started(tmp_path, HEAP_GROWTH.format(name=name), device))) < 2000


@pytest.mark.parametrize("name", REPEATED)
def test_opencl_memory_stays_flat(name, device, buffers, monkeypatch):
    monkeypatch.setattr("tflrun.runtime.tiers._SECONDS", 0)
    call, counts = caller(allocated(CASES[name].content, device)), []
    for _ in range(3):
        for _ in range(150):
            call(CASES[name].feed)
        gc.collect()
        counts.append(len(buffers))
    assert counts[2] == counts[1] > 0


def test_too_little_opencl_memory_says_what_was_needed(device, monkeypatch):
    small = device.assuming(replace(device.caps, max_allocation=1000))
    with pytest.raises(tflrun.DeviceError, match=r"need \d+ bytes.*at most 1000.*smaller batch"):
        allocated(CASES["inverted-residuals-int8"].content, small)
    monkeypatch.setattr(device, "assumed", replace(device.caps, max_allocation=100))
    assert "smaller batch" in run(DEMO, "--device", device.name, status=3).stderr
