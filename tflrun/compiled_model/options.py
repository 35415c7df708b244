"""LiteRT's option classes. Scripts can pass them, and they have no effect: tflrun's own keywords choose the device."""

import enum
from dataclasses import dataclass
from typing import Any, Self


class HardwareAccelerator(enum.IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4


class CpuKernelMode(enum.IntEnum):
    DELEGATE = 0
    XNNPACK = 0
    REFERENCE = 1
    BUILTIN = 2


@dataclass
class CpuOptions:
    num_threads: int = 0
    kernel_mode: CpuKernelMode | None = None
    enable_ynnpack: bool = False
    xnnpack_flags: int | None = None
    xnnpack_weight_cache_path: str = ""


@dataclass
class GpuOptions:
    enforce_f32: bool = False
    constant_tensor_sharing: bool = False
    infinite_float_capping: bool = False
    benchmark_mode: bool = False
    allow_src_quantized_fc_conv_ops: bool = False
    hint_waiting_for_completion: bool = False


@dataclass
class Options:
    hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU
    cpu_options: CpuOptions | None = None
    gpu_options: GpuOptions | None = None
    qualcomm_options: Any = None
    intel_openvino_options: Any = None

    def __post_init__(self) -> None:
        self.cpu_options, self.gpu_options = self.cpu_options or CpuOptions(), self.gpu_options or GpuOptions()

    @classmethod
    def create(cls) -> Self:
        return cls()


@dataclass
class EnvironmentOptions:
    runtime_path: str | None = None
    compiler_plugin_path: str = ""
    dispatch_library_path: str = ""
    compiler_cache_dir: str = ""


@dataclass(eq=False)
class Environment:
    """It holds nothing, since all models on a device share its context anyway."""

    options: EnvironmentOptions

    @classmethod
    def create(cls, options: EnvironmentOptions | str | None = None, **fields: Any) -> Self:
        if isinstance(options, str):
            return cls(EnvironmentOptions(options, **fields))
        return cls(options or EnvironmentOptions(**fields))

    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None: ...
