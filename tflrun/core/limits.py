"""Bounds on what a file may ask for. Each can be changed by the variable TFLRUN_MAX_ and its name in capitals."""

import os

from tflrun.errors import InputError, LimitError

MOST_AXES = 16
DEFAULTS = {
    "tensors": 500_000,
    "operators": 200_000,
    "nesting": 16,
    "memory_bytes": 32 << 30,
    "loop_iterations": 1_000_000,
    "archive_bytes": 256 << 20,
    "picture_pixels": 210_000_000,  # just above the largest phone cameras
    "cache_bytes": 2 << 30,
    "specialized_shapes": 2,  # of a graph that get kernels of their own at once
}


def variable(name: str) -> str:
    return f"TFLRUN_MAX_{name.upper()}"


def limit(name: str) -> int:
    text = os.environ.get(variable(name), "").strip()
    if text and not text.isdecimal():
        raise InputError(f"{variable(name)} must be a whole number, not {text!r}")
    return int(text) if text else DEFAULTS[name]


def is_changed(name: str) -> bool:
    return limit(name) != DEFAULTS[name]


def enforce(name: str, amount: int, what: str) -> None:
    """`what` says what needs that much, with {} for the amount."""
    if amount > limit(name):
        raise LimitError(f"{what.replace('{}', f'{amount:,}', 1)}; the limit is {limit(name):,} ({variable(name)})")
