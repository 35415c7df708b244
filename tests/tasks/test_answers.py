"""Classes, masks, boxes and keypoints: chosen by shapes and metadata, and placed on the picture."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cases import CASES
from commands import BALLOONS, COLOURS, DEMO, ROOT, as_json, echo, in_scratch_folder, run  # noqa: F401
from tflrun import InputError, labels, load
from tflrun.tasks.answers import Reader
from tflrun.tasks.drawing import colour
from tools.builder import Builder, Tensor, const, pack
from tools.metadata_writer import VALUE_LABELS, described, tensor

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
GREY = 128, 128, 128


def answering(*arrays, outputs=None, files=None, shape=(1, 16, 16, 3)):
    """The arguments for a model that gives these arrays, and a grey picture of 800 by 400."""
    b = Builder()
    b.input(Tensor("uint8", shape))
    arrays = [np.float32(x) if np.asarray(x).dtype == float else np.asarray(x) for x in arrays]
    model = b.model(
        [b.op("RESHAPE", [const(x, x.dtype.name), const(x.shape)], Tensor(x.dtype.name, x.shape)) for x in arrays]
    )
    Path("model.tflite").write_bytes(described(model, [tensor()], outputs, files) if outputs else pack(model))
    Image.new("RGB", (800, 400), GREY).save("grey.png")
    return "model.tflite", "grey.png"


def drawn(*arguments):
    run(*arguments, "--output", "result.png")
    return np.asarray(Image.open("result.png"))


@pytest.mark.parametrize(
    ("arrays", "task"),
    [
        ([np.arange(10.0)[None] - 5], "classify"),
        ([np.ones((1, 1, 1, 8))], "classify"),
        ([np.ones((1, 63)), np.ones((1, 1))], "raw"),
        ([np.ones((1, 63)), [[0.25, 0.75]]], "classify"),
        ([np.ones((1, 16, 16), np.int64)], "segment"),
        ([np.ones((1, 8, 8, 21))], "segment"),
        ([np.full((1, 16, 16, 1), 0.7)], "segment"),
        ([np.full((1, 16, 16, 1), 40.0)], "raw"),
        ([np.full((1, 32, 32, 3), 0.5)], "raw"),
        ([np.ones((1, 2, 2, 1280))], "raw"),
        ([np.ones((1, 896, 16)), np.ones((1, 896, 1))], "raw"),
        ([np.ones((1, 1, 17, 3))], "pose"),
        ([np.ones((1, 6, 56))], "pose"),
    ],
)
def test_the_task_follows_from_the_outputs(arrays, task):
    assert as_json(*answering(*arrays))["task"] == task


def test_the_task_can_be_named():
    arguments = answering(np.full((1, 32, 32, 3), 0.5))
    assert as_json(*arguments, "--task", "segment")["segments"][0]["share"] == 1
    assert "needs boxes" in run(*arguments, "--task", "detect", status=2).stderr
    assert "--task" in run(*arguments, "--output", "result.png", status=2).stderr
    assert "top" not in as_json(COLOURS, "green.png", "--task", "raw")["outputs"][0]


def test_the_top_five_have_the_labels_in_the_archive():
    files = {"readme.txt": "no labels", "names.txt": "\n".join("abcdefg")}
    arguments = answering([[0.0, 5, 1, 5, 3, -1, 2]], outputs=[tensor(labels="names.txt")], files=files)
    top = as_json(*arguments)["outputs"][0]["top"]
    assert [(item["label"], item["score"]) for item in top] == [("b", 5), ("d", 5), ("e", 3), ("g", 2), ("c", 1)]


def ranked(*arguments):
    return [(item["index"], item["score"]) for item in as_json(*arguments)["outputs"][0]["top"]]


@pytest.mark.parametrize(
    ("transform", "first", "second"),
    [(0, 0.9 / (1 + np.e**-1.5), 0.5), (1, 0.9 / (1 + 16 / np.e), 0.5), (2, 0.9 / (1 + 9 / np.e), 0.5)],
)
def test_a_classifier_s_scores_are_calibrated_before_they_are_ranked(transform, first, second):
    outputs, files = (
        [tensor(calibration=("c.csv", transform, 0.015625))],
        {"c.csv": "0.9,2,1\n\n1,0,0,0.125\n1,1,1,0.5\n"},
    )
    top = ranked(*answering([[0.25, 0.9, 0.125, 0.25, 0.7]], outputs=outputs, files=files))
    expected = {0: first, 2: second} | dict.fromkeys((1, 3, 4), 0.015625)
    assert dict(top) == pytest.approx(expected) and [i for i, _ in top] == sorted(expected, key=lambda i: -expected[i])


@pytest.mark.parametrize(
    ("text", "reason"), [("1,2", "3 or 4 numbers"), ("a,b,c", "damaged"), ("1,1,1\n" * 5, "5 lines")]
)
def test_a_damaged_calibration_goes_unused_with_a_note(text, reason):
    arguments = answering([[0.25, 0.75]], outputs=[tensor(calibration=("c.csv", 0, 0))], files={"c.csv": text})
    assert ranked(*arguments) == [(1, 0.75), (0, 0.25)] and reason in run(*arguments).stderr


def test_a_detector_s_scores_are_calibrated_by_class():
    outputs = [tensor("location"), tensor("category"), tensor("score", calibration=("c.csv", 0, 0))]
    arrays = [[[0, 0, 1.0, 1]] * 3], [[1.0, 0, 2]], [[0.125, 0.875, 0.875]]
    found = as_json(*answering(*arrays, outputs=outputs, files={"c.csv": "0.75,0,0\n1,8,-1\n"}))["detections"]
    assert [(item["index"], item["score"]) for item in found] == [(1, 0.5), (0, 0.375)]


def test_a_classifier_s_threshold_cuts_its_top_five():
    arguments = answering([[0.125, 0.5, 0.375]], outputs=[tensor(threshold=0.375)])
    assert ranked(*arguments) == [(1, 0.5), (2, 0.375)] and len(ranked(*arguments, "--threshold", 0)) == 3
    assert "No score reaches 0.9" in run(*arguments, "--threshold", 0.9, "--output", "result.png").stdout


NOISE = np.random.default_rng(0).normal(size=(1, 1404))


@pytest.mark.parametrize(
    ("vector", "name", "meaning"),
    [
        (np.abs(NOISE[:, :1280]), "", "an embedding"),
        (NOISE[:, :100] / np.linalg.norm(NOISE[:, :100]), "", "an embedding"),
        (NOISE[:, :10], "embedding", "an embedding"),
        (NOISE * 20 + 96, "", "coordinates"),
        (NOISE[:, :136] / 8 + 0.5, "", "coordinates"),
        (NOISE[:, :10], "face_landmarks", "coordinates"),
        (NOISE[:, :1000] + 20, "", None),
        (NOISE[:, :10] * 5, "", None),
        (np.full((1, 128), 1 / 128), "", None),
    ],
)
def test_an_embedding_or_coordinates_get_no_top_five(vector, name, meaning):
    arguments = answering(vector, outputs=[tensor(name)], shape=(1, 192, 192, 3))
    result = as_json(*arguments)
    assert result["task"] == ("raw" if meaning else "classify") and ("top" in result["outputs"][0]) == (not meaning)
    assert not meaning or f"looks like {meaning}" in result["notes"][-1]
    assert len(ranked(*arguments, "--task", "classify")) == 5


def test_text_from_a_model_stays_text():
    files = {"l.txt": "[bold]:smile:[/x]\n\x1b]0;title\x07\u202e"}
    arguments = answering([[1.0, 0.0]], outputs=[tensor(labels="l.txt")], files=files)
    text, data = run(*arguments, "--output", "result.png").output, run(*arguments, "--json").stdout
    assert "[bold]:smile:[/x]" in text and all(output.replace("\n", "").isprintable() for output in (text, data))


@pytest.mark.parametrize(
    ("fit", "box"), [("stretch", [400, 150, 600, 250]), ("crop", [400, 150, 500, 250]), ("pad", [400, 100, 600, 300])]
)
def test_everything_is_mapped_back_through_the_fit(fit, box):
    left, top, right, bottom = box
    mask = np.zeros((1, 16, 16), np.int32)
    mask[0, 6:10, 8:12] = 1
    picture = drawn(*answering(mask), "--fit", fit)
    rows, columns = np.nonzero((picture[90:, 300:] != GREY).any(axis=2))
    assert (
        picture.shape == (400, 800, 3)
        and [columns.min() + 300, rows.min() + 90, columns.max() + 300, rows.max() + 90] == box
    )

    arguments = answering([[[0.375, 0.5, 0.625, 0.75]]], [[2.0]], [[0.9]], [1.0])
    assert as_json(*arguments, "--fit", fit)["detections"][0]["box"] == box
    assert tuple(drawn(*arguments, "--fit", fit)[bottom, right]) == colour(2)

    arguments = answering(np.tile([0.375, 0.5, 0.9], (1, 1, 17, 1)))
    nose = as_json(*arguments, "--fit", fit)["poses"][0]["keypoints"][0]
    assert (nose["label"], nose["x"], nose["y"]) == ("nose", left, top)
    assert tuple(drawn(*arguments, "--fit", fit)[top, left]) != GREY


@pytest.mark.parametrize("shape", [(1, 16, 16, 3), (1, 3, 16, 16)])
@pytest.mark.parametrize("axis", [1, 3])
def test_a_map_may_have_its_channels_elsewhere_than_the_picture(shape, axis):
    scores = np.moveaxis(np.broadcast_to(np.eye(5)[4], (1, 16, 16, 5)), 3, axis)
    assert as_json(*answering(scores, shape=shape))["segments"] == [
        {"index": 4, "label": "", "pixels": 256, "share": 1}
    ]


def test_a_mask_may_hold_any_numbers():
    mask = np.repeat([-1, 1 << 40, 1 << 40, 1 << 40], 64).reshape(1, 16, 16)
    segments = as_json(*answering(mask), "--task", "segment")["segments"]
    assert [(item["index"], item["pixels"]) for item in segments] == [(1 << 40, 192), (-1, 64)]


def test_padding_does_not_count_towards_a_segment():
    scores = np.zeros((1, 2, 16, 16))
    scores[0, 1, 4:12] = 1
    segments = as_json(*answering(scores, shape=(1, 3, 16, 16)), "--fit", "pad")["segments"]
    assert segments == [{"index": 1, "label": "", "pixels": 128, "share": 1}]


def test_detections_are_counted_thresholded_and_clipped():
    boxes = [[[0, 0, 0.5, 0.5], [0.5, 0.5, 1.2, 1.1], [0, 0, 1, 1], [np.nan] * 4, [0, 0, 1, 1]]]
    arguments = answering([[0.5, 0.75, 0.125, 0.9, 0.9]], boxes, [4.0], [[0.0, 2, 1, 1, 1]])
    found = as_json(*arguments, "--labels", "labels.txt")["detections"]
    assert [(x["label"], x["score"], x["box"]) for x in found] == [
        ("blue", 0.75, [400, 200, 800, 400]),
        ("red", 0.5, [0, 0, 400, 200]),
    ]
    assert len(as_json(*arguments, "--threshold", 0.1)["detections"]) == 3
    assert "No score reaches 0.8" in run(*arguments, "--threshold", 0.8, "--output", "result.jpg").stdout
    Path("few.txt").write_text("a\nb")
    assert "class 2" in run(*arguments, "--labels", "few.txt", status=2).stderr


@pytest.mark.parametrize(
    ("text", "said", "status"),
    [
        ("a\nb", "", 0),
        ("???\na\nb", "", 0),
        ("1 a\n2 b", "", 0),
        ("a\nb\nc\nd", "4 labels, but the model detects 2 classes", 0),
        ("a", "1 labels, but", 2),
    ],
)
def test_a_detector_s_labels_are_held_against_its_classes(text, said, status):
    case = CASES["TFLite_Detection_PostProcess-fast-few-float32"]
    Path("model.tflite").write_bytes(case.content), Path("names").write_text(text), np.savez("x.npz", *case.feed)
    done = run("model.tflite", "x.npz", "--labels", "names", "--threshold", 0, "--json", status=status)
    assert said in done.stderr and ("labels" in done.stderr) == bool(said)
    if not status:
        found = json.loads(done.stdout)["detections"]
        assert found and all(item["label"] == "ab"[item["index"]] for item in found)


def test_rows_of_scores_are_averaged():
    Path("names").write_text("a\nb\u3000c", encoding="utf-8")
    arguments = *answering([[0, 1.0], [0.5, 0], [0.25, 0.5]]), "--labels", "names"
    top = as_json(*arguments)["outputs"][0]["top"]
    assert [(item["label"], item["score"]) for item in top] == [("b\u3000c", 0.5), ("a", 0.25)]
    assert "b\u3000c" in run(*arguments).stdout and "means of its rows" in run(*arguments).stderr


def test_one_score_takes_two_labels_if_it_is_a_sigmoid():
    b = Builder()
    share = b.op("LOGISTIC", [b.input(Tensor(shape=(1, 1)))])
    Path("sigmoid.tflite").write_bytes(b.finish(b.op("QUANTIZE", [share], Tensor("uint8", (1, 1), 1 / 512))))
    Path("names").write_text("cat\ndog"), np.save("x.npy", [-np.log(3)])
    top = as_json("sigmoid.tflite", "x.npy", "--labels", "names")["outputs"][0]["top"]
    assert [(item["label"], item["score"]) for item in top] == [("cat", 0.75), ("dog", 0.25)]
    assert "0.7500" in run("sigmoid.tflite", "x.npy", "--labels", "names").stdout
    assert "2 labels" in run(*answering([[0.25]]), "--labels", "names", status=2).stderr


def test_metadata_says_how_to_read_boxes():
    outputs = [
        tensor("location", boxes=([0, 1, 2, 3], 3, 1)),
        tensor("score", threshold=1),
        tensor("category", labels="l.txt", kind=VALUE_LABELS),
    ]
    arguments = answering([[[8.0, 8, 4, 8]] * 2], [[1.0, 0]], [[0.0, 1]], outputs=outputs, files={"l.txt": "cat\ndog"})
    assert as_json(*arguments)["detections"] == [{"index": 0, "label": "cat", "score": 1, "box": [300, 100, 500, 300]}]


def test_the_legend_has_each_colour_and_moves_beside_a_small_picture():
    for source, width in (ROOT / "models/balloons.jpg", 440), ("green.png", 40):
        picture, segments = drawn(BALLOONS, source), as_json(BALLOONS, source)["segments"]
        assert (picture.shape[1] > width) == (width == 40)
        assert all((picture == colour(item["index"])).all(axis=2).sum() > 100 for item in segments if item["index"])
    assert "4 classes" in run(BALLOONS, "green.png", "--labels", "labels.txt", status=2).stderr


def test_the_legend_has_no_letter_that_its_font_lacks():
    Path("own.txt").write_text("赤 (1)\ngrün\n파란, 색", encoding="utf-8")
    Path("plain.txt").write_text("class 0\ngrun\nclass 2")
    assert np.array_equal(*(drawn(COLOURS, "green.png", "--labels", name) for name in ("own.txt", "plain.txt")))


def test_an_output_picture_needs_an_input_and_never_replaces_it():
    assert "needs a picture" in run(DEMO, "--output", "result.png", status=2).stderr
    assert "replace the input" in run(COLOURS, "green.png", "--output", "green.png", status=2).stderr


def test_the_public_models_give_their_known_answers(public):
    def answer(model, picture, *options):
        return as_json(next(public.glob(f"benchmark/{model}*")), public / "inputs" / picture, *options)

    best = answer("mobilenet", "grace_hopper.bmp")["outputs"][0]["top"][0]
    assert (best["label"], best["raw"]) == ("military uniform", 239)
    bird = answer("deeplab", "bird_segmentation.bmp", "--labels", public / "inputs/pascal_voc_segmentation_labels.txt")
    deeplab, wrong = next(public.glob("benchmark/deeplab*")), labels.read(public / "inputs/imagenet_labels.txt")
    with pytest.raises(InputError, match="21 classes"):
        Reader(load(deeplab), labels=wrong)([np.zeros((1, 513, 513), np.int64)])
    assert (bird["segments"][1]["label"], bird["segments"][1]["pixels"]) == ("bird", 55_977)
    person = answer("selfie", "grace_hopper.bmp")["segments"][0]
    assert (person["label"], round(person["share"], 2)) == ("selfie", 0.58)
    assert answer("traffic", "traffic_0001.bmp")["detections"]
    points = answer("movenet", "squat.bmp")["poses"][0]["keypoints"]
    published = csv.DictReader(next(public.glob("inputs/movenet*.csv")).read_text().splitlines())
    expected = [[float(row["keypoint_x"]), float(row["keypoint_y"])] for row in published]
    assert np.allclose([[point["x"] / 500, point["y"] / 610] for point in points], expected, atol=0.05)
