"""Plans that an earlier process has stored."""

import os
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from commands import as_json
from support import CPU, HOPPER, allocated, assert_matches, graph_of, ours, plan_of
from tflrun import loader
from tflrun.compiled_model import CompiledModel
from tflrun.compiler import plan as planning
from tflrun.compiler.options import Options
from tflrun.compiler.passes.specialize import specialize
from tflrun.core import cache
from tflrun.kernels import select
from tflrun.kernels.select import candidates
from tflrun.kernels.target import Target
from tflrun.ops import REGISTRY
from tflrun.runtime import plan_cache
from tools.builder import const


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.delenv("TFLRUN_MAX_CACHE_BYTES")
    monkeypatch.setattr(plan_cache, "_LEAST_SECONDS", 0)
    return tmp_path / "tflrun/compiled"


@pytest.fixture
def planner(monkeypatch):
    monkeypatch.setattr(planning, "plan_graph", counted := mock.Mock(wraps=planning.plan_graph))
    return counted


def layer(last_weight=1.0):
    r, weights = Recipe(0), np.ones((1, 1, 4, 8), np.float32)
    weights.flat[-1] = last_weight
    return r.finish(r.op("NEG", [r.op("MUL", [r.x("float32", (1, 3, 4, 8)), const(weights, "float32")])]))


def through_cache(content, planner, reads):
    plans = plan_cache.PlanCache(content)
    return plans.get(planner, plans.key(*reads))


def fetched(content, target=None, options=None, shape=None, known=None, resident=()):
    """The plan as a new process gets it, and whether that was stored."""
    graph, target, options = loader.load_bytes(content).graphs[0], target or Target(HOPPER), options or Options()
    graph = specialize(graph, {i: shape or graph.operands[i].shape for i in graph.inputs}, known or {}).graph
    reads = replace(graph, inputs=graph.inputs[:1]), target, options, resident
    plan = through_cache(content, lambda: planning.plan_graph(*reads), reads)
    return plan, not isinstance(plan, planning.Plan)


def contents(plan):
    """All that an executor reads, with numbers in place of the storages."""
    numbers = {}

    def view(x):
        data = None if x.storage.data is None else x.storage.data.tobytes()
        stored = numbers.setdefault(x.storage, len(numbers)), vars(replace(x.storage, data=data))
        return x.shape, x.dtype, x.strides, x.offset, stored, plan.layout.places.get(x.storage)

    specs = [vars(replace(spec, pointers=[*map(view, spec.pointers)])) for spec in plan.specs]
    sides = [{i: view(x) for i, x in side.items()} for side in (plan.lowered.inputs, plan.lowered.outputs)]
    flags = [(plan.layout.places[flag], message) for flag, message in plan.lowered.error_flags.items()]
    return specs, sides, flags, plan.target, plan.waits, plan.launches, plan.layout[1:], plan.zero_copy


@pytest.mark.parametrize("caps", [HOPPER, CPU])
def test_a_stored_plan_equals_a_new_one(caps):
    for name in ("dense-block-uint8", "narrow-weights-int4-float32", "CAST-bfloat16", "GATHER-bool", *[*CASES][::150]):
        content = CASES[name].content
        reads = graph_of(content), Target(caps), Options()
        new = through_cache(content, lambda reads=reads: planning.plan_graph(*reads), reads)
        stored = through_cache(content, mock.Mock(side_effect=AssertionError), reads)
        assert contents(stored) == contents(new), name


@pytest.mark.parametrize("name", ["dense-block-float32", "WHERE-float32"])
def test_a_second_opencl_interpreter_does_not_plan(name, device, planner):
    case = CASES[name]
    first = ours(case.content, case.feed, device)
    assert planner.call_count
    planner.reset_mock()
    second = ours(case.content, case.feed, device)
    assert not planner.call_count and all(map(np.array_equal, first, second))
    assert_matches(second, case.expected)


def test_a_second_compiled_model_on_opencl_does_not_specialise(device, monkeypatch):
    def result(shape):
        model = CompiledModel.from_buffer(layer(2.0), device=device)
        model.resize_input_tensor(0, shape, strict=False)
        (x,), (y,) = model.create_input_buffers(0), model.create_output_buffers(0)
        x.write(np.ones(shape, np.float32))
        model.run_by_index(0, [x], [y])
        return y.shape, y.read(np.prod(shape), np.float32).sum()

    expected = [((1, 3, 4, 8), -99), ((1, 1, 4, 8), -33)]
    assert [result(shape) for shape, _ in expected] == expected
    monkeypatch.setattr("tflrun.compiled_model.outline.specialize", None)
    assert [result(shape) for shape, _ in expected] == expected


