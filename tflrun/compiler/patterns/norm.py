"""Layer, RMS and group norm become NORM.

The search starts at a root. The variance under it tells the input and which elements form a row. What follows the root
is multiplied out, so that (x - m) * r, x * r - m * r and x * (r * g) + (b - m * r * g) are all the same form.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tflrun.compiler.patterns.matching import Matcher, Mismatch, Read, expect, fused, known, number
from tflrun.core.ir import Graph, Operand, Operator
from tflrun.kernels.strides import Axes, chain, collapse, inverse, merged, row_major
from tflrun.ops.fused.norm import NORM

_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "NEG")
_DEPTH = 5  # of the arithmetic after the root
_SMALL = 1 << 16  # elements of a tensor that is read quickly enough in any order
_LONG_ROW, _MANY_ROWS = 1 << 17, 32  # a row has one work-group, so a few long ones are better reduced in parts


class _Mean(NamedTuple):
    op: Operator
    terms: Read  # for each element of the operator's input
    rows: Axes  # for each of those, its element of the operator's output
    axes: Axes  # along which that output is read


class _Statistics(NamedTuple):
    x: Operand
    rows: Axes  # for each element of x, its element of the root
    centred: bool
    epsilon: float
    variance: Operator


class _Term(NamedTuple):
    coefficient: float
    factors: tuple[Read, ...] = ()


def fuse_norms(graph: Graph, untouched: Collection[str]) -> Graph:
    m = Matcher(graph, untouched)
    for root in m.named("RSQRT", "SQRT", "POW"):
        with suppress(Mismatch):
            statistics = _statistics(m, root)
            for last in m.following(root, _ARITHMETIC, 2 * _DEPTH):
                with suppress(Mismatch):
                    m.put(last, _norm(m, root, statistics, last))
                    break
    return m.rewritten()


def _exponent(root: Operator) -> float | None:
    return number(root.inputs[1]) if root.name == "POW" else {"RSQRT": -0.5, "SQRT": 0.5}[root.name]


def _mean(m: Matcher, read: Read) -> _Mean | None:
    read, factor = m.unscaled(read)
    if (op := m.producer(read, "MEAN", "SUM")) is None or not op.inputs[0].size or not op.inputs[0].rank:
        return None
    x = op.inputs[0]
    if not math.isclose(factor, 1 if op.name == "MEAN" else op.output.size / x.size, rel_tol=2e-7):
        return None
    reduced = {axis % x.rank for axis in np.ravel(op.inputs[1].value).tolist()}
    steps = row_major([1 if axis in reduced else length for axis, length in enumerate(x.shape)])
    rows = collapse(x.shape, [0 if axis in reduced else step for axis, step in enumerate(steps)])
    return _Mean(op, m.source(Read.whole(x)), rows, read.axes)


def _squared(m: Matcher, read: Read) -> Read | None:
    """What `read` is the square of."""
    if (pair := m.arguments(read, "MUL")) and pair[0].key == pair[1].key:
        return pair[0]
    if (pair := m.arguments(read, "POW")) and number(pair[1].operand) == 2:
        return pair[0]
    return next(iter(m.arguments(read, "SQUARE")), None)


def _order(rows: Axes) -> Axes:
    """The axes that visit a tensor row by row, from those that give each element's row."""
    lengths = [length for length, _ in rows]
    own = list(zip(lengths, row_major(lengths)))
    return merged([axis for inside in (False, True) for axis, (_, step) in zip(own, rows) if (step == 0) == inside])


def _is_mean(m: Matcher, read: Read, x: Operand, rows: Axes) -> bool:
    """Whether `read` gives for each element of x the mean of its row."""
    mean = _mean(m, read)
    if mean is None or mean.terms.operand.index != x.index or mean.terms.operand.size != mean.op.inputs[0].size:
        return False
    own = chain(inverse(mean.terms.axes), mean.rows)
    return own == mean.axes and mean.op.output.size == _count(rows) and _order(mean.axes) == _order(rows)


def _count(rows: Axes) -> int:
    return math.prod(length for length, step in rows if step)


