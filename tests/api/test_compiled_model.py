"""`CompiledModel`: the same scripts against LiteRT and tflrun, and buffers that are both input and output."""

import numpy as np
import pytest
from ai_edge_litert import compiled_model as litert

from cases import CASES
from cases.base import Recipe
from support import HOPPER, assert_matches, graph_of, oracle
from tflrun import compiled_model as ours
from tflrun.compiler.options import Options
from tflrun.compiler.plan import plan_graph
from tflrun.kernels.target import Target
from tflrun.opencl.executor import DeviceExecutor
from tools.builder import Tensor, const

SHAPE = (40, 40)  # large enough to stay on the device
STATE = Tensor("float32", SHAPE)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def caching():
    """`write` puts rows into a cache at a position, and `total` sums the cache."""
    r, rows = Recipe(0), Tensor("float32", (2, 40))
    cache, new, start = r.input(STATE), r.input(rows), r.input(Tensor("int32", (2,)))
    updated = r.op("DYNAMIC_UPDATE_SLICE", [cache, r.op("NEG", [new], rows), start], STATE)
    r.signature("write", {"cache": cache, "rows": new, "start": start}, {"cache": updated})
    graph = r.subgraph([STATE], lambda x: [r.op("SUM", [x, const([1])], Tensor("float32", (40,)))])
    r.signature("total", {"cache": 0}, {"sums": 2}, graph)
    return r.finish(updated)


def doubling(signature=True, shape=(2, 3)):
    r, spec = Recipe(0), Tensor("float32", shape, signature=(-1, *shape[1:]))
    x = r.input(spec)
    y = r.op("ADD", [x, x], spec)
    if signature:
        r.signature("main", {"x": x}, {"y": y})
    return r.finish(y)


def describing(library, load):
    found = []
    for model in (load(caching()), load(doubling(signature=False))):
        found += [model.get_signature_list(), model.get_num_signatures(), model.get_signature_index("nothing")]
        for index in range(model.get_num_signatures()):
            key = model.get_signature_by_index(index)["key"]
            found += [model.get_signature_by_index(index), model.get_signature_index(key)]
            found += [model.get_input_tensor_details(key), model.get_output_tensor_details(key)]
            found += [model.get_input_buffer_requirements(0, index), model.get_output_buffer_requirements(0, index)]
            found += [x.get_tensor_details() for x in model.create_input_buffers(index)]
    return found


def passing_state(library, load, in_place=False):
    model, found = load(caching()), []
    inputs = {name: model.create_input_buffer_by_name("write", name) for name in ("cache", "rows", "start")}
    other = inputs["cache"] if in_place else model.create_output_buffer_by_name("write", "cache")
    sums = model.create_output_buffer_by_name("total", "sums")
    inputs["cache"].write(np.ones(SHAPE, np.float32))
    for start in (0, 7, 8, 99, -3):
        inputs["rows"].write(np.arange(80, dtype=np.float32) + start)
        inputs["start"].write(np.int32([start, 0]))
        model.run_by_name("write", inputs, {"cache": other})
        inputs["cache"], other = other, inputs["cache"]
        model.run_by_name("total", {"cache": inputs["cache"]}, {"sums": sums})
        found.append(sums.read(40, np.float32).tolist())
    return [*found, inputs["cache"].read(1600, np.float32).tolist()]


def updating_in_place(library, load):
    return passing_state(library, load, in_place=True)


def resizing(library, load):
    model = load(doubling())
    short = model.create_input_buffers(0), model.create_output_buffers(0)
    model.resize_input_tensor_by_name("main", "x", [4, 3])
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(np.tile(X, (2, 1)))
    model.run_by_index(0, inputs, outputs)
    found = [model.get_input_tensor_details("main"), outputs[0].get_tensor_details(), outputs[0].read(12, "f").tolist()]
    short[0][0].write(X)
    model.run_by_index(0, *short)
    return [*found, model.get_input_tensor_details("main"), short[1][0].read(6, "f").tolist()]


