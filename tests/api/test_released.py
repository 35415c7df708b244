"""What the released version wrote still opens, and what it offered is still there. See released/README.md."""

import json
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from released.interface import facts

import tflrun
from commands import run
from support import CPU, HOPPER, graph_of
from tflrun.compiler.options import Options
from tflrun.kernels.target import Capabilities
from tflrun.runtime.backend import Backend

OPTIONS = "--labels labels.txt --fit pad --mean 0 --std 255,255,250 --task classify --precision fast"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "released", tmp_path / "released"))
    monkeypatch.setenv("TFLRUN_DEVICE", "numpy")


def resume(model, output, options=""):
    """The notes, the whole lines from before, and the lines after."""
    before = Path(output).read_bytes().splitlines()[:3]
    notes = run("batch", f"{model}.tflite", "photos", "--output", output, "--resume", *options.split()).stderr
    after = Path(output).read_bytes().splitlines()
    assert sorted(json.loads(line)["input"] for line in after) == sorted(os.listdir("photos"))
    return notes, before, after


@pytest.mark.parametrize(
    ("model", "output", "options"),
    [
        ("colours", "results.jsonl", ""),
        ("colours", "options.jsonl", OPTIONS),
        ("balloons", "segments.jsonl", "--threshold 0.25"),
    ],
)
def test_results_resume(model, output, options):
    for _ in "partly done", "complete":
        notes, before, after = resume(model, output, options)
        assert after[:3] == before and len({json.loads(line)["settings"] for line in after}) == 1
        assert "3 lines from an earlier tflrun" in notes and "by size" in notes and "otherwise" not in notes


@pytest.mark.parametrize(
    ("model", "output", "options", "reason"),
    [
        ("colours", "csv_labels.jsonl", "--labels labels.csv", "other names from labels.csv"),
        ("thresholded", "thresholded.jsonl", "", "for 0.png, `top` differs"),
    ],
)
def test_resuming_says_that_answers_have_been_corrected(model, output, options, reason):
    for _ in "partly done", "complete":
        notes, before, after = resume(model, output, options)
        assert after[:3] == before and notes.count("would answer otherwise") == 1 and reason in notes


def test_a_file_of_another_size_and_errors_are_run_again():
    Path("photos/1.png").write_bytes(Path("photos/3.png").read_bytes() + bytes(9))
    _, before, after = resume("colours", "results.jsonl", "--retry")
    assert after[0] == before[0] and all("checksum" in json.loads(line) for line in after[1:])
    assert json.loads(after[1])["outputs"][0]["top"][0]["index"] == 2


def test_an_option_at_its_default_stays_out_of_the_digest():
    def digest(**options):
        return tflrun.Predictor("colours.tflite", precision="exact", **options).digest

    released = json.loads(Path("results.jsonl").read_text().splitlines()[0])["settings"]
    assert digest() == digest(experimental_preserve_all_tensors=False, kernels="simple", batch_size=4) == released
    assert digest(experimental_preserve_all_tensors=True) != released


def test_a_pickled_predictor_opens_and_names_only_its_public_path():
    paths = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            paths.add(f"{module}.{name}")
            return super().find_class(module, name)

    for _ in "released", "today's":
        with open("predictor.pickle", "rb") as file:
            predictor = Recording(file).load()
        results = predictor({"path": ["photos/0.png", "photos/3.png"]})["result"]
        assert list(results) == Path("predicted.jsonl").read_text().splitlines() and predictor.batch_size == 2
        assert paths == {"functools.partial", "tflrun.predictor.Predictor"}
        Path("predictor.pickle").write_bytes(pickle.dumps(predictor))


@pytest.mark.parametrize(("name", "caps"), [("hopper", HOPPER), ("cpu", CPU), ("portable", Capabilities())])
def test_tuning_choices_apply(name, caps, monkeypatch):
    def kernels(model):
        device = SimpleNamespace(platform="Example", name=name, driver="1.0", caps=caps, only_portable=False)
        plan = Backend(device, Options()).plan(graph_of(Path(model).read_bytes()))
        return [kernel.name for kernel in plan.kernels]

    tuned = json.loads(Path("tuned.json").read_text())[name]
    by_rule = {model: kernels(model) for model in tuned}
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: Path("cache"))
    assert any(tuned.values())
    for model, choices in tuned.items():
        assert set(choices) <= set(kernels(model)) and (not choices or kernels(model) != by_rule[model])


def test_names_parameters_and_options_are_all_there():
    assert sorted(set(Path("interface.txt").read_text().splitlines()) - set(facts())) == []
