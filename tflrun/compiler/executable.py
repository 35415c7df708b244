"""The part of a plan that a device needs. It is plain data, so it can be stored, and it imports no kernel class."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tflrun.compiler.launches import Launch
from tflrun.compiler.layout import Layout
from tflrun.compiler.lower import Interface
from tflrun.kernels.base import KernelSpec
from tflrun.kernels.expr import Storage
from tflrun.kernels.target import Target

if TYPE_CHECKING:
    from tflrun.compiler.plan import Plan


@dataclass(frozen=True)
class Executable:
    """`specs` and `waits` have an entry for each step."""

    target: Target
    lowered: Interface
    specs: list[KernelSpec]
    waits: list[list[int]]
    layout: Layout
    launches: list[Launch]
    zero_copy: bool  # whether the kernels reach the inputs and outputs in host memory

    @property
    def constants(self) -> list[Storage]:
        pointed = (view.storage for spec in self.specs for view in spec.pointers)
        return [storage for storage in dict.fromkeys(pointed) if storage.data is not None]

    @property
    def persistent(self) -> bool:
        return any(launch.persistent for launch in self.launches)

    @property
    def launch_count(self) -> int:
        return len(self.launches)

    def with_steps(self) -> "Plan":
        """The whole plan, for reports and tuning."""
        raise NotImplementedError
