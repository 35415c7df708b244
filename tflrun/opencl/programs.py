"""Build options, and a cache of program binaries for drivers that have none."""

from collections.abc import Sequence
from contextlib import suppress

from tflrun.core import cache
from tflrun.kernels.codegen.entry import EXCLUSIVE
from tflrun.kernels.target import Capabilities
from tflrun.opencl import pocl
from tflrun.opencl.binding import cl

# These cache programs by themselves. NVIDIA's driver can also hang on a program that is made from a binary.
_CACHING_PLATFORMS = ("NVIDIA CUDA", "Apple", pocl.PLATFORM)


def options(caps: Capabilities, text: str = "") -> list[str]:
    portable = ["-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * caps.exact_division
    portable += ["-cl-std=CL3.0"] * (caps.integer_dot or caps.sub_groups)
    # With 128 registers, two work-groups fit a compute unit. Newer drivers choose by themselves.
    return portable + [f"-cl-nv-maxrregcount={255 if text.startswith(EXCLUSIVE) else 128}"] * caps.ptx


def build(context: cl.Context, device: cl.Device, identity: Sequence[str], text: str, flags: list[str]) -> cl.Program:
    """`identity` names the device and its driver's version. A binary that the driver refuses is built anew."""
    if device.platform.name.strip() in _CACHING_PLATFORMS or not cache.is_enabled():
        return cl.Program(context, text).build(flags, devices=[device])
    name = f"program-{cache.digest(identity, device.extensions, flags, text)}"
    if binary := cache.read(name):
        with suppress(cl.Error):
            return cl.Program(context, [device], [bytes(binary)]).build(flags, devices=[device])
    program = cl.Program(context, text).build(flags, devices=[device])
    with suppress(cl.Error):
        if made := dict(zip(program.devices, program.binaries))[device]:
            cache.write(name, [made])
    return program
