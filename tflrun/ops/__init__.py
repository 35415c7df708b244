"""The operators: for each, its shapes, its NumPy reference and its lowering to values."""

from importlib import import_module
from pkgutil import walk_packages

from tflrun.ops import strings
from tflrun.ops.linear import float16
from tflrun.ops.registry import REGISTRY, Definition, Lowering

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
for _name in float16.VIA_FLOAT32:
    REGISTRY[_name] = float16.extended(REGISTRY[_name])
for _name in strings.TAKING_STRINGS:
    REGISTRY[_name] = strings.extended(REGISTRY[_name])

__all__ = ["REGISTRY", "Definition", "Lowering"]
