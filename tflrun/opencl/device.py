"""One OpenCL device: its context, its capabilities, the programs built for it, and its queues and buffers."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from tflrun.core import progress
from tflrun.errors import DeviceError
from tflrun.kernels.target import Capabilities
from tflrun.opencl import capabilities, driver, programs
from tflrun.opencl.binding import cl
from tflrun.opencl.builders import Builders, most_helpers
from tflrun.opencl.driver import Buffer, Queue, driver_errors, mapped, pinned_on_host

LOCK = threading.RLock()  # around listing devices, probing them and building programs
_CONTEXT_LOCK = threading.Lock()
_CACHED_PROGRAMS = 256
_quiet_compiler = partial(warnings.catch_warnings, action="ignore", category=cl.CompilerWarning)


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
    def identity(self) -> tuple[str, ...]:
        """What names this card and its driver's version."""
        return self.platform, self.handle.platform.version, self.name, self.driver

    @property
    def position(self) -> tuple[int, int]:
        """The numbers of its platform and of itself in that, by which another process finds it."""
        platform = self.handle.platform
        return cl.get_platforms().index(platform), platform.get_devices().index(self.handle)

    @cached_property
    def portable(self) -> Self:
        """The same device with the kernels that any maker's GPU gets: OpenCL 1.2, and a launch for each step."""
        return self if self.only_portable else type(self)(self.handle, self.context, only_portable=True)

    @cached_property
    def context(self) -> cl.Context:
        with _CONTEXT_LOCK:
            self.given_context = self.given_context or driver.new_context(self.handle)
            return self.given_context

    @cached_property
    def builders(self) -> Builders | None:
        """The helper processes for a driver that needs them to build side by side."""
        if not self.is_nvidia or self.only_portable:
            return None
        return Builders(self.position, self.identity, most_helpers(self.handle.global_mem_size))

    @property
    def is_nvidia(self) -> bool:
        return "cl_nv_device_attribute_query" in self.handle.extensions

    @cached_property
    def _verdict(self) -> Capabilities | str:
        return capabilities.probe(self)

    @property
    def problem(self) -> str | None:
        """Why the device is unusable, or None."""
        with LOCK, _quiet_compiler():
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

    def compile(self, text: str, caps: Capabilities) -> cl.Program:
        """A build for these capabilities that is cached only on disk."""
        return programs.build(self.context, self.handle, self.identity, text, programs.options(caps, text))

    def build(self, text: str) -> cl.Program:
        return self.build_all([text])[0]

    def build_all(self, texts: Sequence[str]) -> list[cl.Program]:
        """The program for each source text. Those that are not among the recent ones are built."""
        with driver_errors("building a kernel"), LOCK, _quiet_compiler():
            if new := [text for text in dict.fromkeys(texts) if text not in self._programs]:
                self._programs.update(zip(new, self._build_new(new)))
                self.builds += len(new)
            for text in texts:
                self._programs.move_to_end(text)
            wanted = [self._programs[text] for text in texts]
            while len(self._programs) > _CACHED_PROGRAMS:
                self._programs.popitem(last=False)
            return wanted

    def _build_new(self, texts: Sequence[str]) -> list[cl.Program]:
        caps = self.caps
        with progress.shown("Building kernels", len(texts) if len(texts) > 1 else None) as advance:

            def build(text: str) -> cl.Program:
                program = self.compile(text, caps)
                advance(1)
                return program

            return self.builders.build(build, texts, caps) if self.builders else [*map(build, texts)]

    def queue(self, profiling: bool = False) -> Queue:
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if profiling else 0
        return cl.CommandQueue(self.context, self.handle, properties)

    @cached_property
    def shared_queue(self) -> Queue:
        """For the arrays of callers who have no queue."""
        return self.queue()

    def buffer(self, size: int) -> Buffer:
        """Device memory. On a CPU it is host memory: PoCL allocates any other at the first launch, or aborts there."""
        flags = cl.mem_flags.ALLOC_HOST_PTR if self.kind == "cpu" else cl.mem_flags.READ_WRITE
        return cl.Buffer(self.context, flags, max(size, 1))

    def upload(self, data: np.ndarray) -> Buffer:
        if not data.size:
            return self.buffer(0)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def pinned(self, queue: Queue, size: int) -> np.ndarray:
        """Zeroed host bytes that the device can transfer directly."""
        return mapped(queue, cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, max(size, 1)))

    def zero_copy_buffer(self, queue: Queue, size: int) -> tuple[Buffer, np.ndarray]:
        """A zeroed buffer in host memory and its bytes, for a device with the capability `host_memory`."""
        if self.kind == "cpu":
            buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, max(size, 1))
        else:
            buffer = pinned_on_host(self.context, self.handle, size)
        return buffer, mapped(queue, buffer)
