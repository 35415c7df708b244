"""LSTM, RNN and SVDF. Each model keeps state, so three invocations in a row are compared."""

from dataclasses import replace

import numpy as np

from cases.base import SPECIALS, case, variants
from tools.builder import Tensor, const

UNI_LSTM, BI_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"
UNI_RNN, BI_RNN = "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"
REAL = ("float32", "hybrid", "asymmetric")  # the last two have int8 weights
ALL = (*REAL, "int8")


def stored_types(kind):
    """Of the activations, and of the weights."""
    return {"float32": ("float32",) * 2, "int8": ("int8",) * 2, "legacy": ("float32", "uint8")}.get(
        kind, ("float32", "int8")
    )


def drawn(r, dtype, shape, spread):
    """A constant whose real values have about that standard deviation."""
    if dtype == "float32":
        return const(r.random.normal(0, spread, shape), dtype)
    most = 32767 if dtype == "int16" else 127
    data = r.random.integers(-most, most, shape, endpoint=True).astype(dtype)
    return const(data, dtype, scale=spread * r.random.uniform(1.4, 2) / most)


def matrix(r, kind, rows, columns, gain=1.0):
    return drawn(r, stored_types(kind)[1], (rows, columns), gain / np.sqrt(columns))


def bias(r, kind, length, reach=3000):
    if kind == "int8":
        return const(r.random.integers(-reach, reach, length), scale=1e-4)
    return drawn(r, "float32", (length,), 0.5)


def state(r, spec, *shape):
    return r.tensor(replace(spec, shape=shape, variable=True))


def common(kind, activation="TANH", **options):
    return {"fused_activation_function": activation, "asymmetric_quantize_inputs": kind == "asymmetric", **options}


def sequences(r, kind, shape):
    return r.given(r.spec(stored_types(kind)[0], shape, 0.03))


def batch_of(shape, options):
    return shape[1] if options.get("time_major") else shape[0]


def per_gate(coupled, make):
    return [None if coupled else make(), make(), make(), make()]


def lstm_weights(r, kind, depth, cells, coupled=False, peepholes=False, outputs=None, biased=True, diagonal=False):
    """The 17 inputs that follow the first."""
    peephole_type = "int16" if kind == "int8" else stored_types(kind)[1]
    recurrent = (
        (lambda: drawn(r, "float32", (cells,), 0.7)) if diagonal else (lambda: matrix(r, kind, cells, outputs or cells))
    )
    return [
        *per_gate(coupled, lambda: matrix(r, kind, cells, depth, 0.6)),
        *per_gate(coupled, recurrent),
        *(per_gate(coupled, lambda: drawn(r, peephole_type, (cells,), 0.5))[:3] if peepholes else [None] * 3),
        *per_gate(coupled, lambda: bias(r, kind, cells)),
        matrix(r, kind, outputs, cells, 1.5) if outputs else None,
        bias(r, kind, outputs) if outputs and biased else None,
    ]


def lstm(r, kind, x, cells, form=(), norm=False, bits=11, computed=False, **options):
    """`form` has arguments of `lstm_weights`. The input's rank picks the operator."""
    shape, form, integer = r.specs[x].shape, dict(form), kind == "int8"
    batch, outputs = batch_of(shape, options), form.get("outputs") or cells
    y = Tensor("int8", (), r.random.uniform(0.007, 0.009), int(r.random.integers(-20, 20))) if integer else Tensor()
    cell = Tensor("int16", (), 2.0**-bits) if integer else y
    weights = lstm_weights(r, kind, shape[-1], cells, **form)
    if computed:
        weights = [spec and r.given(replace(spec, data=None), spec.data) for spec in weights]
    inputs = [x, *weights, state(r, y, batch, outputs), state(r, cell, batch, cells)]
    if norm:
        inputs += per_gate(form.get("coupled"), lambda: drawn(r, cell.dtype, (cells,), 0.6))
    inner = [r.spec("int16", (0,), 3e-4) if norm else Tensor("float32", (0,)) for _ in range(4)]
    inner.append(r.spec("int8", (0,), 0.003, zero=30) if form.get("outputs") else replace(y, shape=(0,)))
    name = UNI_LSTM if len(shape) == 3 else "LSTM"
    return r.op(name, inputs, y, intermediates=inner * integer, **common(kind, **options))


@case("lstm-plain", ALL, core=("float32", "int8"))
def _(r, kind):
    return lstm(r, kind, sequences(r, kind, (2, 6, 9)), 20, cell_clip=10.0)


@case("lstm-everything", ALL, core=ALL)
def _(r, kind):
    form = {"peepholes": True, "outputs": 12}
    x = sequences(r, kind, (4, 3, 7))
    return lstm(r, kind, x, 36, form, norm=True, time_major=True, cell_clip=0.9, proj_clip=0.4)


