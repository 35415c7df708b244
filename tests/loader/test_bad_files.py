"""Foreign, damaged and outsized files: each gets an error that names the cause."""

import gzip
import subprocess
import sys
from types import SimpleNamespace

import flatbuffers
import numpy as np
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from support import CPU, HOPPER, allocated, ours, plan_of
from tools import fuzz
from tools.builder import Tensor, const, pack
from tools.bundles import archive

FOREIGN = {
    "is empty": b"",
    "web page": b"\n<!DOCTYPE html>\n<html>",
    "ONNX": b"\x08\x07\x12\x07pytorch\x1a\x032.1",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "zip archive with no .tflite model": archive({"notes.txt": b"text"}),
    "gzip": gzip.compress(CASES["ADD-float32"].content),
    "truncated": CASES["ADD-float32"].content[:300],
    "lacks the identifier": b"just some text",
    "is a folder": None,
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_a_foreign_file_is_named(cause, tmp_path):
    path = tmp_path / "model.tflite"
    path.mkdir() if FOREIGN[cause] is None else path.write_bytes(FOREIGN[cause])
    with pytest.raises(tflrun.ModelError, match=cause):
        tflrun.Interpreter(path, device="numpy")


@pytest.mark.parametrize(("name", "cause"), [("edgetpu-custom-op", "Edge TPU"), ("FlexErf", "Flex operators")])
def test_models_for_other_runtimes_are_named(name, cause):
    r = Recipe(0)
    with pytest.raises(tflrun.UnsupportedError, match=cause):
        allocated(r.finish(r.op(name, [r.x("float32", (2,))])), "numpy")


def call(r, x, graph):
    return r.op("STABLEHLO_COMPOSITE", [x], decomposition_subgraph_index=graph)


def nested(depth, calls=1):
    r, spec = Recipe(0), Tensor(shape=(2,))
    graph = r.subgraph([spec], lambda x: r.op("NEG", [x]))
    for _ in range(depth - 1):
        graph = r.subgraph([spec], lambda x, graph=graph: [x := call(r, x, graph) for _ in range(calls)][-1])
    return r.finish(call(r, r.given(spec), graph))


def convolution(change):
    r = Recipe(0)
    model = r.model(r.conv(r.x("int8", (1, 4, 4, 2)), 3, 1, 2))
    change(model.subgraphs[0])
    return pack(model)


def scaled(tensor, scale):
    return convolution(lambda graph: graph.tensors[tensor].quantization.scale.fill(scale))


def calling_itself():
    r = Recipe(0)
    return r.finish(call(r, r.x("float32", (2,)), 0))


def alone(name, zero, *inputs, **options):
    r = Recipe(0)
    return r.finish(r.op(name, [r.given(Tensor("int8", (1, 2, 2, 1), 0.1, zero)), *inputs], **options))


POOL = {"filter_height": 1, "filter_width": 1, "stride_h": 1, "stride_w": 1, "fused_activation_function": "RELU"}
DAMAGED = {
    "PACK.*left out": lambda: alone("PACK", 0, None, values_count=2),
    "CONCATENATION.*left out": lambda: alone("CONCATENATION", 0, None),
    "PAD.*zero point outside int8": lambda: alone("PAD", 255, const([[1, 1]] * 4)),
    "MAX_POOL_2D.*zero point outside int8": lambda: alone("MAX_POOL_2D", 1000, **POOL),
    "calls itself": calling_itself,
    "nothing has written": lambda: convolution(lambda graph: graph.operators[0].inputs.__setitem__(0, 3)),
    "nothing writes the output": lambda: convolution(lambda graph: setattr(graph, "operators", [])),
    "impossible shape": lambda: convolution(lambda graph: setattr(graph.tensors[0], "shape", [2**31 - 1] * 4)),
    r"strides \[0, 1\]": lambda: convolution(lambda graph: setattr(graph.operators[0].builtinOptions, "strideH", 0)),
    "scale 0": lambda: scaled(0, 0),
    "scale -1": lambda: scaled(1, -1),
    "scale nan": lambda: scaled(3, np.nan),
}


def test_an_operator_that_takes_no_strings_is_refused_at_allocation():
    r = Recipe(0)
    content = r.finish(r.op("CAST", [r.input(Tensor("string", (2,)))], Tensor("int32")))
    interpreter = tflrun.Interpreter(model_content=content, device="numpy")
    assert interpreter.get_input_details()[0]["dtype"] is np.bytes_
    with pytest.raises(tflrun.UnsupportedError, match=r"CAST \(string\)"):
        interpreter.allocate_tensors()


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(cause):
    with pytest.raises(tflrun.Error, match=cause):
        allocated(DAMAGED[cause](), "numpy")


def filled(shape, count=1):
    r = Recipe(0)
    return r.finish([r.op("FILL", [const(shape), const(i, "float32")], Tensor()) for i in range(count)])


def taking(shape):
    r = Recipe(0)
    return r.finish(r.op("NEG", [r.input(Tensor("int64", shape))]))


def repeated(field, count):
    """One entry many times over, as a hostile file can list it at four bytes each."""
    content = bytearray(CASES["ADD-float32"].content)
    graph = tflrun.loader.reader.Reader(bytes(content)).tables[0]
    start, _ = graph.vector(getattr(tflrun.loader.schema.Graph, field.upper()))
    content[start - 4 : start] = count.to_bytes(4, "little")
    return bytes(content) + bytes(4 * count)


def sharing(field, value):
    """Thousands of entries that are all one table, in which `field` is long."""
    r, builder = Recipe(0), flatbuffers.Builder()
    model = r.model(r.op("Mine", [r.x("float32", (2,))]))
    graph, kind = model.subgraphs[0], "tensors" if field == "name" else "operators"
    table = getattr(graph, kind)[0]
    setattr(table, field, value)
    offset = table.Pack(builder)
    setattr(graph, kind, [SimpleNamespace(Pack=lambda _: offset)] * 20_000)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


@pytest.mark.parametrize(
    ("field", "value"),
    [("name", "x" * 10**6), ("inputs", np.zeros(10**5, np.int32)), ("customOptions", np.zeros(10**6, np.uint8))],
    ids=["name", "inputs", "options"],
)
def test_a_small_file_cannot_ask_for_endless_copies(field, value):
    with pytest.raises(tflrun.ModelError, match="over and over"):
        tflrun.Interpreter(model_content=sharing(field, value), device="numpy")


OUTSIZED = {
    "more than 2147483647 elements": lambda: filled([2**16, 2**16]),
    "TFLRUN_MAX_MEMORY_BYTES": lambda: filled([2**15, 2**15], 40),
    "tensors need 34,359,738,624 bytes": lambda: filled([2**30 + 8], 8),
    "need 8,796,093,022,208 bytes": lambda: taking((2**20, 2**20)),
    "TFLRUN_MAX_TENSORS": lambda: repeated("tensors", 600_000),
    "TFLRUN_MAX_OPERATORS": lambda: repeated("operators", 300_000),
    "TFLRUN_MAX_NESTING": lambda: nested(17),
    "calls inlined": lambda: nested(12, 10),
}


@pytest.mark.parametrize("cause", OUTSIZED)
def test_past_a_limit_the_command_refuses_before_it_allocates(cause, tmp_path):
    (tmp_path / "model.tflite").write_bytes(OUTSIZED[cause]())
    capped = (
        "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2); import tflrun.cli as c; c.main()"
    )
    command = [sys.executable, "-c", capped, str(tmp_path / "model.tflite"), "--device", "numpy"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and cause in done.stderr, done.stderr


def test_nesting_up_to_the_limit_runs():
    assert len(allocated(nested(16), "numpy")._session.first.runnable.operators) == 17


def test_no_text_from_a_model_reaches_opencl_source():
    case, r = CASES["inverted-residuals-int8"], Recipe(0)
    model = r.model(case.recipe(r))
    for table in (model.subgraphs[0], *model.subgraphs[0].tensors):
        table.name = "*/ MARKED\n#error"
    for caps in (HOPPER, CPU):
        assert not any("MARKED" in spec.name + spec.source for spec in plan_of(pack(model), caps).specs)


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_mutants_are_refused_or_run(first):
    outcomes = [fuzz.attempt(seed) for seed in range(first, first + 100)]
    assert set(outcomes) == {"ran", "refused"}


def test_a_stride_far_beyond_the_output_costs_no_memory(backend):
    def result(stride):
        r, options = Recipe(0), {"output_shape": [1, 2, 2, 1], "stride_h": stride, "stride_w": 2, "padding": "VALID"}
        y = r.filtered("TRANSPOSE_CONV", r.x("float32", (1, 200, 1, 1)), (1, 2, 2, 1), **options)
        return ours(r.finish(y), r.feed, backend)

    np.testing.assert_array_equal(result(2**27), result(2))
