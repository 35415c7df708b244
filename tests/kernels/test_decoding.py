"""The kernels and rewrites by which a GPU decodes a token, in their portable form."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from forcing import run_poisoned

from cases import CASES
from cases.attention import normal, projected, window
from cases.base import Recipe
from support import HOPPER, allocated, assert_matches, graph_of, plan_of, portable_gpu
from tflrun.compiled_model import CompiledModel
from tflrun.compiler.options import Options
from tflrun.compiler.plan import plan_graph
from tflrun.kernels.gemm.gemv.kernel import Gemv
from tflrun.kernels.reduce.fold import Fold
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
    assert [x for x in names if x not in ("Evaluate", "Reduce")] == [
        "Gemv" if "rows" in name else "TensorCoreAttention" if "prefill" in name else "DecodingAttention"
    ]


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


def test_each_product_prefetches_weights_of_later_ones_once():
    plan = plan_of(CASES["decoder_layer-int8-float32"].content)
    products = [kernel for kernel in plan.kernels if isinstance(kernel, Gemv)]
    assert plan.target.caps.groups_per_unit == 1
    asked = Counter()
    for position, kernel in enumerate(products):
        later = {view.storage for other in products[position + 1 :] for view in other.main.stored}
        for stretch in kernel.upcoming:
            assert stretch.storage in later and stretch.offset == asked[stretch.storage]
            asked[stretch.storage] += stretch.size
    assert asked == {x.storage: x.size for kernel in products[1:] for x in kernel.main.stored if x.dtype == np.int8}


def test_layers_with_one_input_quantise_it_once():
    r = Recipe(0)
    x = normal(r, 20, 64)
    plan = plan_of(r.finish([r.op("GELU", [projected(r, x, 64, 64, "int8")]) for _ in range(2)]))
    assert sum(isinstance(node, Fold) for step in plan.steps for node in set(step.value.nodes())) == 1


def test_attention_takes_the_new_key_before_it_is_in_the_cache_on_opencl(device):
    case = CASES["updated_cache-transposed-float32"]
    with CompiledModel.from_buffer(case.content, device=portable_gpu(device)) as model:
        inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        for buffer, array in zip(inputs, case.feed):
            buffer.write(array)
        model.run_by_index(0, inputs, outputs := [*inputs[:2], outputs[2]])
        results = [buffer.read(x.size, x.dtype).reshape(x.shape) for buffer, x in zip(outputs, case.expected)]
        sources = [spec.source for spec in model.bound(0, inputs, outputs).executor.plan.specs]
    assert_matches(results, case.expected)
    assert any("#define EARLY 1" in source for source in sources)


@pytest.mark.parametrize("name", ["few-rows-int4-blocks", "attention-decoding-transposed_ragged"])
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
