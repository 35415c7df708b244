"""Building several programs side by side.

NVIDIA's driver builds one program at a time in a process, but all processes share its cache. So helper processes
build some, and this one then finds them there. A helper's failure only costs time.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from tflrun.kernels.target import Capabilities
from tflrun.opencl import programs
from tflrun.opencl.markers import Marker

Program = TypeVar("Program")
Position = tuple[int, int]  # of a platform among all, and of a device in that: equal cards have equal names

_MOST_HELPERS = 7
_BYTES_PER_HELPER = 2 << 30  # of the device's memory, of which each one's context takes some hundred MB
_HELPER = """
import json, os, sys, threading, pyopencl as cl
try:
    threading.Timer(120, os._exit, [1]).start()
    device = cl.get_platforms()[int(sys.argv[1])].get_devices()[int(sys.argv[2])]
    context = cl.Context([device])
    for options, text in json.load(sys.stdin):
        cl.Program(context, text).build(options, devices=[device])
    print("built", flush=True)
finally:
    os._exit(0)
"""


def most_helpers(device_bytes: int) -> int:
    if getattr(sys, "frozen", False):  # there, `sys.executable` is the application and not Python
        return 0
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores - 1, device_bytes // _BYTES_PER_HELPER, _MOST_HELPERS)


class Helper:
    """A process that opens the device at once, and then waits for its one request."""

    def __init__(self, device: Position) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _HELPER, *map(str, device)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYOPENCL_NO_CACHE": "1"},
        )

    def build(self, requests: Sequence[tuple[list[str], str]]) -> bool:
        """Whether it has built the texts with their options. Its exit takes a while, and is not awaited."""
        process, answer = self._process, b""
        assert process.stdin and process.stdout
        with suppress(OSError), process.stdout:
            with process.stdin:
                process.stdin.write(json.dumps(requests).encode())
            answer = process.stdout.readline()
        threading.Thread(target=process.wait, daemon=True).start()
        return answer.strip() == b"built"


class Builders:
    """The helpers for one device. A text is new until a marker records its build for the device's `identity`."""

    def __init__(self, device: Position, identity: Sequence[str], most: int) -> None:
        self.most, self._device, self._identity = most, device, identity
        self._waiting: list[Helper] = []

    def start(self, count: int) -> None:
        """Have that many ready. Each takes half a second to open the device, which planning can hide."""
        with suppress(OSError):
            while len(self._waiting) < min(count, self.most):
                self._waiting.append(Helper(self._device))

    def build(self, build: Callable[[str], Program], texts: Sequence[str], caps: Capabilities) -> list[Program]:
        """`build` each text, after the helpers have put their shares of the new ones into the driver's cache."""
        if len(texts) == 1 and not self._waiting:
            return [build(texts[0])]
        folder = os.environ.get("CUDA_CACHE_PATH")
        markers = {text: Marker("built", *self._identity, folder, *programs.options(caps), text) for text in texts}
        new = sorted((text for text in texts if not markers[text].is_set()), key=len, reverse=True)
        self.start(len(new) - 1)
        helpers, self._waiting = self._waiting, []
        own, *shares = everyones = [list[str]() for _ in range(1 + len(helpers))]
        for text in new:
            min(everyones, key=lambda share: sum(map(len, share))).append(text)
        threads = [
            threading.Thread(target=helper.build, args=[[(programs.options(caps, x), x) for x in share]], daemon=True)
            for helper, share in zip(helpers, shares)
        ]
        for thread in threads:
            thread.start()
        built = {text: build(text) for text in own}
        for thread, share in zip(threads, shares):
            if share:
                thread.join()
            built |= {text: build(text) for text in share}
        for text in new:
            markers[text].set()
        return [built[text] if text in built else build(text) for text in texts]
