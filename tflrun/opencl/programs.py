"""Build options, build logs, and building several programs at once.

NVIDIA's driver builds one program at a time in a process, but all processes share its cache.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from tflrun.kernels.target import Capabilities

Program = TypeVar("Program")
Position = tuple[int, int]  # of a platform among all, and of a device in that: equal cards have equal names

_CACHED_SECONDS = 0.3  # a build that takes longer did not come from the driver's cache
_AROUND_THE_LOG = ("Build on <", "(options:", "(source saved as", "=====")
_HELPERS = 4
_HELPER_SECONDS = 120
_HELPER = """
import json, sys, pyopencl as cl
(platform, number), options, text = json.load(sys.stdin)
device = cl.get_platforms()[platform].get_devices()[number]
cl.Program(cl.Context([device]), text).build(options, devices=[device])
"""


def options(caps: Capabilities) -> list[str]:
    portable = ["-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * caps.exact_division
    return portable + ["-cl-nv-maxrregcount=128"] * caps.ptx  # so that two work-groups fit a compute unit


def cause(message: str) -> str:
    """The first errors in the build log that PyOpenCL's message holds, or else the log's last lines."""
    summary, *lines = filter(None, (" ".join(line.split()) for line in message.splitlines()))
    log = [line for line in lines if not line.startswith(_AROUND_THE_LOG)]
    errors = [line for line in log if re.search(r"\b(error|fatal) ?:", line, re.IGNORECASE)]
    return "; ".join(line[:500] for line in errors[:3] or log[-3:] or [summary.partition(" - ")[0]])


def helped(
    build: Callable[[str], Program], texts: Sequence[str], device: Position, flags: Sequence[str]
) -> list[Program]:
    """`build` each text. If the first is not cached, other processes meanwhile put the rest into the cache."""
    with ThreadPoolExecutor(1) as own, ThreadPoolExecutor(min(os.cpu_count() or 1, _HELPERS)) as helpers:
        first = own.submit(build, texts[0])
        if wait([first], _CACHED_SECONDS).not_done and not getattr(sys, "frozen", False):
            for text in texts[1:]:
                helpers.submit(build_elsewhere, text, device, flags)  # a helper's failure only costs time
    return [first.result(), *map(build, texts[1:])]


def build_elsewhere(text: str, device: Position, flags: Sequence[str]) -> None:
    command, request = [sys.executable, "-P", "-c", _HELPER], json.dumps([device, flags, text]).encode()
    subprocess.run(command, input=request, capture_output=True, check=True, timeout=_HELPER_SECONDS)
