"""OpenCL devices: finding them, testing what they can do, and the few driver calls that tflrun makes."""

import ctypes
import math
import os
import re
import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Self, cast

import numpy as np
import pyopencl as cl

from tflrun.errors import DeviceError
from tflrun.kernels.codegen.entry import header
from tflrun.kernels.expr import source
from tflrun.kernels.target import Capabilities
from tflrun.opencl import pocl, selftest
from tflrun.opencl import programs as building

DriverError = cl.Error
Buffer = cl.Buffer
MemoryObject = cl.MemoryObjectHolder
Queue = cl.CommandQueue
Event = cl.Event
copy, enqueue = cl.enqueue_copy, cl.enqueue_nd_range_kernel

ADVICE = "install your GPU's OpenCL driver, or PoCL for the CPU (apt install pocl-opencl-icd)"
_CACHED_PROGRAMS = 256
_NV_PINNED_ON_HOST = 3  # CL_MEM_LOCATION_HOST_NV | CL_MEM_PINNED_NV
_lock = threading.RLock()
_quiet_compiler = partial(warnings.catch_warnings, action="ignore", category=cl.CompilerWarning)


_owner: int | None = None  # the process that has used OpenCL
FORKED = (
    "this process was forked from one that had used OpenCL, whose drivers do not survive that: "
    "start workers with multiprocessing's 'spawn' method, or fork before the first use of tflrun"
)
_FULL = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")
MEMORY_ADVICE = "free device memory, or use a smaller batch or input, or another device"
# Drivers have no code of their own for a kernel that was stopped. NVIDIA's gives the first two, or an unknown one.
_STOPPED = ("OUT_OF_RESOURCES", "INVALID_COMMAND_QUEUE", "<unknown error", "EXEC_STATUS_ERROR", "DEVICE_NOT_AVAILABLE")
WATCHDOG_ADVICE = (
    "if this GPU drives a display, the display watchdog may have stopped a kernel that ran for seconds: "
    "start the program again with a smaller batch or input, or on a GPU without a display"
)


def refuse_after_fork() -> None:
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        raise DeviceError(FORKED)


def failure(doing: str, error: Exception) -> DeviceError:
    text = str(error).strip()
    if "BUILD_PROGRAM_FAILURE" in text:
        text = (
            f"{building.cause(text)}\nTry `--kernels simple`, a newer driver or another device, and please report this."
        )
    else:
        stopped = any(code in text for code in _STOPPED) and not text.startswith(("clCreate", "create_buffer"))
        advice = [MEMORY_ADVICE] * any(code in text for code in _FULL) + [WATCHDOG_ADVICE] * stopped
        text = "; ".join([text, *advice])
    return DeviceError(f"the OpenCL device failed while {doing}: {text}")


@contextmanager
def driver_errors(doing: str) -> Iterator[None]:
    refuse_after_fork()
    try:
        yield
    except cl.Error as error:
        raise failure(doing, error) from None


def _claims(device: cl.Device, only_portable: bool) -> Iterator[Capabilities]:
    """What the device may be able to do, the most first. Each claim is tested before it is relied on."""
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
            yield replace(vectors, persistent=True)
        yield vectors
        return
    if "cl_nv_device_attribute_query" in device.extensions and group_size == 256 and not only_portable:
        if device.compute_capability_major_nv >= 8:
            yield replace(portable, ptx=True, mma=True, persistent=True)
        if device.compute_capability_major_nv >= 7:
            yield replace(portable, ptx=True, persistent=True)
    yield portable


