"""Listing the OpenCL devices, and finding one by a user's word or by a caller's queue."""

import re
import threading
from collections import OrderedDict
from contextlib import suppress
from functools import cache

from tflrun.core.cache import code_digest
from tflrun.errors import DeviceError
from tflrun.opencl import capabilities, driver, icd, pocl
from tflrun.opencl.binding import cl
from tflrun.opencl.device import LOCK, Device
from tflrun.opencl.driver import Queue, refuse_after_fork

ADVICE = "install your GPU's OpenCL driver, or PoCL for the CPU (apt install pocl-opencl-icd)"
_NUMBERED = r"(.+):([0-9]{1,9})"


@cache
def _devices() -> tuple[Device, ...]:
    found: list[Device] = []
    pocl.ensure_cache()
    icd.load_drivers(driver.EXTENSION)
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return ()
    for platform in dict.fromkeys(platforms):  # two ICD files may name one driver
        try:
            found += [Device(handle) for handle in platform.get_devices() if handle.available]
        except cl.Error:
            continue

    def rank(device: Device) -> tuple[bool, bool, int]:
        handle = device.handle
        return (
            device.kind == "gpu",
            not handle.host_unified_memory,
            handle.max_compute_units * handle.max_clock_frequency,
        )

    return tuple(sorted(found, key=rank, reverse=True))


def devices() -> tuple[Device, ...]:
    """Every OpenCL device, the most promising first."""
    refuse_after_fork()
    with LOCK:
        return _devices()


def _matching(word: str) -> list[Device]:
    if word in ("auto", "gpu", "cpu", "accelerator"):
        return [device for device in devices() if word in ("auto", device.kind)]
    return [device for device in devices() if word in device.name.lower()]


def selector(device: Device) -> str:
    """What `find` takes for this very device, such as "gpu:1"."""
    return f"{device.kind}:{[other.handle for other in _matching(device.kind)].index(device.handle)}"


def candidates(wanted: str) -> list[Device]:
    """Those that `find` tries, usable or not."""
    numbered = re.fullmatch(_NUMBERED, word := wanted.lower())
    return _matching(numbered[1])[int(numbered[2]) :][:1] if numbered else _matching(word)


def open_early(wanted: str, with_builders: bool = False) -> None:
    """Start the driver and make the context that `find` will need, in a thread. Errors are left for `find` to meet."""

    def work() -> None:
        with suppress(DeviceError, cl.Error):
            for device in candidates(wanted)[:1]:
                if with_builders and device.builders and not capabilities.recorded(device):  # no cache has anything
                    device.builders.start(device.builders.most)
                device.context  # noqa: B018

    code_digest()  # in the thread, each file would wait for the GIL
    threading.Thread(target=work).start()


def find(wanted: str) -> Device:
    """The best usable device of a kind ("auto", "gpu" or "cpu"), or with `wanted` in its name.

    With ":N" at the end, it is the match of that number, counted from 0. Unusable devices count too, so that a
    number means the same card in every process.
    """
    word = wanted.lower()
    numbered, matching = re.fullmatch(_NUMBERED, word), candidates(word)
    for device in matching:
        if device.problem is None:
            return device
    what = "OpenCL device" if word == "auto" else f"OpenCL device matching {wanted!r}"
    if matching:
        raise DeviceError(f"no usable {what} ({matching[0].name}: {matching[0].problem}); {ADVICE}")
    others = ", ".join(f"{device.name} as {selector(device)}" for device in devices())
    advice = "the numbers start at 0" if numbered and _matching(numbered[1]) else ADVICE
    raise DeviceError(f"no {what} was found{f' (there is {others})' if others else ''}; {advice}")


_adopted: OrderedDict[tuple[int, int], Device] = OrderedDict()


def owner(queue: Queue) -> Device:
    """The device behind a caller's queue, in the caller's context."""
    refuse_after_fork()
    with LOCK:
        for device in _devices():
            if device.given_context is not None and device.given_context == queue.context:
                return device
        key = queue.context.int_ptr, queue.device.int_ptr
        if key not in _adopted:
            _adopted[key] = Device(queue.device, queue.context)
            if len(_adopted) > 8:
                _adopted.popitem(last=False)
        return _adopted[key]
