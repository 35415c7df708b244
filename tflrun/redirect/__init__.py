"""`install`: imports of LiteRT's Python interfaces give tflrun's. It runs at Python's start-up, so it stays light."""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

_INTERPRETER = "tflrun.interpreter"
_COMPILED = "tflrun.compiled_model"
_INTERPRETER_NAMES = "Delegate Interpreter InterpreterWithCustomOps OpResolverType SignatureRunner load_delegate"

# The modules that run a model, and their sources. The originals never load: tflite_runtime's fails on NumPy 2.
_REPLACED = {
    "tflite_runtime.interpreter": _INTERPRETER,
    "ai_edge_litert.interpreter": _INTERPRETER,
    "tensorflow.lite.python.interpreter": _INTERPRETER,  # from which TensorFlow fills `tf.lite`
    **{f"ai_edge_litert.{name}": _COMPILED for name in ("compiled_model", "environment", "tensor_buffer")},
}
# The modules that tflrun supplies only if they are not installed, so that a schema or a converter stays the real one.
_SUPPLIED = {
    **dict.fromkeys(("tflite_runtime", "ai_edge_litert", "tensorflow", "tensorflow.lite.python")),
    "tensorflow.lite": "tflrun.lite",
    "tensorflow.lite.experimental": "tflrun.experimental",
    **{
        f"ai_edge_litert.{name}": _COMPILED
        for name in ("options", "cpu_options", "gpu_options", "cpu_kernel_mode", "hardware_accelerator")
    },
}
# The releases whose interfaces tflrun follows.
_VERSIONS = {"tflite_runtime": "2.14.0+tflrun", "ai_edge_litert": "2.4.1+tflrun", "tensorflow": "2.20.0+tflrun"}


def install() -> None:
    """Make `tflite_runtime`, `ai_edge_litert` and `tf.lite` give tflrun's interpreter, installed or not.

    It holds for this process, and for modules that have imported them already.
    """
    if _REPLACER in sys.meta_path:
        return
    sys.meta_path[:] = _REPLACER, *sys.meta_path, _SUPPLIER
    swaps: dict[int, tuple[Any, Any]] = {}
    for name in _REPLACED.keys() & sys.modules.keys():
        theirs = vars(sys.modules[name]) if sys.modules[name] else {}
        swaps |= {id(theirs[key]): (theirs[key], ours) for key, ours in _exports(name).items() if key in theirs}
    for module in list(sys.modules.values()):
        if swaps and isinstance(module, ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load
            names.update({key: swaps[id(value)][1] for key, value in list(names.items()) if id(value) in swaps})


def withdraw() -> None:
    """From now on an import finds the real LiteRT, or fails. Names that are bound already stay tflrun's."""
    sys.meta_path[:] = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
    for name in (_REPLACED | _SUPPLIED).keys() & sys.modules.keys():
        if is_stand_in(getattr(sys.modules[name], "__spec__", None)):
            del sys.modules[name]


def is_stand_in(spec: ModuleSpec | None) -> bool:
    return spec is not None and isinstance(spec.loader, _Finder)


def _exports(name: str) -> dict[str, Any]:
    if (home := _REPLACED.get(name) or _SUPPLIED[name]) is None:
        return {}
    source = import_module(home)
    return {key: getattr(source, key) for key in getattr(source, "__all__", _INTERPRETER_NAMES.split())}


class _Finder:
    """The finder and the loader of some stand-in modules."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or (name == "tensorflow" and not _importer_wants_lite()):
            return None
        loader: Any = self
        return ModuleSpec(name, loader, origin="tflrun", is_package=name not in _REPLACED)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__

        def missing(key: str) -> Any:
            if f"{name}.{key}" in _REPLACED | _SUPPLIED:
                return import_module(f"{name}.{key}")
            raise AttributeError(
                f"{name}.{key} is not there: tflrun stands in for {name}, and only runs .tflite models"
            )

        vars(module).update(_exports(name), __getattr__=missing)
        if name in _VERSIONS:
            vars(module)["__version__"] = _VERSIONS[name]


class _Supplier(_Finder):
    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Answer `importlib.metadata.version`, or a library such as Ultralytics runs pip for what it finds missing."""
        from importlib.metadata import Distribution

        name = (context.name or "").replace("-", "_").lower()

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return f"Name: {name}\nVersion: {_VERSIONS[name]}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(path)

        if name in ("tflite_runtime", "ai_edge_litert"):
            yield StandIn()


def _importer_wants_lite() -> bool:
    """Whether the code that imports the absent TensorFlow is the main program, or refers to `lite`.

    Any other is asking whether all of TensorFlow is there. If told so, basic-pitch would load a SavedModel with it.
    """
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("importlib", "_frozen_importlib"):
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("__main__", "__mp_main__") or _refers_to_lite(frame.f_code)


def _refers_to_lite(code: CodeType) -> bool:
    return any(
        _refers_to_lite(item) if isinstance(item, CodeType) else isinstance(item, str) and "lite" in item.split(".")
        for item in code.co_names + code.co_consts
    )


_REPLACER, _SUPPLIER = _Finder(list(_REPLACED)), _Supplier(list(_SUPPLIED))