@dataclass(eq=False)
class Device:
    """A device, with a context and the programs built in it."""

    handle: cl.Device
    given_context: cl.Context | None = None
    assumed: Capabilities | None = None  # plan for these instead of the device's own
    only_portable: bool = False
    builds: int = 0
    _programs: OrderedDict[str, cl.Program] = field(default_factory=OrderedDict)

    @property
    def name(self) -> str:
        return self.handle.name.strip()

    @property
    def platform(self) -> str:
        return self.handle.platform.name.strip()

    @property
    def driver(self) -> str:
        return self.handle.driver_version.strip()

    @property
    def kind(self) -> str:
        kind = self.handle.type
        return "gpu" if kind & cl.device_type.GPU else "cpu" if kind & cl.device_type.CPU else "accelerator"

    @property
    def selector(self) -> str:
        """What `find` takes for this very device, such as "gpu:1"."""
        return f"{self.kind}:{[device.handle for device in _matching(self.kind)].index(self.handle)}"

    @property
    def _position(self) -> tuple[int, int]:
        """The numbers of its platform and of itself in that, by which another process finds it."""
        platform = self.handle.platform
        return cl.get_platforms().index(platform), platform.get_devices().index(self.handle)

    @cached_property
    def portable(self) -> Self:
        """The same device with the kernels that any maker's GPU gets: OpenCL 1.2, and a launch for each step."""
        return self if self.only_portable else type(self)(self.handle, self.context, only_portable=True)

    @cached_property
    def context(self) -> cl.Context:
        return self.given_context or cl.Context([self.handle])

    @cached_property
    def _verdict(self) -> Capabilities | str:
        if self.platform == pocl.PLATFORM:
            pocl.drop_damaged_entries()
        problem = "it has no compiler"
        for caps in _claims(self.handle, self.only_portable) if self.handle.compiler_available else ():
            try:
                program = self._compile(header(caps) + source("probes/capabilities"), caps)
                wrong = self._miscomputes(program, caps)
                if wrong is None:
                    return replace(caps, host_memory=caps.persistent and self._shares_memory(program))
                problem = wrong
            except cl.Error as error:
                problem = f"it cannot build and run a kernel: {building.cause(str(error))}"
        return problem

    @property
    def problem(self) -> str | None:
        """Why the device is unusable, or None."""
        with _lock, _quiet_compiler():
            return self._verdict if isinstance(self._verdict, str) else None

    @property
    def caps(self) -> Capabilities:
        if self.assumed:
            return self.assumed
        if self.problem:
            raise DeviceError(f"the device {self.name} is unusable: {self.problem}")
        assert isinstance(self._verdict, Capabilities)
        return self._verdict

    def assuming(self, caps: Capabilities) -> Self:
        """The same device, planned for as if it had other capabilities."""
        return type(self)(self.handle, self.context, caps)

    def _miscomputes(self, probe: cl.Program, caps: Capabilities) -> str | None:
        queue = self.queue()

        def run(program: cl.Program, name: str, data: np.ndarray, words: Sequence[int], groups: int) -> np.ndarray:
            buffer = self.upload(data)
            launcher(queue, kernel(program, name, [buffer, *words]), groups, caps.group_size)()
            copy(queue, data, buffer)
            return data

        if (run(probe, "probe", np.zeros(caps.group_size, np.uint32), (), 1) != 42).any():
            return "a test kernel gave a wrong result"
        identity = self.platform, self.handle.platform.version, self.name, self.driver, *building.options(caps)
        return selftest.problem(identity, caps, lambda text, *rest: run(self._compile(text, caps), *rest))

    def _shares_memory(self, program: cl.Program) -> bool:
        """Whether a kernel and the host see each other's writes to a buffer that stays mapped."""
        queue, seen = self.queue(), []
        try:
            buffer, host = self.zero_copy_buffer(queue, 4)
        except (DeviceError, cl.Error):
            return False
        for number in (10, 20, 30):
            host[0] = number
            enqueue(queue, kernel(program, "count_up", [buffer]), (1,), (1,)).wait()
            seen.append(host[0])
        return seen == [11, 21, 31]

    def _compile(self, text: str, caps: Capabilities) -> cl.Program:
        return cl.Program(self.context, text).build(building.options(caps), devices=[self.handle])

    def build(self, text: str) -> cl.Program:
        return self.build_all([text])[0]

    def build_all(self, texts: Sequence[str]) -> list[cl.Program]:
        """The program for each source text. Those that are not among the recent ones are built."""
        with driver_errors("building a kernel"), _lock, _quiet_compiler():
            if new := [text for text in dict.fromkeys(texts) if text not in self._programs]:
                build, helped = partial(self._compile, caps=self.caps), self.caps.ptx and len(new) > 1
                flags = building.options(self.caps)
                built = building.helped(build, new, self._position, flags) if helped else map(build, new)
                self._programs.update(zip(new, built))
                self.builds += len(new)
            for text in texts:
                self._programs.move_to_end(text)
            programs = [self._programs[text] for text in texts]
            while len(self._programs) > _CACHED_PROGRAMS:
                self._programs.popitem(last=False)
            return programs

    def queue(self, profiling: bool = False) -> Queue:
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if profiling else 0
        return cl.CommandQueue(self.context, self.handle, properties)

    def buffer(self, size: int) -> Buffer:
        """PoCL allocates other than host memory only at the first launch, and aborts if it cannot."""
        flags = cl.mem_flags.ALLOC_HOST_PTR if self.kind == "cpu" else cl.mem_flags.READ_WRITE
        return cl.Buffer(self.context, flags, max(size, 1))

    def upload(self, data: np.ndarray) -> Buffer:
        if not data.size:
            return self.buffer(0)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def pinned(self, queue: Queue, size: int) -> np.ndarray:
        """Zeroed host bytes that the device can transfer directly."""
        return _mapped(queue, cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, max(size, 1)))

    def zero_copy_buffer(self, queue: Queue, size: int) -> tuple[Buffer, np.ndarray]:
        """A zeroed buffer in host memory and its bytes, for a device with the capability `host_memory`."""
        if self.kind == "cpu":
            buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, max(size, 1))
        else:
            status = ctypes.c_int()
            handle = self._create_buffer_nv(
                self.context.int_ptr, cl.mem_flags.READ_WRITE, _NV_PINNED_ON_HOST, max(size, 1), None, status
            )
            if status.value:
                raise DeviceError(f"the OpenCL driver cannot pin {size} bytes of host memory (error {status.value})")
            buffer = cast(Buffer, cl.Buffer.from_int_ptr(handle, retain=False))
        return buffer, _mapped(queue, buffer)

    @cached_property
    def _create_buffer_nv(self) -> Any:
        """`clCreateBufferNV`, which PyOpenCL does not wrap, from the OpenCL library that PyOpenCL has loaded."""
        pointer, flags = ctypes.c_void_p, ctypes.c_uint64
        look_up = getattr(ctypes.CDLL(cl._cl.__file__), "clGetExtensionFunctionAddressForPlatform", None)
        if look_up is None or "cl_nv_create_buffer" not in self.handle.extensions:
            raise DeviceError("the OpenCL driver has no cl_nv_create_buffer")
        look_up.restype, look_up.argtypes = pointer, [pointer, ctypes.c_char_p]
        signature = ctypes.CFUNCTYPE(
            pointer, pointer, flags, flags, ctypes.c_size_t, pointer, ctypes.POINTER(ctypes.c_int)
        )
        return signature(look_up(self.handle.platform.int_ptr, b"clCreateBufferNV"))


