"""LiteRT's `CompiledModel`, on OpenCL, with the buffers and options that it takes."""

from tflrun.compiled_model.model import CompiledModel
from tflrun.compiled_model.options import (
    CpuKernelMode,
    CpuOptions,
    Environment,
    EnvironmentOptions,
    GpuOptions,
    HardwareAccelerator,
    Options,
)
from tflrun.compiled_model.tensor_buffer import TensorBuffer

__all__ = [
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "Environment",
    "EnvironmentOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "Options",
    "TensorBuffer",
]
