"""What kernels are planned for: a device's limits and the user's choices."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Capabilities:
    """The defaults describe a small GPU with nothing beyond OpenCL 1.2."""

    cpu: bool = False
    compute_units: int = 16
    group_size: int = 256  # work-items in every work-group that we launch: a power of two, 1 on a CPU
    groups_per_unit: int = 2  # that run side by side on a compute unit
    local_bytes: int = 32768
    vector_width: int = 4  # 32-bit lanes that one work-item handles best
    max_allocation: int = 1 << 30
    argument_bytes: int = 1024
    doubles: bool = False
    exact_division: bool = False
    integer_dot: bool = False  # cl_khr_integer_dot_product
    sub_groups: bool = False  # of neighbouring work-items, with cl_khr_subgroup_shuffle
    ptx: bool = False  # inline PTX with dp4a, dp2a and scoped memory operations
    mma: bool = False  # tensor cores
    vnni: bool = False  # AVX-512 dot products of bytes
    wgmma: bool = False  # Hopper's tensor cores, which read local memory by themselves
    splits_floats: bool = False  # three tf32 products on the tensor cores beat one in float32
    large_local_bytes: int = 0  # that a work-group may declare if it has a compute unit to itself
    persistent: bool = False  # work-groups can safely wait for each other, as a persistent kernel's do
    host_memory: bool = False  # zero-copy: kernels can read and write memory that stays mapped on the host
    acquire_fence: bool = False  # PTX's fence that only acquires


@dataclass(frozen=True)
class Target:
    caps: Capabilities = Capabilities()
    batch: int = 1  # independent samples that each launch serves
    fast: bool = False  # float products may be rounded to tf32
    tuned: Mapping[str, str] = field(default_factory=dict)  # a step's fingerprint to the name of its best kernel
    half: bool = False  # the factors of float products are float16; it implies `fast`
    builders: int = 1  # above 1, the plan runs only once, and so many of its programs can build side by side
    generic: bool = False  # sizes are arguments of the kernels, so that other shapes can use them too
    throughput: bool = False  # the model has enough arithmetic for the pipelined matrix product

    @cached_property
    def choices(self) -> dict[Hashable, Any]:
        """What `select` has found for the steps so far, so that equal layers are weighed only once."""
        return {}

    shares_external: bool = True  # whether the samples of a batch share the external tensors; those of a loop do not

    @property
    def slots(self) -> int:
        """How many work-groups run at a time."""
        return self.caps.compute_units * self.caps.groups_per_unit
