"""Models inside .litertlm bundles and .task archives."""

import numpy as np
import pytest

import tflrun
from cases import CASES
from commands import as_json, run
from support import ours
from tflrun import loader
from tools.bundles import archive, litertlm

CASE, OTHER = CASES["inverted-residuals-int8"], CASES["ADD-float32"]
SINGLE = {
    "litertlm": litertlm({"prefill_decode": CASE.content}, tokenizer_json=b"{}", max_num_tokens=8),
    "task": archive({"labels.txt": b"a", "odd.tflite": CASE.content}),
    "compressed": archive({"a.tflite": CASE.content}, compress=True),
    "nested": archive({"inner.task": archive({"a.tflite": CASE.content})}),
}
SEVERAL = {
    "embedder": litertlm({"prefill_decode": OTHER.content, "embedder": CASE.content}),
    "hands.task/b.tflite": archive({"a.tflite": OTHER.content, "hands.task": archive({"b.tflite": CASE.content})}),
}


@pytest.mark.parametrize("kind", SINGLE)
def test_a_bundle_runs_as_its_only_model_does(kind):
    for found, wanted in zip(ours(SINGLE[kind], CASE.feed, "numpy"), ours(CASE.content, CASE.feed, "numpy")):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("kind", ["litertlm", "task"])
def test_constants_are_views_of_the_mapped_file(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_READ_BYTES", 0)
    (tmp_path / "bundle").write_bytes(SINGLE[kind])
    model = loader.load_file(tmp_path / "bundle")
    whole = np.frombuffer(model.content.obj, np.uint8)
    constants = [x.stored for x in model.graphs[0].operands.values() if x.is_constant]
    assert whole.size == len(SINGLE[kind]) and constants and all(np.shares_memory(x, whole) for x in constants)


@pytest.mark.parametrize("name", SEVERAL)
def test_several_models_are_listed_and_one_can_be_chosen(name, tmp_path):
    (path := tmp_path / "a#b.bundle").write_bytes(SEVERAL[name])
    with pytest.raises(tflrun.ModelError, match=f"several models.*{name}"):
        tflrun.load(path, device="numpy")
    with pytest.raises(tflrun.ModelError, match=f"no model 'absent'.*{name}"):
        tflrun.load(f"{path}#absent", device="numpy")
    assert loader.load_file(f"{path}#{name}").content == loader.load_file(f"{path}#1").content == CASE.content
    assert name in [part["name"] for part in as_json("inspect", path)["parts"]]
    assert name in run("inspect", path).stdout


def test_the_commands_take_a_bundle(tmp_path):
    (tmp_path / "b.litertlm").write_bytes(SEVERAL["embedder"])
    arguments = f"{tmp_path}/b.litertlm#embedder", "--device", "numpy"
    assert as_json("check", *arguments)["passed"] and as_json("bench", *arguments, "--runs", 1)["latency_us"] > 0
    assert len(as_json("inspect", *arguments)["operators"]) > 1


@pytest.mark.parametrize("kind", ["litertlm", "task"])
@pytest.mark.parametrize("length", [12, 40, -30])
def test_a_cut_off_bundle_is_named(kind, length):
    with pytest.raises(tflrun.ModelError, match="cut off"):
        loader.load_bytes(SINGLE[kind][:length])


def test_an_archive_unpacks_only_within_the_limit(monkeypatch):
    monkeypatch.setenv("TFLRUN_MAX_ARCHIVE_BYTES", "100")
    assert loader.load_bytes(SINGLE["task"]).graphs
    with pytest.raises(tflrun.LimitError, match="ARCHIVE_BYTES"):
        loader.load_bytes(SINGLE["compressed"])
