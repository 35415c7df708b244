"""`tflrun evaluate`: accuracy on a folder, and how its subfolders become classes."""

import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import BALLOONS, COLOURS, as_json, echo, in_scratch_folder, run  # noqa: F401
from tflrun.errors import InputError
from tflrun.evaluation.dataset import Dataset
from tflrun.tasks.feeding import Feeder
from tools.builder import Builder, Tensor, const

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

RED, GREEN, BLUE = (230, 20, 20), (20, 230, 20), (20, 20, 230)


def folder(**classes):
    """A colour becomes a picture, and an array a .npy file."""
    for name, samples in classes.items():
        Path("data", name).mkdir(parents=True)
        for i, sample in enumerate(samples):
            if isinstance(sample, tuple):
                Image.new("RGB", (8, 6), sample).save(f"data/{name}/{i}.png")
            else:
                np.save(f"data/{name}/{i}.npy", np.float32(sample))
    return "data"


def labels(*names):
    Path("names.txt").write_text("\n".join(names))
    return "--labels", "names.txt"


def test_the_figures_count_each_answer_and_leave_out_bad_files():
    data = folder(red=[RED, RED, RED, BLUE], Green=[GREEN, RED], blue=[BLUE] * 3)
    for name in "blue/broken.png", "blue/Thumbs.db", "blue/.DS_Store", "README":
        Path(data, name).write_text("x")
    arguments = "evaluate", COLOURS, data, *labels("red", "green", "blue")
    report = as_json(*arguments)
    assert (report["accuracy"], report["top5"], report["balanced_accuracy"]) == (7 / 9, 1, 0.75)
    assert [(row["name"], row["accuracy"], row["answers"]) for row in report["classes"]] == [
        ("red", 0.75, {"red": 3, "blue": 1}),
        ("Green", 0.5, {"Green": 1, "red": 1}),
        ("blue", 1, {"blue": 3}),
    ]
    assert (report["inputs"], [x["input"] for x in report["errors"]]) == (10, ["blue/broken.png"])
    assert not report["warnings"]
    result = run(*arguments)
    assert "accuracy 77.78% (7 of 9)" in result.stdout and "1 of 10 files failed" in result.stderr

    pixels = np.asarray(Image.open("colours.evaluation.png")).astype(int)
    right, wrong = (np.count_nonzero(sign * (pixels[..., 2] - pixels[..., 0]) > 30) for sign in (1, -1))
    assert right / wrong == pytest.approx(3 / 2, 0.05)  # cells on the diagonal, and off it


def test_a_folder_that_goes_away_ends_the_run_without_advice_for_batch(monkeypatch):
    monkeypatch.setattr(Feeder, "sample", lambda *_: shutil.rmtree("data") or "gone")
    said = run("evaluate", COLOURS, folder(red=[RED], green=[GREEN], blue=[BLUE]), status=2).stderr
    assert said.endswith("the folder data is missing or empty now\n") and "PYTHONSAFEPATH" not in os.environ


def test_top_five_ends_at_the_fifth_and_answers_may_lie_outside_the_folder():
    falling = np.arange(8, 0, -1)
    data = folder(**{"0": [falling, falling * np.nan], "4": [falling], "5": [falling, -falling]})
    report = as_json("evaluate", echo(Tensor("float32", (1, 8))), data)
    assert (report["accuracy"], report["top5"]) == (1 / 5, 3 / 5)
    assert [row["answers"] for row in report["classes"]] == [{"0": 1, "NaN": 1}, {"0": 1}, {"0": 1, "class 7": 1}]


@pytest.mark.parametrize("last", ["LOGISTIC", "NEG"])
def test_a_lone_score_stands_for_two_classes(last):
    b, sign = Builder(), 1 if last == "LOGISTIC" else -1
    Path("lone.tflite").write_bytes(b.finish(b.op(last, [b.input(Tensor("float32", (1, 1)))])))
    data = folder(cats=sign * np.array([[-0.1], [-3], [0.1]]), dogs=sign * np.array([[0.2], [4]]))
    assert [row["correct"] for row in as_json("evaluate", "lone.tflite", data)["classes"]] == [2, 2]


def test_accuracy_near_chance_names_the_scaling_that_helps():
    b = Builder()  # it was trained on pixels of 0 to 255, so with 0 to 1 its bias wins
    x = b.op("MEAN", [b.input(Tensor("float32", (1, 4, 4, 3))), const([1, 2])], Tensor("float32", (1, 3)))
    Path("raw.tflite").write_bytes(b.finish(b.op("ADD", [x, const([20, 0, 0], "float32")], b.specs[x])))
    data = folder(a=[RED] * 2, b=[GREEN] * 2, c=[BLUE] * 2)
    warning = run("evaluate", "raw.tflite", data).stderr.splitlines()[-1]
    assert "near chance (33.3%)" in warning and "With --mean 0 --std 1 it is 100%" in warning
    report = as_json("evaluate", "raw.tflite", data, "--mean", 0, "--std", 1)
    assert (report["accuracy"], report["warnings"]) == (1, [])


