"""The expansion of `gated_delta_update`, against its recurrence. LiteRT's interpreter lacks the operator."""

from dataclasses import replace

import numpy as np
import pytest

from cases.base import Recipe
from tflrun import loader
from tflrun.compiled_model import CompiledModel
from tflrun.core.extension import Extension
from tflrun.language import delta_rule
from tools.builder import Tensor


def recurrence(queries, keys, values, betas, gates, state):
    queries, keys = (x.repeat(values.shape[1] // x.shape[1], axis=1)[:, :, :, None] for x in (queries, keys))
    state, results = state.astype(np.float64), []
    for t in range(values.shape[2]):
        state = state * np.exp(gates[:, :, t, None, None])
        update = (values[:, :, t, None] - keys[:, :, t] @ state) * betas[:, :, t, None, None]
        state = state + keys[:, :, t].swapaxes(2, 3) @ update
        results.append(queries[:, :, t] @ state)
    return np.concatenate(results, axis=2), state


@pytest.mark.parametrize(("length", "key_heads"), [(1, 2), (2, 4), (11, 2), (128, 1)])
def test_all_tokens_at_once_give_what_the_recurrence_gives(length, key_heads):
    r = Recipe(0)
    queries, keys = r.random.normal(2, 1, (2, 1, key_heads, length, 6))  # much alike, as repeated tokens' are
    gates = -r.random.random((1, 4, length)) * np.array([0, 0.01, 1, 1])[:, None]
    gates[0, 3, 0] = -1e5
    values, betas, state = (r.random.random((1, 4, *shape)) for shape in ((length, 5), (length,), (6, 5)))
    keys /= np.linalg.norm(keys, axis=3, keepdims=True)
    feed = [np.float32(x) for x in (queries, keys, values, betas, gates, state)]
    given, shapes = [r.input(Tensor(shape=x.shape)) for x in feed], (values.shape, state.shape)
    file = loader.load_bytes(r.finish(r.op("gated_delta_update", given, [Tensor(shape=shape) for shape in shapes])))

    (op,), g = file.graphs[0].operators, Extension(file.graphs[0])
    assert delta_rule.is_delta_rule(op)
    delta_rule.expand(g, op)
    graph = replace(g.graph, operands=g.operands, operators=tuple(g.operators))
    model = CompiledModel(replace(file, graphs=(graph,)), device="numpy")
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for buffer, x in zip(inputs, feed, strict=True):
        buffer.write(x)
    model.run_by_index(0, inputs, outputs)
    for buffer, expected in zip(outputs, recurrence(*feed), strict=True):
        np.testing.assert_allclose(buffer.read(expected.size, np.float32), expected.ravel(), atol=2e-5)