def test_reports_on_a_stored_opencl_plan_have_its_steps(device, tmp_path):
    (path := tmp_path / "layer.tflite").write_bytes(layer())
    np.save(tmp_path / "x.npy", np.ones((1, 3, 4, 8), np.float32))
    first, second = (as_json("inspect", path, tmp_path / "x.npy", "--device", device.name) for _ in range(2))
    assert first == second and "NEG #1" in str(second)


def test_equal_layers_are_weighed_once(monkeypatch):
    def weighings(layers):
        r = Recipe(0)
        x = r.x("float32", (1, 8, 8, 16))
        for _ in range(layers):
            x = r.op("ADD", [x, r.conv(r.depthwise(x, 16, padding="SAME"), 16, 1, 16, padding="SAME")])
        monkeypatch.setattr(select, "candidates", counted := mock.Mock(wraps=candidates))
        plan_of(r.finish(x))
        return counted.call_count

    assert 0 < weighings(3) == weighings(9)


def test_the_key_has_all_that_planning_reads(monkeypatch):
    changes = [
        {},
        {"content": layer(2.0)},
        {"shape": (1, 5, 4, 8)},
        {"resident": {0}},
        {"options": Options(simple=frozenset({"NEG"}))},
        {"target": Target(HOPPER, batch=2)},
        {"target": Target(HOPPER, tuned={"a step": "a kernel"})},
        {"target": Target(replace(HOPPER, compute_units=100))},
    ]
    for stored in (False, True):
        assert [fetched(**{"content": layer(), **change})[1] for change in changes] == [stored] * len(changes)
    monkeypatch.setattr(cache, "code_digest", lambda: "another version")
    assert not fetched(layer())[1]


def test_the_key_has_the_values_that_the_host_has_read():
    r = Recipe(0)
    content = r.finish(r.op("ADD", [r.x("float32", (4,)), r.x("float32", (4,))]))
    plans = [fetched(content, known={1: np.float32([1, 2, 3, last])}) for last in (4, 5, 5)]
    assert [(plan.constants[0].data[-1], stored) for plan, stored in plans] == [(4, False), (5, False), (5, True)]


def test_a_users_opencl_operator_is_planned_every_time(device, folder):
    r = Recipe(0)
    content = r.finish(r.op("Mine", [r.x("float32", (4,))]))
    with mock.patch.dict(REGISTRY):
        for number in (1, 2):
            tflrun.register_operator("Mine", opencl=f"return {number};")
            assert f"return {number};" in allocated(content, device)._session.first.executor.plan.specs[0].source
    assert not folder.exists()


@pytest.mark.parametrize("kind", ["plan", "constants"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b"x" + path.read_bytes()[1:]),
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
        lambda path: path.chmod(0o666) if sys.platform != "win32" else path.unlink(),
    ],
)
def test_a_damaged_or_writable_entry_is_made_anew(folder, kind, damage):
    expected = contents(fetched(layer())[0])
    damage(*folder.glob(f"{kind}-*"))
    assert [(contents(plan), stored) for plan, stored in map(fetched, [layer()] * 2)] == [(expected, x) for x in (0, 1)]


@pytest.mark.skipif(sys.platform == "win32", reason="has no owners")
def test_another_users_entry_is_not_trusted():
    for owner, trusted in ((os.geteuid(), True), (0, True), (os.geteuid() + 1, False)):
        assert cache._is_trusted(mock.Mock(st_uid=owner, st_mode=0o600)) == trusted


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.parent.write_bytes(b"")
    assert [fetched(layer())[1] for _ in range(2)] == [False, False]


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setenv("TFLRUN_MAX_CACHE_BYTES", "3500")
    for age, name in enumerate("abc"):
        assert cache.write(name, [bytes(1000)])
        os.utime(folder / name, (age, age))
    assert cache.read("a") == bytes(1000)
    assert cache.write("d", [bytes(1000)]) and not cache.write("too large", [bytes(2000)])
    assert sorted(os.listdir(folder)) == ["a", "c", "d"]
    monkeypatch.setenv("TFLRUN_MAX_CACHE_BYTES", "0")
    assert cache.read("a") is None
