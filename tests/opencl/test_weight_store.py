"""Each model has one copy of its weights on the device, as narrow as in its file."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from cases.narrow import dequantized
from commands import run
from support import allocated, assert_matches, oracle, ours, portable_gpu
from tflrun.opencl import executor, weights
from tflrun.perf.timing import caller
from tools.builder import Tensor

SIDE = 256


def uploaded(interpreter):
    return interpreter._open_model.backend.weights.nbytes


def tied(kind):
    """One matrix as an embedding table and in three layers."""
    r = Recipe(0)
    matrix = (
        r.tensor(r.constant(Tensor(kind, (SIDE, SIDE)))) if kind == "float32" else dequantized(r, kind, (SIDE, SIDE))
    )
    x = r.op("EMBEDDING_LOOKUP", [r.x("int32", (2,), [5, 200]), matrix], Tensor())
    for _ in range(3):
        x = r.op("FULLY_CONNECTED", [x, matrix, None])
    return r.finish(x), r.feed


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("kind", "bits"), [("float32", 32), ("float16", 16), ("int8", 8), ("int4", 4)])
def test_all_operators_and_shapes_share_one_narrow_copy_on_opencl(kind, bits, portable, device):
    content, feed = tied(kind)
    interpreter = allocated(content, portable_gpu(device) if portable else device)
    scales = 4 * SIDE * kind.startswith("int")
    weights_only = SIDE * SIDE * bits // 8 + scales
    with_bias = weights_only + 4 * SIDE  # of zeros, which only the matrix-vector kernel does without
    assert uploaded(interpreter) in (weights_only, with_bias)
    assert_matches(caller(interpreter)(feed), oracle(content, feed))
    if kind == "int4":
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], [20])
        interpreter.allocate_tensors()
        assert uploaded(interpreter) <= with_bias + 4 * SIDE  # another kernel may want one more number for each channel
    interpreter.close()
    assert uploaded(interpreter) == 0


def test_weights_beyond_the_largest_allocation_take_several_buffers_on_opencl(device, monkeypatch):
    r = Recipe(0)
    x = r.x("float32", (1, 64))
    for _ in range(5):
        x = r.op("BATCH_MATMUL", [x, r.constant(Tensor("float32", (64, 64)))])
    content = r.finish(x)
    monkeypatch.setattr(weights, "_PIECE_BYTES", 1000)
    small = device.assuming(replace(device.caps, max_allocation=2 * 4 * 64 * 64))
    assert_matches(ours(content, r.feed, small), oracle(content, r.feed))
    with pytest.raises(tflrun.DeviceError, match="a constant needs 16384 bytes"):
        allocated(content, device.assuming(replace(device.caps, max_allocation=10_000)))


def resident_bytes(path):
    """Of this process's mappings of a file."""
    mappings = Path("/proc/self/smaps").read_text().split(str(path))[1:]
    return sum(1024 * int(re.search(r"Rss: +(\d+)", text)[1]) for text in mappings)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_uploaded_pages_leave_the_process_on_opencl(device, tmp_path, monkeypatch):
    content, feed = tied("float32")
    (path := tmp_path / "tied.tflite").write_bytes(content)
    monkeypatch.setattr(tflrun.loader, "_READ_BYTES", 0)
    interpreter = tflrun.Interpreter(path, device=device)
    (index,) = (x["index"] for x in interpreter.get_tensor_details() if x["shape"].tolist() == [SIDE, SIDE])
    matrix = interpreter.get_tensor(index)
    assert resident_bytes(path) >= matrix.nbytes
    interpreter.allocate_tensors()
    assert resident_bytes(path) == 0
    assert_matches(caller(interpreter)(feed), oracle(content, feed))
    assert np.array_equal(interpreter.get_tensor(index), matrix)


def test_large_host_io_is_not_staged_on_opencl(device, monkeypatch):
    content, (tokens,) = tied("float32")
    monkeypatch.setattr(executor, "_PINNED_BYTES", 0)
    monkeypatch.setattr(executor, "_DIRECT_BYTES", 0)
    interpreter = allocated(content, portable_gpu(device))
    session, call = interpreter.open_model.session(0), caller(interpreter)
    first, second = call([tokens]), call([tokens + 1])
    assert_matches(first + second, oracle(content, [tokens]) + oracle(content, [tokens + 1]))
    assert not any(x.host.any() for x in (*session.inputs.values(), *session.outputs.values()))
    assert np.array_equal(interpreter.tensor(*session.outputs)(), second[0])


def test_inspect_reports_the_weights_on_opencl(device, tmp_path):
    content, _ = tied("int4")
    (path := tmp_path / "tied.tflite").write_bytes(content)
    memory = json.loads(run("inspect", path, "--json", "--device", device.name).stdout)["memory"]
    assert uploaded(allocated(content, device)) <= memory["weight_bytes"] <= 1.05 * len(content)


def test_inspect_summarises_a_large_model(tmp_path):
    r = Recipe(0)
    x = r.x("float32", (4,))
    for _ in range(300):
        x = r.op("NEG", [x])
    (path := tmp_path / "long.tflite").write_bytes(r.finish(x))
    summary, full = (run("inspect", path, "--device", "numpy", *flag).stdout for flag in ([], ["--full"]))
    assert summary.count("NEG") < 5 and "300" in summary and full.count("NEG") >= 300


def test_a_packed_constant_reads_as_its_elements():
    interpreter = allocated(CASES["tied-embedding-float32"].content, "numpy")
    (detail,) = (x for x in interpreter.get_tensor_details() if x["dtype"] == np.int8)
    table = interpreter.get_tensor(detail["index"])
    assert table.shape == (50, 96) and (table.min(), table.max()) == (-8, 7)
