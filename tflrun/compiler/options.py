"""The choices that change how a model is planned."""

import os
from dataclasses import dataclass
from typing import Self

from tflrun.errors import InputError
from tflrun.kernels.expr import MAX_ELEMENTS
from tflrun.ops import REGISTRY

PRECISIONS = ("exact", "fast", "half")


@dataclass(frozen=True)
class Options:
    simple: frozenset[str] = frozenset()  # operators that get their plain kernel and are not fused
    fast: bool = False
    batch: int = 1
    portable: bool = False  # the kernels that any maker's GPU gets, whatever the device
    half: bool = False  # it implies `fast`

    @classmethod
    def parse(cls, kernels: str | None = None, precision: str = "exact", batch_size: int | None = None) -> Self:
        kernels = kernels or os.environ.get("TFLRUN_KERNELS") or "tuned"
        mode, colon, listed = kernels.strip().partition(":")
        if mode != "simple" and (mode not in ("tuned", "portable") or colon):
            raise InputError(f"kernels must be 'tuned', 'portable', 'simple' or 'simple:OPERATOR,...', not {kernels!r}")
        spelled = {name.upper(): name for name in REGISTRY}
        names = [name.strip().upper() for name in listed.split(",")] if colon else list(spelled)
        if unknown := [name for name in names if name not in spelled]:
            raise InputError(f"kernels={kernels!r} names no known operator: {', '.join(map(repr, unknown))}")
        if precision not in PRECISIONS:
            raise InputError(f"precision must be 'exact', 'fast' or 'half', not {precision!r}")
        if batch_size is not None and (not hasattr(batch_size, "__index__") or batch_size < 1):
            raise InputError(f"batch_size must be a whole number of at least 1, not {batch_size!r}")
        if batch_size is not None and batch_size > MAX_ELEMENTS:
            raise InputError(f"batch_size must be at most {MAX_ELEMENTS}, not {batch_size}")
        simple = frozenset(spelled[name] for name in names) if mode == "simple" else frozenset()
        return cls(simple, precision != "exact", int(batch_size or 1), mode == "portable", precision == "half")

    @property
    def all_simple(self) -> bool:
        return self.simple >= REGISTRY.keys()
