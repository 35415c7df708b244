"""Build options, and building several programs at once.

NVIDIA's driver builds one program at a time in a process, but all processes share its cache.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tflrun.kernels.codegen.entry import EXCLUSIVE
from tflrun.kernels.target import Capabilities
from tflrun.opencl.markers import Marker

Program = TypeVar("Program")
Position = tuple[int, int]  # of a platform among all, and of a device in that: equal cards have equal names

_HELPERS = 4
_HELPER_SECONDS = 120
_HELPER = """
import json, sys, pyopencl as cl
(platform, number), options, text = json.load(sys.stdin)
device = cl.get_platforms()[platform].get_devices()[number]
cl.Program(cl.Context([device]), text).build(options, devices=[device])
"""


def options(caps: Capabilities, text: str = "") -> list[str]:
    portable = ["-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * caps.exact_division
    return portable + [f"-cl-nv-maxrregcount={255 if text.startswith(EXCLUSIVE) else 128}"] * caps.ptx  # else two fit


def build_side_by_side(
    build: Callable[[str], Program],
    texts: Sequence[str],
    caps: Capabilities,
    device: Position,
    identity: Sequence[str],
) -> list[Program]:
    """`build` each text. While this process builds the first new one, others put the rest into the driver's cache.

    A text is new until a marker records its build for the device's `identity` and the driver's cache folder.
    """
    markers = {
        text: Marker("built", *identity, os.environ.get("CUDA_CACHE_PATH"), *options(caps), text) for text in texts
    }
    new = [text for text in texts if not markers[text].is_set()]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _HELPERS)) as helpers:
        if not getattr(sys, "frozen", False):  # there, `sys.executable` is the application and not Python
            for text in new[1:]:
                helpers.submit(build_elsewhere, text, device, options(caps, text))  # a helper's failure only costs time
        first = {text: build(text) for text in new[:1]}
    built = [first[text] if text in first else build(text) for text in texts]
    for text in new:
        markers[text].set()
    return built


def build_elsewhere(text: str, device: Position, flags: Sequence[str]) -> None:
    command, request = [sys.executable, "-P", "-c", _HELPER], json.dumps([device, flags, text]).encode()
    subprocess.run(command, input=request, capture_output=True, check=True, timeout=_HELPER_SECONDS)