def _statistics(m: Matcher, root: Operator) -> _Statistics:
    expect(m.usable(root) and _exponent(root) in (0.5, -0.5) and root.inputs[0].size == root.output.size)
    variance = m.source(Read.whole(root.inputs[0]))
    variance, epsilon = m.with_number(variance, "ADD") or (variance, 0.0)
    if (clamped := m.with_number(variance, "MAXIMUM")) and clamped[1] == 0:
        variance = clamped[0]
    variance = next(iter(m.arguments(variance, "RELU")), variance)
    moments = m.arguments(variance, "SUB")  # as in E[x^2] - m^2
    mean = _mean(m, moments[0] if moments else variance)
    expect(mean and mean.op.output.size == root.output.size)
    assert mean is not None

    def rows_of(x: Read) -> Axes:
        expect(x.operand.size == mean.op.inputs[0].size)
        return known(chain(chain(inverse(x.axes), mean.rows), inverse(mean.axes)))

    base = _squared(m, mean.terms)
    pair = m.arguments(base, "SUB") if base else m.arguments(mean.terms, "SQUARED_DIFFERENCE")
    for x, centre in zip(pair, pair[::-1]) if not moments else ():
        with suppress(Mismatch):
            expect(_is_mean(m, centre.after(inverse(x.axes)), x.operand, rows_of(x)))
            return _Statistics(x.operand, rows_of(x), True, epsilon, mean.op)
    expect(base)
    assert base is not None
    if moments:
        first = _squared(m, moments[1])
        expect(first and _is_mean(m, first.after(rows_of(base)), base.operand, rows_of(base)))
    return _Statistics(base.operand, rows_of(base), bool(moments), epsilon, mean.op)


def _expanded(m: Matcher, read: Read, root: Operator, x: Operand, depth: int = _DEPTH) -> list[_Term]:
    """As a sum of products. The root's output stands for the reciprocal root."""
    if (value := number(read.operand)) is not None:
        return [_Term(value)] if value else []
    expect(read.operand.index != root.output.index or _exponent(root) == -0.5)
    op = m.producer(read, *_ARITHMETIC)
    if op is None or not depth or read.operand.index == x.index or _mean(m, read):
        return [_Term(1, (read,))]
    arguments = m.arguments(read, op.name)
    left = _expanded(m, arguments[0], root, x, depth - 1)
    if op.name == "DIV":
        expect(arguments[1].operand.index == root.output.index and _exponent(root) == 0.5)
        right = [_Term(1, (arguments[1],))]
    else:
        right = [_Term(-1)] if op.name == "NEG" else _expanded(m, arguments[1], root, x, depth - 1)
    if op.name in ("ADD", "SUB"):
        return left + [_Term(-c if op.name == "SUB" else c, factors) for c, factors in right]
    expect(len(left) * len(right) <= 3)
    return [_Term(a * b, first + second) for a, first in left for b, second in right]


def _norm(m: Matcher, root: Operator, statistics: _Statistics, last: Operator) -> Operator:
    x, rows = statistics.x, statistics.rows
    expect(last.output.size == x.size)
    terms = _expanded(m, Read.whole(last.output), root, x)
    placed = next((read.axes for term in terms for read in term.factors if read.operand.index == x.index), None)
    kinds: dict[str, list[_Term]] = {"rx": [], "mr": [], "": []}  # by which of x, the mean and the root they have
    for coefficient, factors in terms:
        letters, others = [], []
        for read in (factor.after(known(inverse(placed))) for factor in factors):
            if read.key in (Read.whole(x).key, (root.output.index, rows)):
                letters.append("x" if read.operand.index == x.index else "r")
            elif _is_mean(m, read, x, rows):
                letters.append("m")
            else:
                others.append(read)
        expect("".join(sorted(letters)) in kinds and len(others) <= 1)
        kinds["".join(sorted(letters))].append(_Term(coefficient, tuple(others)))
    expect(len(kinds["rx"]) == 1 and len(kinds[""]) <= 1)
    (factor, gains), (offset, biases) = kinds["rx"][0], (*kinds[""], _Term(0))[0]
    centring = [(-factor, [gain.key for gain in gains])] if statistics.centred else []
    expect([(c, [read.key for read in others]) for c, others in kinds["mr"]] == centring)
    expect(not biases or offset == 1)

    order, shape = _order(rows), (root.output.size, x.size // root.output.size)
    expect(x.size <= _SMALL or (order[-1][1] == 1 and (shape[1] <= _LONG_ROW or shape[0] >= _MANY_ROWS)))
    reads = [Read(x, order), *(found[0].after(order) if found else None for found in (gains, biases))]
    replaced = m.covered(last, (read.operand for read in reads if read), [statistics.variance])
    options = {"shape": shape, "centred": statistics.centred, "epsilon": statistics.epsilon, "factor": factor}
    options |= {"offset": 0 if biases else offset, "result": known(chain(placed, inverse(order)))}
    return fused(NORM, replaced, reads, last.output, options)