@variants(
    "lstm",
    ALL,
    {
        "coupled": {"shape": (3, 4, 5), "cells": 7, "form": {"coupled": True, "peepholes": True}, "bits": 15},
        "projected": {"shape": (2, 3, 16), "cells": 24, "form": {"outputs": 5, "peepholes": True}, "bits": 9},
        "widened": {"shape": (1, 3, 4), "cells": 4, "form": {"outputs": 19, "biased": False}, "bits": 14},
        "wide": {"shape": (1, 2, 33), "cells": 300, "bits": 12},
        "one-step": {"shape": (3, 10), "cells": 16, "form": {"coupled": True}, "norm": True, "bits": 13},
    },
)
def _(r, kind, shape, **details):
    return lstm(r, kind, sequences(r, kind, shape), **details)


@case("lstm-one-cell", ("float32", "int8"))
def _(r, kind):
    """Layer normalisation meets a variance of 0."""
    return lstm(r, kind, sequences(r, kind, (2, 3, 1)), 1, norm=True, bits=10)


@case("lstm-diagonal", REAL[:2])
def _(r, kind):
    x, forms = sequences(r, kind, (2, 5, 6)), [{"diagonal": True}, {"diagonal": True, "coupled": True, "outputs": 8}]
    return [lstm(r, kind, x, 8, form, diagonal_recurrent_tensors=True) for form in forms]


@case("lstm-activations", REAL[:2])
def _(r, kind):
    x = sequences(r, kind, (2, 3, 6))
    return [lstm(r, kind, x, 8, activation=name) for name in ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "SIGN_BIT")]


@case("lstm-computed-weights", ("float32",))
def _(r, kind):
    return lstm(r, kind, sequences(r, kind, (2, 3, 5)), 6, {"peepholes": True, "outputs": 3}, computed=True)


@case("lstm-long", ("hybrid", "asymmetric"))
def _(r, kind):
    """One rounding that differed from LiteRT's would sooner or later move a quantised state by a whole step."""
    return lstm(r, kind, sequences(r, kind, (4, 200, 8)), 64)


@case("lstm-specials", ("float32",))
def _(r, kind):
    x = r.x(kind, (len(SPECIALS), 2, 1), np.stack([SPECIALS, np.ones(len(SPECIALS))], axis=1))
    return [lstm(r, kind, x, 4), lstm(r, kind, x, 4, cell_clip=2.0)]


@case("recurrent-weights", ("legacy",))
def _(r, kind):
    x = sequences(r, kind, (2, 6))
    return [lstm(r, kind, x, 8, {"peepholes": True, "outputs": 4}), rnn(r, kind, x, 5), svdf(r, kind, x, 4, 3)]


@case("recurrent-silence", REAL)
def _(r, kind):
    x = r.x("float32", (2, 3, 5), r.data("float32", (2, 3, 5)) * [[[0], [1], [0]]])
    return [lstm(r, kind, x, 8), rnn(r, kind, x, 5)]


@case("recurrent-no-steps", ("float32",))
def _(r, kind):
    x = sequences(r, kind, (2, 0, 5))
    return [lstm(r, kind, x, 8), rnn(r, kind, x, 5)]


def basic_lstm(r, dtype, x, hidden, cell, scale=0.015):
    (_, depth), cells = r.specs[x].shape, r.specs[cell].shape[1]
    weights, offsets = matrix(r, "float32", 4 * cells, depth + cells), bias(r, "float32", 4 * cells)
    if dtype == "uint8":
        weights = r.constant(r.spec(dtype, weights.shape, scale))
        offsets = replace(bias(r, "int8", 4 * cells), scale=weights.scale / 128)
    outputs = [r.specs[index].like() for index in (hidden, cell)] * 2
    return r.op("LSTM", [x, hidden, weights, offsets, cell], outputs, kernel_type=1, fused_activation_function="TANH")


def basic_specs(dtype, batch=3, depth=10, cells=21):
    """Of the input and the two states."""
    x, cell = (Tensor(dtype, (), 1 / 128, 128), Tensor("int16", (), 2**-11)) if dtype == "uint8" else [Tensor()] * 2
    return replace(x, shape=(batch, depth)), replace(x, shape=(batch, cells)), replace(cell, shape=(batch, cells))


@case("lstm-basic", ("float32", "uint8"))
def _(r, dtype):
    """Each layer overwrites the states, although they are plain inputs."""
    inputs = [*map(r.given, basic_specs(dtype))]
    return [y for scale in (0.04, 0.01, 0.001) for y in basic_lstm(r, dtype, *inputs, scale)]


