"""What a command does not wait for, and what it shows while it waits."""

import io
import subprocess
import sys
import time

import pytest

from commands import DEMO, python
from tflrun.core import progress
from tflrun.opencl import pocl

WATCHED = """
import atexit, sys
from tflrun.cli import main
from tflrun.runtime import plan_cache
plan_cache._LEAST_SECONDS = 0
try:
    main()
finally:
    atexit.register(lambda: print(*sys.modules))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache only on Linux")
def test_a_warm_opencl_command_imports_no_compiler_and_runs_its_exit_handlers(device, tmp_path):
    caches = {"XDG_CACHE_HOME": str(tmp_path), "POCL_CACHE_DIR": str(pocl._folder()), "TFLRUN_MAX_CACHE_BYTES": ""}
    command = python("-c", WATCHED, DEMO, "--device", device.name, "--json", PYTHONUNBUFFERED="", **caches)
    (*cold, before), (*warm, after) = (subprocess.check_output(**command).splitlines() for _ in range(2))
    assert cold == warm and '"outputs"' in "".join(warm)
    assert "tflrun.kernels.select" in before.split()
    assert not {"tflrun.kernels.select", "tflrun.compiler.plan", "ml_dtypes", "tflite"} & {*after.split()}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_long_work_shows_on_a_terminal_only(stream, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", shown := stream())
    with progress.shown("Quick work"):
        pass
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    with progress.shown("Long work", 4) as advance, progress.shown("Its part"):
        advance(3)
        deadline = time.monotonic() + (30 if stream is Terminal else 0.2)
        while "75%" not in shown.getvalue() and time.monotonic() < deadline:
            time.sleep(0.02)
    found = [text in shown.getvalue() for text in ("Quick work", "Its part", "Long work", "75%")]
    assert found == [False, False, stream is Terminal, stream is Terminal]