def using_host_memory(library, load):
    model, room = load(doubling(shape=(6,))), np.zeros(256, np.float32)
    x, y = (room[-room.ctypes.data % 64 // 4 + start :][:6] for start in (0, 64))  # LiteRT copies unaligned ones
    inputs, outputs = ([library.TensorBuffer.create_from_host_memory(array)] for array in (x, y))
    x[:] = X.ravel()
    model.run_by_index(0, inputs, outputs)
    return [inputs[0].get_tensor_details(), y.tolist()]


def making_mistakes(library, load):
    model, found = load(doubling()), []
    inputs, outputs, gone = model.create_input_buffers(0), model.create_output_buffers(0), model.create_input_buffers(0)
    model.run_by_index(0, gone, outputs)
    gone[0].destroy()
    for mistake in (
        lambda: model.run_by_index(0, gone, outputs),
        lambda: model.run_by_index(3, inputs, outputs),
        lambda: model.run_by_index(0, [], outputs),
        lambda: model.run_by_name("other", {"x": inputs[0]}, {"y": outputs[0]}),
        lambda: model.run_by_name("main", {"x": inputs[0]}, {}),
        lambda: model.create_input_buffer_by_name("main", "z"),
        lambda: model.resize_input_tensor(0, [2, 4]),
        lambda: model.resize_input_tensor_by_name("main", "z", [2, 3]),
        lambda: inputs[0].write([1.0]),
        lambda: inputs[0].write(np.zeros(7, np.float32)),
        lambda: inputs[0].read(7, np.float32),
        lambda: inputs[0].read(1, str),
        lambda: library.TensorBuffer.create_from_host_memory(X.T),
        lambda: library.CompiledModel.from_buffer(doubling(), library.HardwareAccelerator.CPU, None, library.Options()),
    ):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            mistake()
        found.append(isinstance(caught.value, ValueError))
    return found


@pytest.mark.parametrize(
    "script", [describing, passing_state, updating_in_place, resizing, using_host_memory, making_mistakes]
)
def test_a_script_gives_the_same_with_both_libraries(script, backend):
    def run(library, **keywords):
        def load(content):
            options = library.Options(library.HardwareAccelerator.CPU, library.CpuOptions(num_threads=1))
            return library.CompiledModel.from_buffer(content, None, library.Environment.create(), options, **keywords)

        return script(library, load)

    assert run(ours, device=backend) == run(litert)


def hazards():
    """Output i of the first nine may have the memory of input i. Returns the file, and which can be patched there."""
    r = Recipe(1)
    states = [r.given(STATE) for _ in range(9)]
    start = r.given(Tensor("int32", (2,)), [5, 3])

    def updated(base, patch=None, shape=(3, 8)):
        return r.op("DYNAMIC_UPDATE_SLICE", [base, r.x("float32", shape) if patch is None else patch, start])

    def corner(x):
        return r.op("SLICE", [x, const([4, 2]), const([3, 8])])

    early = r.op("NEG", [states[0]])  # read before the update, and used after it
    results = [updated(states[0]), updated(states[1]), updated(updated(states[2], shape=(2, 40)), shape=(40, 1))]
    others = [r.op("MUL", [early, results[0]]), r.op("ABS", [states[1]])]  # the second reads after the update
    results += [updated(states[3]), updated(states[4], corner(states[4]))]
    others.append(r.op("SUB", [results[3], states[3]]))  # needs both at once
    results += [r.op("TRANSPOSE", [states[5], const([1, 0])])]
    results += [r.op("RESHAPE", [states[7], const(SHAPE)]), updated(states[6])]  # a swap
    results.append(updated(states[8], r.op("NEG", [corner(states[8])])))
    return r.finish(results + others), r.feed, [0, 1, 2, 8]


def test_any_graph_may_write_its_outputs_over_its_inputs(backend):
    content, feed, _ = hazards()
    model = ours.CompiledModel.from_buffer(content, device=backend)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    outputs[:9] = inputs[:9]
    for buffer, array in zip(inputs, feed):
        buffer.write(array)
    for _ in range(2):
        model.run_by_index(0, inputs, outputs)
        expected = oracle(content, feed)
        assert_matches([x.read(1600, np.float32).reshape(SHAPE) for x in outputs], expected)
        feed = expected[:9] + feed[9:]


def test_updates_in_place_write_only_their_slices_and_follow_the_readers_of_the_old_value():
    content, _, patched = hazards()
    graph = graph_of(content)
    external = {i: i for i in graph.inputs[:9]} | dict(zip(graph.outputs, graph.inputs[:9]))
    plan = plan_graph(graph, Target(HOPPER), Options(), external=external)
    before = []
    for waits in plan.waits:
        before.append({*waits}.union(*(before[other] for other in waits)))
    for position, index in enumerate(graph.inputs[:9]):
        storage = plan.lowered.inputs[index].storage
        writers = [i for i, step in enumerate(plan.steps) if step.output.storage is storage]
        readers = [i for i, step in enumerate(plan.steps) if any(x.storage is storage for x in step.value.views)]
        assert all(plan.steps[i].output.size < 1600 for i in writers) == (position in patched)
        assert all(a == b or min(a, b) in before[max(a, b)] for a in writers for b in readers + writers)


def test_state_stays_on_the_opencl_device_and_is_bound_once(device, monkeypatch):
    model, attached, attach = ours.CompiledModel.from_buffer(caching(), device=device), [], DeviceExecutor.attached
    monkeypatch.setattr(
        DeviceExecutor, "attached", lambda *arguments: attached.append(attach(*arguments)) or attached[-1]
    )
    conversations = [
        {name: model.create_input_buffer_by_name("write", name) for name in ("cache", "rows", "start")} for _ in "ab"
    ]
    for start in range(0, 8, 2):
        for value, inputs in enumerate(conversations, 1):
            inputs["rows"].write(np.full(80, -value, np.float32))
            inputs["start"].write(np.int32([start, 0]))
            model.run_by_name("write", inputs, {"cache": inputs["cache"]})
    assert [x["cache"].read(1600, np.float32).sum() for x in conversations] == [320, 640]
    assert len(attached) == 3, "one for each, and one more because the heap grew"
    assert len({executor.plan.specs[-1] for executor in attached}) == 1
    assert (len(attached[0].inputs), len(attached[0].outputs)) == (2, 0)


def test_a_buffer_passes_between_models_on_opencl(device):
    first, second = (ours.CompiledModel.from_buffer(caching(), device=device) for _ in "ab")
    inputs = {name: first.create_input_buffer_by_name("write", name) for name in ("cache", "rows", "start")}
    inputs["rows"].write(np.ones(80, np.float32))
    for start, model in enumerate((first, second, first)):
        inputs["start"].write(np.int32([2 * start, 0]))
        model.run_by_name("write", inputs, {"cache": inputs["cache"]})
    first.close()
    assert inputs["cache"].read(1600, np.float32).tolist() == [-1] * 240 + [0] * 1360


@pytest.mark.parametrize("name", ["WHILE-from-data-float32", "variables-float32"])
def test_graphs_with_control_flow_or_variables_run_too(name, backend):
    case = CASES[name]
    model, results = ours.CompiledModel.from_buffer(case.content, device=backend), []
    inputs, count = model.create_input_buffers(0), len(model.create_output_buffers(0))
    for buffer, array in zip(inputs, case.feed):
        buffer.write(array)
    while len(results) < len(case.expected):
        arrays = [np.empty_like(x) for x in case.expected[:count]]
        model.run_by_index(0, inputs, [ours.TensorBuffer.create_from_host_memory(x) for x in arrays])
        results += arrays
    assert_matches(results, case.expected)
