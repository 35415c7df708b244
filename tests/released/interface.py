"""The public interface of whichever tflrun is imported, as text that two versions can be compared by."""

import builtins
import inspect
from importlib import import_module

from tflrun.cli import main

MODULES = {
    **dict.fromkeys(("tflrun", "tflrun.functional", "tflrun.lite", "tflrun.experimental")),  # their `__all__`
    "tflrun.interpreter": [
        "Interpreter",
        "InterpreterWithCustomOps",
        "SignatureRunner",
        "OpResolverType",
        "load_delegate",
    ],
    "tflrun.labels": ["read"],
    "tflrun.predictor": ["Predictor"],
}


def facts():
    """Each is something that a program can rely on. A compatible version has them all, and perhaps more."""
    found = []
    for module_name, names in MODULES.items():
        module = import_module(module_name)
        for name in names or module.__all__:
            value = getattr(module, name)
            first_path = module_name == "tflrun" or value is not getattr(import_module("tflrun"), name, None)
            found += _facts(f"{module_name}.{name}", value) if first_path else [f"{module_name}.{name}"]
    for name, command in main.commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        found.append(f"tflrun {name} " + " ".join(x.name.upper() + "..." * (x.nargs < 0) for x in arguments))
        for option in (parameter for parameter in command.params if parameter not in arguments):
            values = [""] if option.is_flag else getattr(option.type, "choices", ["VALUE"])
            found += [f"tflrun {name} {flag} {value}" for flag in option.opts for value in values]
    return [fact.strip() for fact in found]


def _facts(path, value):
    yield path
    if inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-3] if _is_public(base))
    elif inspect.isclass(value):
        own = [base for base in reversed(value.__mro__) if base.__module__.startswith("tflrun")]
        for name, member in {name: member for base in own for name, member in vars(base).items()}.items():
            if not name.startswith("_") or name in ("__init__", "__call__", "__enter__"):
                yield from _facts(f"{path}.{name}", member)
    elif inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        required = [x.name for x in parameters if x.default is x.empty and "VAR" not in x.kind.name]
        yield f"{path} requires ({', '.join(required)})"
        for position, x in enumerate(parameters):
            place = f" at {position}" if "POSITIONAL" in x.kind.name else ""
            yield f"{path} takes {x.replace(annotation=x.empty)}{place}"


def _is_public(base):
    return hasattr(builtins, base.__name__) or hasattr(import_module("tflrun"), base.__name__)
