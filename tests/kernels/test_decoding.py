"""The kernels and rewrites by which a GPU decodes a token, in their portable form."""

from dataclasses import replace

import numpy as np
import pytest
from forcing import run_poisoned

from cases import CASES
from cases.attention import window
from cases.base import Recipe
from support import HOPPER, allocated, assert_matches, graph_of, plan_of, portable_gpu
from tflrun.compiler.options import Options
from tflrun.compiler.plan import plan_graph
from tflrun.kernels.target import Target
from tools.builder import Tensor


def call(interpreter, *arrays):
    for details, array in zip(interpreter.get_input_details(), arrays):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def kernel_names(plan):
    return [type(kernel).__name__ for kernel in plan.kernels]


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("few-rows", "attention-decoding"))])
def test_each_form_of_weights_and_caches_has_its_kernel(name):
    names = kernel_names(plan_of(CASES[name].content))
    assert [x for x in names if x not in ("Evaluate", "Reduce")] == ["Gemv" if "rows" in name else "DecodingAttention"]


@pytest.mark.parametrize("kind", ["int8", "float16"])
def test_a_decoder_layer_is_five_steps_in_a_row(kind):
    graph = graph_of(CASES[f"decoder_layer-{kind}-float32"].content)
    external = {i: i for i in graph.inputs[:2]} | dict(zip(graph.outputs, graph.inputs[:2]))
    plan = plan_graph(graph, Target(replace(HOPPER, host_memory=False)), Options(), external=external)
    names, depths = kernel_names(plan), []
    for waits in plan.waits:
        depths.append(1 + max((depths[other] for other in waits), default=0))
    attention = names.index("DecodingAttention")
    assert {names[step] for step in plan.waits[attention]} == {"Gemv", "Reduce"}, "the projections, and the mask's span"
    assert max(depths) - depths[attention] == 3 and names.count("Gemv") == 6
    assert all(step.output.size < graph.operands[graph.inputs[0]].size for step in plan.steps), "a cache is copied"


@pytest.mark.parametrize("name", ["few-rows-int4-blocks", "few-rows-float16", "attention-decoding-transposed_ragged"])
def test_ragged_sizes_in_memory_that_holds_junk_on_opencl(name, device):
    case = CASES[f"{name}-float32"]
    assert_matches(run_poisoned(case, portable_gpu(device)), case.expected)


@pytest.mark.parametrize("form", ["symmetric", "asymmetric"])
def test_a_product_quantises_its_input_as_litert_does_on_opencl(form, device):
    case, r = CASES[f"FULLY_CONNECTED-hybrid-edges-{form}-float32"], Recipe(0)
    inputs = [r.x("float32", (1, 32)), Tensor("int8", (32, 32), 0.5, data=np.eye(32, dtype="int8")), None]
    content = r.finish(r.op("FULLY_CONNECTED", inputs, asymmetric_quantize_inputs=form == "asymmetric"))
    assert "Gemv" in kernel_names(plan_of(content))
    ours, on_numpy = allocated(content, portable_gpu(device)), allocated(content, "numpy")
    np.testing.assert_array_equal([call(ours, row[None])[0] for row in case.feed[0]], case.expected[0])
    for special in (np.inf, -np.inf, np.nan):
        row = np.float32([[special, *range(-9, 22)]])
        np.testing.assert_array_equal(call(ours, row), call(on_numpy, row))


def test_attention_reads_only_the_filled_part_of_the_cache_on_opencl(device):
    case = CASES["attention-decoding-transposed_ragged-float32"]
    interpreter, (q, k, v, mask) = allocated(case.content, portable_gpu(device)), map(np.array, case.feed)
    mask[:] = window(mask.shape[-1], 40, 141)
    clean = call(interpreter, q, k, v, mask)
    k[:, :, :40] = k[:, :, 141:] = v[..., :40] = v[..., 141:] = np.nan
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(call(interpreter, q, k, v, mask), clean)
