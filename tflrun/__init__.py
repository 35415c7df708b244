"""Run .tflite models on any OpenCL GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tflrun.errors import DeviceError, Error, InputError, ModelError, OperatorError, StateError, UnsupportedError
from tflrun.version import __version__

if TYPE_CHECKING:
    from tflrun import functional
    from tflrun.checking import check
    from tflrun.interpreter import Interpreter, OpResolverType

__all__ = [
    "DeviceError",
    "Error",
    "InputError",
    "Interpreter",
    "ModelError",
    "OpResolverType",
    "OperatorError",
    "StateError",
    "UnsupportedError",
    "__version__",
    "check",
    "functional",
]

_HOMES = {"Interpreter": "interpreter", "OpResolverType": "interpreter", "check": "checking"}


def __getattr__(name: str) -> Any:
    """The heavy modules load on first use, so that the command line starts quickly."""
    if name == "functional":
        return import_module("tflrun.functional")
    if name in _HOMES:
        return getattr(import_module(f"tflrun.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'tflrun' has no attribute {name!r}")