def _mapped(queue: Queue, buffer: Buffer) -> np.ndarray:
    access: Any = cl.map_flags.READ | cl.map_flags.WRITE
    host, _ = cl.enqueue_map_buffer(queue, buffer, access, 0, (buffer.size,), np.dtype(np.uint8))
    host[:] = 0
    return host


def kernel(program: cl.Program, name: str, arguments: Sequence[Buffer | int]) -> cl.Kernel:
    """A kernel with its arguments bound; numbers go as 32-bit words."""
    bound = cl.Kernel(program, name)
    for position, argument in enumerate(arguments):
        bound.set_arg(position, np.uint32(argument) if isinstance(argument, int) else argument)
    return bound


def launcher(queue: Queue, bound: cl.Kernel, groups: int, group_size: int) -> Callable[..., Event]:
    return partial(enqueue, queue, bound, (groups * group_size,), (group_size,))


def microseconds(first: Event, last: Event) -> float:
    """From the start of one finished command to the end of another, on a profiling queue."""
    return (last.profile.end - first.profile.start) / 1000


@cache
def _devices() -> tuple[Device, ...]:
    found: list[Device] = []
    pocl.ensure_cache()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return ()
    for platform in platforms:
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
    with _lock:
        return _devices()


def _matching(word: str) -> list[Device]:
    if word in ("auto", "gpu", "cpu", "accelerator"):
        return [device for device in devices() if word in ("auto", device.kind)]
    return [device for device in devices() if word in device.name.lower()]


def find(wanted: str) -> Device:
    """The best usable device of a kind ("auto", "gpu" or "cpu"), or with `wanted` in its name.

    With ":N" at the end, it is the match of that number, counted from 0. Unusable devices count too, so that a
    number means the same card in every process.
    """
    word = wanted.lower()
    if numbered := re.fullmatch(r"(.+):([0-9]{1,9})", word):
        matching = _matching(numbered[1])[int(numbered[2]) :][:1]
    else:
        matching = _matching(word)
    for device in matching:
        if device.problem is None:
            return device
    what = "OpenCL device" if word == "auto" else f"OpenCL device matching {wanted!r}"
    if matching:
        raise DeviceError(f"no usable {what} ({matching[0].name}: {matching[0].problem}); {ADVICE}")
    others = ", ".join(f"{device.name} as {device.selector}" for device in devices())
    advice = "the numbers start at 0" if numbered and _matching(numbered[1]) else ADVICE
    raise DeviceError(f"no {what} was found{f' (there is {others})' if others else ''}; {advice}")


_adopted: OrderedDict[tuple[int, int], Device] = OrderedDict()


def owner(queue: Queue) -> Device:
    """The device behind a caller's queue, in the caller's context."""
    refuse_after_fork()
    with _lock:
        for device in _devices():
            if vars(device).get("context") == queue.context:
                return device
        key = queue.context.int_ptr, queue.device.int_ptr
        if key not in _adopted:
            _adopted[key] = Device(queue.device, queue.context)
            if len(_adopted) > 8:
                _adopted.popitem(last=False)
        return _adopted[key]


def alignment(array: Any) -> int:
    """The largest power of two, up to 128, that is sure to divide a device array's address."""
    memory, start = array.base_data, 0
    if isinstance(memory, cl.SVMPointer):
        start = memory.svm_ptr
    elif memory is not None and memory.flags & cl.mem_flags.USE_HOST_PTR:
        start = memory.get_host_array((1,), np.dtype(np.uint8)).ctypes.data
    return math.gcd(128, start, array.offset)


def is_array(candidate: object) -> bool:
    """Whether it is a `pyopencl.array.Array`."""
    return "pyopencl.array" in sys.modules and isinstance(candidate, array_type())


def array_type() -> Any:
    import pyopencl.array  # slow to import, and needed only by callers that have done so

    return pyopencl.array.Array
