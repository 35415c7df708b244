"""Generated models, by operator family. Importing a family adds its cases to `CASES`."""

from importlib import import_module
from pkgutil import iter_modules

from cases.base import CASES

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = ["CASES"]
