"""The operators: for each, its shapes, its NumPy reference and its lowering to values."""

from importlib import import_module
from pkgutil import iter_modules

from tflrun.ops import float16, strings
from tflrun.ops.registry import REGISTRY, Definition, Lowering

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
for _name in float16.VIA_FLOAT32:
    REGISTRY[_name] = float16.extended(REGISTRY[_name])
for _name in strings.TAKING_STRINGS:
    REGISTRY[_name] = strings.extended(REGISTRY[_name])

__all__ = ["REGISTRY", "Definition", "Lowering"]
