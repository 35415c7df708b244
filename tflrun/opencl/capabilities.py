"""What a device can do: the claims that its properties suggest, each tested before it is relied on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from tflrun.core import cache
from tflrun.errors import DeviceError
from tflrun.kernels.expr import source
from tflrun.kernels.target import Capabilities
from tflrun.opencl import driver, pocl
from tflrun.opencl.binding import cl
from tflrun.opencl.markers import Marker

if TYPE_CHECKING:
    from tflrun.opencl.device import Device

_EXTENSIONS = {"integer_dot": "cl_khr_integer_dot_product", "sub_groups": "cl_khr_subgroup_shuffle"}


def probe(device: "Device") -> Capabilities | str:
    """The first claim that passes its tests, or why the device is unusable.

    A pass is recorded, unless an error of the driver's, which may not recur, has ruled out something better.
    """
    if caps := recorded(device):
        return caps
    problem, is_settled = "it has no compiler", True
    for claim in _claims(device.handle, device.only_portable) if device.handle.compiler_available else ():
        try:
            caps = _tested(device, claim)
        except cl.Error as error:
            problem, is_settled = f"it cannot build and run a kernel: {driver.build_errors(str(error))}", False
        except _WrongResultError as error:
            problem = str(error)
        else:
            if is_settled and caps.host_memory == caps.persistent:
                _record(device, claim).set()
            return caps
    return problem


def recorded(device: "Device") -> Capabilities | None:
    passed = (claim for claim in _claims(device.handle, device.only_portable) if _record(device, claim).is_set())
    return next((replace(claim, host_memory=claim.persistent) for claim in passed), None)


def _record(device: "Device", claim: Capabilities) -> Marker:
    return Marker("self-test", *device.identity, device.only_portable, claim, cache.code_digest())


class _WrongResultError(Exception):
    pass


def _claims(device: cl.Device, only_portable: bool) -> Iterator[Capabilities]:
    """What the device may be able to do, the most first."""
    cpu = bool(device.type & cl.device_type.CPU) and not device.type & cl.device_type.GPU
    group_size = min(device.max_work_group_size, device.max_work_item_sizes[0], 256)
    small = Capabilities()  # the GPU that a CPU stands in for
    portable = Capabilities(
        compute_units=small.compute_units if cpu else device.max_compute_units,
        group_size=1 << group_size.bit_length() - 1,
        local_bytes=min(device.local_mem_size, small.local_bytes if cpu else 48 << 10),
        max_allocation=device.max_mem_alloc_size,
        argument_bytes=device.max_parameter_size,
        doubles="cl_khr_fp64" in device.extensions,
        exact_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
    )
    if cpu and not only_portable:
        vectors = replace(
            portable,
            cpu=True,
            compute_units=device.max_compute_units,
            group_size=1,
            groups_per_unit=1,
            local_bytes=device.local_mem_size,
            vector_width=min(max(device.native_vector_width_float, 4), 16),
        )
        if device.platform.name == pocl.PLATFORM:  # each work-group runs to its end on a thread, in coherent memory
            if vectors.vector_width == 16:
                yield replace(vectors, persistent=True, vnni=True)
            yield replace(vectors, persistent=True)
        yield vectors
        return
    if "cl_nv_device_attribute_query" in device.extensions and group_size == 256 and not only_portable:
        major, minor = device.compute_capability_major_nv, device.compute_capability_minor_nv
        if major >= 8:
            data_centre = minor == 0 and major < 12  # the others multiply tf32 no faster than float32
            tensor_cores = replace(portable, ptx=True, mma=True, persistent=True, splits_floats=data_centre)
            large = (98 if not data_centre else 162 if major == 8 else 226) << 10  # the driver reports 48 KiB
            if (major, minor) == (9, 0):
                hopper = replace(tensor_cores, large_local_bytes=large, wgmma=True)
                yield from (replace(hopper, acquire_fence=True), hopper)  # the fence needs a driver from 565 on
            yield replace(tensor_cores, large_local_bytes=large)
            yield tensor_cores
        if major >= 7:
            yield replace(portable, ptx=True, persistent=True)
    offered: dict[str, Any] = {
        name: True for name, extension in _EXTENSIONS.items() if extension in device.extensions.split()
    }
    for count in range(len(offered) * device.version.startswith("OpenCL 3"), 0, -1):
        yield from (replace(portable, **dict(chosen)) for chosen in combinations(offered.items(), count))
    yield portable


def _tested(device: "Device", caps: Capabilities) -> Capabilities:
    """The probes and the self-test share a program, since each build costs a GPU's driver a quarter of a second."""
    from tflrun.opencl.selftest import SelfTest  # it needs all the kernels

    test, queue = SelfTest(caps), device.queue()
    probes = f"#define LARGE_VECTORS {caps.large_local_bytes // 16}\n{source('probes/capabilities')}"
    program = device.compile(test.text + probes, caps)

    def run(name: str, data: np.ndarray, words: Sequence[int], groups: int) -> np.ndarray:
        buffer = device.upload(data)
        driver.launcher(queue, driver.kernel(program, name, [buffer, *words]), groups, caps.group_size)()
        driver.copy(queue, data, buffer)
        return data

    if (run("probe", np.zeros(caps.group_size, np.uint32), (), 1) != 42).any():
        raise _WrongResultError("a test kernel gave a wrong result")
    if problem := test.problem(run):
        raise _WrongResultError(problem)
    return replace(caps, host_memory=caps.persistent and _has_zero_copy(device, program))


def _has_zero_copy(device: "Device", probes: cl.Program) -> bool:
    """Whether a kernel and the host see each other's writes to a buffer that stays mapped."""
    queue, seen = device.queue(), []
    try:
        buffer, host = device.zero_copy_buffer(queue, 4)
    except (DeviceError, cl.Error):
        return False
    for number in (10, 20, 30):
        host[0] = number
        driver.enqueue(queue, driver.kernel(probes, "count_up", [buffer]), (1,), (1,)).wait()
        seen.append(host[0])
    return seen == [11, 21, 31]
