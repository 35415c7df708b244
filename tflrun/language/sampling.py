"""Choosing the next token, as operators behind a decode graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from tflrun.core.extension import Extension
from tflrun.core.ir import Operand
from tflrun.errors import InputError

# Each method is a graph of its own. The settings are inputs, so that new ones need no new plan.
GREEDY, UNSORTED, FEW, SORTED, LOGITS = METHODS = "greedy", "unsorted", "few", "sorted", "logits"
_FEW_TOKENS = 64  # the largest top_k for which the vocabulary is not sorted whole
SETTINGS = 4  # a uniform random number, 1 / temperature, top_k and top_p


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")


@dataclass(frozen=True)
class Sampler:
    """Temperature applies first, then top_k, then top_p. Without any of the three it is greedy."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        temperature, top_p = self.temperature, self.top_p
        if temperature is not None and not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a number of at least 0, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 <= top_p <= 1):
            raise InputError(f"top_p must be a number from 0 to 1, not {top_p!r}")
        check_count("top_k", self.top_k or 0, 0)
        check_count("seed", self.seed or 0, 0)

    @property
    def method(self) -> str:
        if (self.temperature, self.top_k, self.top_p) == (None,) * 3 or self.temperature == 0 or self.top_k == 1:
            return GREEDY
        if self.top_k and self.top_k <= _FEW_TOKENS:
            return FEW
        return SORTED if self.top_k or self.top_p not in (None, 1) else UNSORTED

    def settings(self, count: int) -> np.ndarray:
        """A row for each of that many tokens."""
        rows = np.empty((count, SETTINGS), np.float32)
        rows[:, 0] = np.random.default_rng(self.seed or 0).random(count, np.float32)
        top_p = 1 if self.top_p is None else self.top_p
        rows[:, 1:] = 1 / min(max(self.temperature or 1, 1e-30), 1e30), min(self.top_k or 2**31, 2**31), top_p
        return rows


def choose(g: Extension, logits: Operand, method: str, settings: Operand, suppressed: Sequence[int]) -> Operand:
    """The token as int32[1], or with the method LOGITS all of those as float32."""
    size = logits.shape[-1]
    if logits.dtype != np.float32:
        logits = g("DEQUANTIZE" if logits.quantization else "CAST", logits, dtype=np.float32)
    logits = g("RESHAPE", logits, [size])
    if method == LOGITS:
        return logits
    if suppressed:
        logits = g("ADD", logits, g.constant(np.where(np.isin(np.arange(size), suppressed), -np.inf, 0), np.float32))
    if method == GREEDY:
        return _first_largest(g, logits)

    uniform, coldness, top_k, top_p = (g("SLICE", settings, [i], [1]) for i in range(SETTINGS))
    zero, count = g.constant(0, np.float32), min(_FEW_TOKENS, size) if method == FEW else size
    if method == UNSORTED:
        largest = g("REDUCE_MAX", logits, [0])
    else:
        g.add("TOPK_V2", [logits, count], [logits := g.tensor(np.float32), order := g.tensor(np.int32)])
        largest = g("SLICE", logits, [0], [1])
    weights = g("EXP", g("MUL", g("SUB", logits, largest), coldness))
    if method != UNSORTED:
        among = g.compare("LESS", g.constant(np.arange(count), np.float32), top_k)
        weights = g("SELECT_V2", among, weights, zero, dtype=np.float32)
    sums, kept = g("CUMSUM", weights, 0), g.compare("GREATER", weights, zero)
    if method != UNSORTED:
        nucleus = g("MUL", g("SLICE", sums, [count - 1], [1]), top_p)
        kept = g("LOGICAL_AND", kept, g.compare("LESS_EQUAL", g("SUB", sums, weights), nucleus))
    sums = g("SELECT_V2", kept, sums, zero, dtype=np.float32)
    chosen = _first_largest(g, g.compare("GREATER", sums, g("MUL", g("REDUCE_MAX", sums, [0]), uniform)))
    return chosen if method == UNSORTED else g("GATHER", order, chosen)


def _first_largest(g: Extension, x: Operand) -> Operand:
    return g("ARG_MAX", g("RESHAPE", x, [1, -1]), 1, dtype=np.int32, output_type="INT32")
