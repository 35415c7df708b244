"""Turning the integers that a kernel's source has baked in into arguments.

An argument is an `int`, as the literal was, so no expression changes its type or value. Where C needs a constant, the
build fails; the defines that are known to stand in such places are left alone.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from tflrun.kernels.expr import Code

Argument = Callable[[int], str]  # takes a value, and gives the expression that reads it at run time

_LITERAL = re.compile(r"\[[^]]*\]|(?<![\w.$])(?<![eEpP][-+])(\d+)(?![\w.])")  # but none in brackets
_NEED_CONSTANTS = re.compile(
    r"^#(?:el)?if (.*)|CAT\(([^()]*)\)"
    r"|^\s*(?:const |local )*(?!return|else)(?:\w+|(?:VEC|CAT)\([^()]*\)) \w+(\[[^=;]*)",
    re.MULTILINE,
)
_MACRO = re.compile(r"^#define (\w+)((?:.*\\\n)*.*)", re.MULTILINE)
_VECTOR_WIDTHS = {"LANES"}  # macros of the header paste them into the names of types


@cache
def _handwritten_lines() -> set[str]:
    return {line for path in Path(__file__).parents[1].rglob("*.cl") for line in path.read_text("utf-8").splitlines()}


@cache
def _constant_names(text: str, helpers: str) -> set[str]:
    """Those in conditions of the preprocessor, lengths of arrays and pasted tokens; and all that helpers use."""
    places = "".join(" ".join(found) + " " for found in _NEED_CONSTANTS.findall(text))
    names, macros = {*re.findall(r"\w+", places + helpers), *_VECTOR_WIDTHS}, _MACRO.findall(text)
    while more := {x for name, body in macros if name in names for x in re.findall(r"\w+", body)} - names:
        names |= more
    return names


def in_text(text: str, argument: Argument) -> str:
    """The literals of generated lines become arguments, except for 0 and 1, which simplify addresses."""

    def lifted(match: re.Match[str]) -> str:
        return argument(int(match[1])) if match[1] and 1 < int(match[1]) < 2**31 else match[0]

    handwritten = _handwritten_lines()
    return "\n".join(line if line in handwritten else _LITERAL.sub(lifted, line) for line in text.split("\n"))


def in_code(code: Code, argument: Argument) -> Code:
    fixed, defines = _constant_names(code.text if code.defines else "", code.helpers), dict(code.defines)
    for name, item in code.defines.items():
        if name not in fixed and isinstance(item, str):
            defines[name] = in_text(item, argument)
        elif name not in fixed and isinstance(item, int | np.integer) and abs(int(item)) < 2**31:
            defines[name] = argument(int(item))
    return replace(code, text=in_text(code.text, argument), defines=defines)
