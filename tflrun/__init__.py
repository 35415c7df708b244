"""Run .tflite models on any OpenCL GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tflrun.errors import (
    ArgumentTypeError,
    DeviceError,
    Error,
    InputError,
    LimitError,
    ModelError,
    OperatorError,
    StateError,
    UnsupportedError,
)
from tflrun.version import __version__

if TYPE_CHECKING:
    from tflrun import compiled_model, experimental, functional, lite
    from tflrun.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate
    from tflrun.language.model import LanguageModel
    from tflrun.model import Model, load
    from tflrun.ops.custom import register_operator
    from tflrun.predictor import Predictor
    from tflrun.redirect import install
    from tflrun.verify.check import check

__all__ = [
    "ArgumentTypeError",
    "DeviceError",
    "Error",
    "InputError",
    "Interpreter",
    "LanguageModel",
    "LimitError",
    "Model",
    "ModelError",
    "OpResolverType",
    "OperatorError",
    "Predictor",
    "SignatureRunner",
    "StateError",
    "UnsupportedError",
    "__version__",
    "check",
    "compiled_model",
    "experimental",
    "functional",
    "install",
    "lite",
    "load",
    "load_delegate",
    "register_operator",
]

_HOMES = dict.fromkeys(("Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"), "interpreter") | {
    "check": "verify.check",
    "install": "redirect",
    "register_operator": "ops.custom",
    "LanguageModel": "language.model",
    "Model": "model",
    "load": "model",
    "Predictor": "predictor",
}


def __getattr__(name: str) -> Any:
    """The heavy modules load on first use, so that the command line starts quickly."""
    if name in ("compiled_model", "experimental", "functional", "interpreter", "labels", "lite"):
        return import_module(f"tflrun.{name}")
    if name in _HOMES:
        return getattr(import_module(f"tflrun.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'tflrun' has no attribute {name!r}")