@case("lstm-basic-variables", ("float32", "uint8"))
def _(r, dtype):
    x, *states = basic_specs(dtype)
    return basic_lstm(r, dtype, r.given(x), *(r.tensor(replace(spec, variable=True)) for spec in states))


def rnn_inputs(r, kind, batch, depth, units):
    weights = [matrix(r, kind, units, depth, 0.5), matrix(r, kind, units, units, 0.6), bias(r, kind, units)]
    return [*weights, state(r, Tensor(), batch, units)]


def rnn(r, kind, x, units, **options):
    shape = r.specs[x].shape
    inputs = [x, *rnn_inputs(r, kind, batch_of(shape, options), shape[-1], units)]
    return r.op(UNI_RNN if len(shape) == 3 else "RNN", inputs, **common(kind, **options))


@case("rnn", REAL, core=("float32",))
def _(r, kind):
    x, step = sequences(r, kind, (3, 5, 7)), sequences(r, kind, (2, 9))
    return [rnn(r, kind, x, 21), rnn(r, kind, x, 270, time_major=True, activation="RELU"), rnn(r, kind, step, 16)]


@case("rnn-activations", ("float32",))
def _(r, kind):
    x = r.x(kind, (len(SPECIALS), 1), np.clip(SPECIALS, -100, 100))
    names = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH")
    return [rnn(r, kind, x, 4, activation=name) for name in names]


BOTH_WAYS = {
    "apart": {"shape": (2, 5, 6), "time_major": False},
    "merged": {"shape": (5, 2, 6), "time_major": True, "merge_outputs": True},
    "stacked": {"shape": (1, 4, 6), "second": 6, "weighted": True, "time_major": False, "merge_outputs": True},
    "crossed": {"shape": (4, 2, 6), "second": 6, "time_major": True},
}


def both_ways(r, name, kind, inputs, options):
    return r.op(name, inputs, [Tensor()] * (1 if options.get("merge_outputs") else 2), **common(kind, **options))


@variants("lstm-both-ways", REAL, BOTH_WAYS)
def bidirectional_lstm(r, kind, shape, second=0, weighted=False, **options):
    batch = batch_of(shape, options)
    forms = [(8, {"peepholes": True, "outputs": 4}), (8, {"outputs": 4})] if second else [(8, {"coupled": True})] * 2
    inputs = [sequences(r, kind, shape)]
    inputs += [weights for cells, form in forms for weights in lstm_weights(r, kind, shape[-1], cells, **form)]
    inputs += [state(r, Tensor(), batch, n) for cells, form in forms for n in (form.get("outputs", cells), cells)]
    inputs += [sequences(r, kind, (*shape[:2], second)) if second else None]
    inputs += [matrix(r, kind, cells, second, 0.5) if weighted else None for cells, _ in forms for _ in range(4)]
    return both_ways(r, BI_LSTM, kind, inputs, {"cell_clip": 1.5, "proj_clip": 0.5, **options})


@variants("rnn-both-ways", REAL[:1], BOTH_WAYS)
# The other forms meet known LiteRT bugs.
@variants("rnn-both-ways", REAL[1:], {form: BOTH_WAYS[form] for form in ("apart", "stacked")})
def bidirectional_rnn(r, kind, shape, second=0, weighted=False, **options):
    inputs = [sequences(r, kind, shape)]
    inputs += [x for units in (9, 5) for x in rnn_inputs(r, kind, batch_of(shape, options), shape[-1], units)]
    inputs += [sequences(r, kind, (*shape[:2], second)) if second else None]
    inputs += [matrix(r, kind, units, second, 0.5) if weighted else None for units in (9, 5)]
    return both_ways(r, BI_RNN, kind, inputs, options)


def svdf(r, kind, x, units, memory, rank=1, biased=True, activation="RELU"):
    (batch, depth), filters, integer = r.specs[x].shape, units * rank, kind == "int8"
    times = drawn(r, "int16" if integer else stored_types(kind)[1], (filters, memory), 0.5)
    kept, y = (r.spec("int16", scale=1.5e-3), r.spec("int8", scale=0.04)) if integer else [Tensor()] * 2
    inputs = [x, matrix(r, kind, filters, depth), times, bias(r, kind, units, 10**7) if biased else None]
    return r.op("SVDF", [*inputs, state(r, kept, batch, filters * memory)], y, **common(kind, activation, rank=rank))


@case("svdf", ALL)
def _(r, kind):
    x = sequences(r, kind, (3, 13))
    return [svdf(r, kind, x, 10, 2), svdf(r, kind, x, 8, 40, rank=3, biased=False), svdf(r, kind, x, 5, 1, rank=2)]


@case("svdf-activations", ("float32",))
def _(r, kind):
    x = sequences(r, kind, (2, 5))
    return [svdf(r, kind, x, 6, 3, activation=name) for name in ("NONE", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")]