def test_a_wrong_order_of_classes_is_told_from_a_wrong_scaling():
    report = as_json("evaluate", COLOURS, folder(red=[RED] * 2, green=[GREEN] * 2, blue=[BLUE] * 2))
    assert "alphabetical order, from 'blue' as 0" in report["notes"][0]
    assert report["accuracy"] == 1 / 3 and "check their order with --labels" in report["warnings"][0]


def classes(folders, count, names=None):
    for name in folders:
        Path("data", name).mkdir(parents=True)
        Path("data", name, "sample").touch()
    found = Dataset(Path("data"), Path("out.png")).classes(count, names, lambda _: None)
    return [found[name] for name in folders]


SHARKS = ["background", "n01484850 great white shark, man-eater", "crane", "Crème brûlée", "crane", "shark", "C++", "C"]


@pytest.mark.parametrize(
    ("folders", "count", "names", "expected"),
    [
        (["Great_white_shark", "002.great white shark", "n01484850", "man eater"], 8, SHARKS, [[1]] * 4),
        (["crane", unicodedata.normalize("NFD", "crème_brûlée"), "Shark", "C++"], 8, SHARKS, [[2, 4], [3], [5], [6]]),
        (["3", "07"], 8, SHARKS, [[3], [7]]),
        (["0", "2"], 3, ["2", "1", "0"], [[2], [0]]),
        (["b", "Z", "a"], 3, None, [[2], [0], [1]]),
        (["n2", "n1"], 3, ["background", "x", "y"], [[2], [1]]),
        ([*map(str, range(1, 12))], 11, None, [[i] for i in range(11)]),
    ],
)
def test_subfolders_become_classes(folders, count, names, expected):
    assert classes(folders, count, names) == expected


@pytest.mark.parametrize(
    ("folders", "count", "names", "cause"),
    [
        (["cat", "dogs"], 2, ["cat", "dog"], r"'dogs'; the nearest are \['dog'\]"),
        (["cat", "dog"], 3, None, "3 classes and no labels"),
        (["train", "val"], 2, None, "a level deeper"),
    ],
)
def test_subfolders_that_fit_no_class_are_refused(folders, count, names, cause):
    with pytest.raises(InputError, match=cause):
        classes(folders, count, names)


def test_bad_requests_name_their_cause_and_replace_no_sample():
    data = folder(a=[RED], b=[GREEN], c=[BLUE])
    Path("empty").mkdir()
    for arguments, cause in [
        ((COLOURS, "absent"), "no folder absent"),
        ((COLOURS, "empty"), "no files in empty"),
        ((COLOURS, "data/a"), "needs a subfolder for each class"),
        ((BALLOONS, data), "is no classifier"),
        ((COLOURS, data, "--against", BALLOONS), "no twins"),
        ((COLOURS, data, *labels("a", "b")), "2 labels, but 'scores' has 3 classes"),
        ((COLOURS, data, "--output", "report.json"), "--json prints"),
        ((COLOURS, data, "--output", "data/a/0.png"), "would replace the sample"),
        ((COLOURS, data, "--against-std", 1), "need --against"),
        ((echo(Tensor("float32", (1, 3))), data), "could run on no file"),
    ]:
        assert cause in run("evaluate", *arguments, status=2).stderr


def test_many_classes_show_the_weakest():
    data = folder(**{f"{i:02}": [np.eye(50)[i if i < 48 else 3]] for i in range(50)})
    model = echo(Tensor("float32", (1, 50)))
    short, full = (run("evaluate", model, data, *option).stdout for option in ((), ("--full",)))
    assert (short.count("100.0%"), short.count("03 (1)"), full.count("100.0%")) == (18, 2, 48)


def test_mobilenet_knows_its_pictures_by_its_own_labels(public):
    for name, picture in ("Egyptian_cat", "cat"), ("military uniform", "grace_hopper"):
        Path("data", name).mkdir(parents=True)
        shutil.copy(public / f"inputs/{picture}.bmp", Path("data", name))
    report = as_json("evaluate", public / "benchmark/mobilenet_v2_1.0_224_quant.tflite", "data")
    assert [(row["index"], row["correct"]) for row in report["classes"]] == [(286, 1), (653, 1)]
