"""YOLO's and MediaPipe's heads: recognition, the tail on the device, letterboxes, masks and landmarks."""

import json
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import tflrun
from commands import as_json, echo, in_scratch_folder, received, run  # noqa: F401
from media_files import write_video
from tflrun.predictor.device_fit import DeviceFit
from tflrun.runtime.backend import Backend
from tflrun.tasks.answers import Reader
from tflrun.tasks.decoders.heads import masks
from tflrun.tasks.drawing import colour
from tflrun.tasks.media import pictures
from tflrun.tasks.media.pictures import Letterbox
from tflrun.tasks.media.pixels import Conventions, Pixels
from tools.builder import Builder, Tensor, const
from tools.metadata_writer import described

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
PICTURE = Tensor(shape=(1, 64, 96, 3))
CELLS, SIZE = 8 * 12 + 4 * 6 + 2 * 3, (96, 64)
NAMES = {0: "cat", 1: "dog", 2: "hen"}
# Corners in pixels of the input, score and class. The second is suppressed; the third overlaps it, in another class.
SCENE = np.array(
    [
        [16, 8, 48, 40, 0.875, 1],
        [16, 8, 48, 44, 0.75, 1],
        [16, 8, 48, 44, 0.625, 2],
        [64, 32, 104, 56, 0.5, 0],
        [0, 48, 8, 56, 0.125, 0],
    ]
)
FOUND = [("dog", 0.875, [160, 40, 480, 200]), ("hen", 0.625, [160, 40, 480, 220]), ("cat", 0.5, [640, 160, 960, 280])]


def giving(*arrays, picture=PICTURE, facts=None, file="metadata.json", path="model.tflite"):
    """The arguments for a model with these outputs and Ultralytics' `facts`, and a grey picture of 960 by 320."""
    b = Builder()
    b.input(picture)
    tensors = [x if isinstance(x, Tensor) else const(x, "float32") for x in arrays]
    outputs = [b.op("RESHAPE", [x, const(x.shape)], x.like(shape=x.shape)) for x in tensors]
    text = (json.dumps if file.endswith("json") else str)({"stride": 32, "names": NAMES} | (facts or {}))
    Path(path).write_bytes(described(b.model(outputs), [], [], {} if facts is None else {file: text}))
    Image.new("RGB", (960, 320), (128, 128, 128)).save("grey.png")
    return path, "grey.png"


def table(anchors=CELLS, objectness=False, normalised=True, extras=0):
    """[1, anchors, numbers] with the scene in its first rows, backwards."""
    rows, scene, scale = np.zeros((anchors, 7 + objectness + extras)), SCENE[::-1], SIZE if normalised else 1
    rows[:5, :2], rows[:5, 2:4] = (scene[:, :2] + scene[:, 2:4]) / 2 / scale, (scene[:, 2:4] - scene[:, :2]) / scale
    rows[:5, 4] = objectness * (1 - (scene[:, 4] <= 0.5) / 2)
    rows[range(5), 4 + objectness + scene[:, 5].astype(int)] = scene[:, 4] / (rows[:5, 4] if objectness else 1)
    return rows[None]


def final(normalised, extras=0):
    rows = np.zeros((1, 300, 6 + extras))
    rows[0, :4, :6] = SCENE[[0, 2, 3, 4]] / ([*SIZE, *SIZE, 1, 1] if normalised else 1)
    return rows


def columns(rows):
    return rows.transpose(0, 2, 1)


def quantised(x, dtype, scale, zero):
    return const(np.rint(x / scale) + zero, dtype, scale=scale, zero=zero)


def listed(answer):
    return [(x["label"], pytest.approx(x["score"]), pytest.approx(x["box"], abs=0.01)) for x in answer["detections"]]


EXPORTS = {
    "v8": (columns(table()), {"facts": {"task": "detect"}, "file": "temp_meta.txt"}),
    "v8 in pixels, channels first": (
        columns(table(normalised=False)),
        {"facts": {"task": "detect"}, "picture": Tensor(shape=(1, 3, 64, 96))},
    ),
    "v8 transposed": (table(), {"facts": {"task": "detect"}}),
    "v8 int16": (quantised(columns(table()), "int16", 1 / 192, 0), {"facts": {"task": "detect"}}),
    "v8 for a batch": (
        columns(table()).repeat(2, axis=0),
        {"facts": {"task": "detect"}, "picture": Tensor(shape=(2, 64, 96, 3))},
    ),
    "v8 without metadata": (columns(table()), {}),
    "v5": (table(3 * CELLS, objectness=True), {"facts": {}, "file": "meta.txt"}),
    "v5 uint8 without metadata": (quantised(table(3 * CELLS, objectness=True), "uint8", 1 / 192, 3), {}),
    "26": (final(normalised=False), {"facts": {"task": "detect", "end2end": True}}),
    "v10, which does not say so": (final(normalised=True), {"facts": {"task": "detect"}}),
    "end to end without metadata": (final(normalised=True), {}),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_boxes(name):
    output, details = EXPORTS[name]
    Path("names").write_text("cat\ndog\nhen")
    answer = as_json(*giving(output, **details), *([] if "facts" in details else ["--labels", "names"]))
    assert (answer["task"], answer["threshold"], listed(answer)) == ("detect", 0.25, FOUND)
    stored = output.data if isinstance(output, Tensor) else np.float32(output)
    summary = answer["outputs"][0]
    assert (summary["shape"], summary["min"], summary["max"]) == (list(stored.shape), stored.min(), stored.max())


@pytest.mark.parametrize("decoded", [False, True])
def test_yolox_s_boxes_start_from_their_cells_and_suppress_all_classes(decoded):
    rows = np.zeros((1, CELLS, 85))
    for anchor, cell, stride, kind, score in (96 + 7, (1, 1), 16, 16, 0.75), (2 * 12 + 3, (3, 2), 8, 0, 0.5):
        relative = [*(np.array([32, 24]) / stride - cell), *np.log(np.array([32, 16]) / stride)]
        rows[0, anchor, [0, 1, 2, 3, 4, 5 + kind]] = [*([32, 24, 32, 16] if decoded else relative), 0.875, score]
    answer = as_json(*giving(rows), "--fit", "pad")
    assert listed(answer) == [("dog", 0.875 * 0.75, [160, 160, 480, 320])]
    assert "values 0 to 255" in answer["notes"][0] and "--bgr does as YOLOX" in answer["notes"][0]
    assert "COCO" in answer["notes"][1]


def test_the_limits_are_the_user_s():
    arguments = giving(columns(table()), facts={})
    assert [len(as_json(*arguments, "--iou", limit)["detections"]) for limit in (0, 0.9, 1)] == [3, 4, 4]
    assert len(as_json(*arguments, "--iou", 32 / 36)["detections"]) == 4  # a box goes only above the limit
    assert len(as_json(*arguments, "--threshold", 0.1)["detections"]) == 4
    done = run(*arguments, "--threshold", 0.9, "--output", "result.png")
    assert "No score reaches 0.9" in done.stdout and "best score is 0.88" in done.stderr
    assert "from 0 to 1" in run(*arguments, "--iou", 2, status=2).stderr
    assert "needs" in run(*arguments, "--task", "classify", status=2).stderr
    assert "--iou is for" in run(*giving(final(True)), "--iou", 0.5, status=2).stderr
    Path("few").write_text("a\nb")
    assert "2 labels, but" in run(*giving(columns(table())), "--labels", "few", status=2).stderr


def test_a_box_without_area_or_with_nan_takes_no_other_s_place():
    rows = table()
    rows[0, 5, [0, 1, 4]], rows[0, 6, [2, 4]] = (0.5, 0.5, 0.9375), (np.nan, 0.96875)
    assert listed(as_json(*giving(columns(rows), facts={}))) == [("cat", 0.9375, [480, 160, 480, 160]), *FOUND]


def test_the_model_s_own_outputs_stay_within_reach():
    arguments = giving(output := np.float32(columns(table())), facts={})
    write_video("clip.mp4", [np.zeros((32, 48, 3), np.uint8)] * 2)
    assert as_json(*arguments, "--task", "raw")["task"] == "raw" and np.array_equal(received(*arguments), [output])
    assert np.array_equal(received(arguments[0], "clip.mp4")[-1], [output] * 2)
    assert np.array_equal([*tflrun.Predictor(arguments[0])({"x": np.zeros((1, 64, 96, 3))}).values()], [output])


def posed(rows, scale):
    """The scene with one class and 17 keypoints: the nose at (24, 16) of the input, and the rest beyond it."""
    points = np.tile([*(np.array([100, -4]) / scale), 0.125], 17)
    points[:3] = *(np.array([24, 16]) / scale), 0.75
    return np.concatenate([rows, np.broadcast_to(points, (*rows.shape[:2], 51))], axis=2)


@pytest.mark.parametrize("scale", [1, SIZE])
@pytest.mark.parametrize("end2end", [False, True])
def test_keypoints_come_with_their_boxes(scale, end2end):
    output = posed(final(True), scale) if end2end else columns(posed(table(), scale))
    arguments = giving(output, facts={"task": "pose", "kpt_shape": [17, 3], "end2end": end2end})
    answer = as_json(*arguments)
    assert (answer["task"], listed(answer), listed({"detections": answer["poses"]})) == ("pose", FOUND, FOUND)
    assert answer["poses"][0]["keypoints"][0] == {"index": 0, "label": "nose", "x": 240, "y": 80, "score": 0.75}
    assert [answer["poses"][0]["keypoints"][1][key] for key in "xy"] == [960, 0]
    assert "poses" not in as_json(*arguments, "--task", "detect")


def test_without_metadata_keypoints_are_asked_for_unless_the_graph_shows_them():
    rows = columns(posed(table()[..., [0, 1, 2, 3, 5]], SIZE))
    answer = as_json(*giving(rows))
    assert answer["task"] == "raw" and "--task pose or --task detect" in answer["notes"][-1]
    asked = as_json(*giving(rows), "--task", "pose")["poses"]
    assert [(x["label"], x["box"], x["keypoints"][0]["x"]) for x in asked] == [("person", FOUND[0][2], 240)]
    b, scores = Builder(), rows[:, 4:5].clip(1e-6)
    b.input(PICTURE)
    sigmoid = b.op("LOGISTIC", [const(np.log(scores / (1 - scores)), "float32")], Tensor(shape=scores.shape))
    parts = [const(rows[:, :4], "float32"), sigmoid, const(rows[:, 5:], "float32")]
    Path("graph.tflite").write_bytes(b.finish(b.op("CONCATENATION", parts, Tensor(shape=rows.shape), axis=1)))
    assert as_json("graph.tflite", "grey.png")["poses"][0]["keypoints"] == asked[0]["keypoints"]


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_mask_is_its_prototypes_sum_within_its_box(channels_first):
    rows, maps = table(extras=2), np.ones((1, 16, 24, 2))
    maps[0, :, :, 0] = np.arange(24) - 7.5  # above 0 to the right of x = 32 in the input
    rows[0, [4, 2, 1], 7:] = (1, 0), (0, -1), (0, 1)
    arguments = giving(maps.transpose(0, 3, 1, 2) if channels_first else maps, columns(rows), facts={"task": "segment"})
    answer, expected = as_json(*arguments), np.zeros((2, 320, 960), bool)
    expected[0, 40:200, 320:480] = expected[1, 160:280, 640:] = True
    assert (answer["task"], listed(answer)) == ("segment", [FOUND[0], FOUND[2]])  # the hen's is empty
    assert np.array_equal([masks.decoded(x["mask"]) for x in answer["detections"]], expected)
    assert answer["detections"][0]["mask"]["counts"][:3] == [320 * 320 + 40, 160, 160]
    assert [(x["label"], x["pixels"]) for x in answer["segments"]] == [("cat", 38_400), ("dog", 25_600)]
    run(*arguments, "--output", "result.png")
    drawn = np.asarray(Image.open("result.png"))
    assert np.allclose(drawn[120, [240, 400]], [[128] * 3, 0.45 * 128 + 0.55 * np.array(colour(1))], atol=1)


@pytest.mark.parametrize(
    ("facts", "said"),
    [({"task": "obb"}, "does not decode rotated boxes"), ({"task": "pose", "kpt_shape": [3, 9]}, "damaged")],
)
def test_what_is_not_decoded_says_why(facts, said, caplog):
    assert said in run(*giving(columns(table(extras=1)), facts=facts)).stderr + caplog.text


def test_a_classifier_takes_its_names_from_ultralytics_metadata():
    answer = as_json(*giving([[0.25, 0.625, 0.125]], facts={"task": "classify"}))
    assert answer["outputs"][0]["top"][0]["label"] == "dog"


def faces():
    """Two anchors that see one face, with scores of 0.9 and 0.6, and one below the threshold."""
    boxes, logits = np.zeros((1, 896, 16)), np.full((1, 896, 1), -100.0)
    boxes[0, [2 * (16 * 3 + 5), 512 + 6 * (8 * 1 + 2), 0], :8] = [
        [0, 0, 40, 40, -10, 0, 10, 0],  # from (44, 28)
        [9, 4, 40, 40, -1, 4, 19, 4],  # from (40, 24)
        [40, 24, 40, 40, 0, 0, 0, 0],
    ]
    logits[0, [2 * (16 * 3 + 5), 512 + 6 * (8 * 1 + 2), 0], 0] = np.log([9, 1.5, 0.9])
    return giving(logits, boxes, picture=Tensor(shape=(1, 128, 128, 3)))


def test_mediapipe_s_boxes_are_the_weighted_means_of_those_that_they_suppress():
    answer = as_json(*faces())
    assert listed(answer) == [("face", 0.9, [26 * 7.5, 8 * 2.5, 66 * 7.5, 48 * 2.5])]
    eye = answer["detections"][0]["keypoints"][0]
    assert (eye["label"], eye["x"], eye["y"]) == ("right eye", pytest.approx(36 * 7.5), pytest.approx(70))
    assert "values -1 to 1" in answer["notes"][0]


def mesh(presence=3.0):
    points = np.tile([96.0, 96, 0], (468, 1))
    points[1] = 144, 48, 19.2
    picture = Tensor(shape=(1, 192, 192, 3))
    return giving(points.reshape(1, 1, 1, -1), [[presence]], picture=picture, path="mesh.tflite")


def test_a_landmark_model_alone_takes_the_whole_picture():
    (pose,) = as_json(*mesh())["poses"]
    assert (pose["label"], pose["score"], len(pose["keypoints"])) == ("face", pytest.approx(0.95257, 1e-4), 468)
    assert [pose["keypoints"][1][key] for key in "xyz"] == pytest.approx([720, 80, 96])
    absent = as_json(*mesh(-3.0))
    assert absent["poses"] == [] and "--landmarks" in absent["notes"][-1]


def test_landmarks_are_found_in_each_detection_s_region():
    second, (detector, picture) = mesh()[0], faces()
    (pose,) = (answer := as_json(detector, picture, "--landmarks", second))["poses"]
    # The region is 1.5 times the box's longer side, 300, around (345, 70).
    assert [pose["keypoints"][1][key] for key in "xyz"] == pytest.approx([345 + 112.5, 70 - 112.5, 45], abs=0.01)
    assert (answer["task"], pose["detection"], len(answer["detections"])) == ("pose", 0, 1)
    predictor = pickle.loads(pickle.dumps(tflrun.Predictor(detector, landmarks=second, batch_size=2)))
    assert [x["poses"] for x in predictor.predict_many([Image.open(picture)] * 3)] == [[pose]] * 3
    assert json.loads(predictor({"path": [picture]})["result"][0])["poses"] == [pose]
    assert predictor.digest != tflrun.Predictor(detector).digest
    assert "none of MediaPipe's" in run(detector, picture, "--landmarks", detector, status=2).stderr
    assert "goes with" in run(second, picture, "--landmarks", second, status=2).stderr


def test_a_turned_region_is_cut_out_upright():
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8, 1)
    viewport = pictures.Viewport((8, 8), (2, 2, 6, 6), np.pi / 2)
    assert np.array_equal(pictures.warped(pixels, viewport, (4, 4)), np.rot90(pixels[2:6, 3:7]))


@pytest.mark.parametrize("source", [(131, 57), (30, 47), (192, 128)])
def test_a_letterbox_has_opencv_s_pixels(source):
    pixels, ratio = (
        np.random.default_rng(0).integers(0, 256, (*source[::-1], 3), np.uint8),
        min(np.divide(SIZE, source)),
    )
    for letterbox, rounded, share in (Letterbox.CENTRED, round, 0.5), (Letterbox.TOP_LEFT, int, 0):
        inner = [rounded(length * ratio) for length in source]
        margins = [(int(gap * share), gap - int(gap * share)) for gap in np.subtract(SIZE, inner)[::-1]]
        expected = np.pad(cv2.resize(pixels, inner), [*margins, (0, 0)], constant_values=114)
        assert np.array_equal(pictures.fit(Image.fromarray(pixels), SIZE, 3, "pad", letterbox)[0], expected)


def test_bgr_reverses_the_colours_before_the_mean():
    model = echo(Tensor(shape=(1, 2, 2, 3)))
    assert received(model, "green.png", "--bgr", "--mean", "1,2,3", "--std", 1)[0][0, 0, 0].tolist() == [29, 238, 7]


def test_opencl_letterboxes_frames_to_the_host_s_bits(device):
    spec = tflrun.load(giving([0.0], picture=Tensor(shape=(1, 3, 16, 24)))[0]).inputs[0]
    pixels = Pixels(spec, None, None, True, Conventions("", 0, 255, Letterbox.CENTRED))
    assert DeviceFit(device, pixels, "pad", 1)._proven((37, 29, 3), 0)


def test_opencl_suppresses_a_batch_as_a_plain_loop_does_and_reads_back_only_what_is_kept(device):
    b, random = Builder(), np.random.default_rng(0)
    flat = b.op("RESHAPE", [b.input(PICTURE), const([-1])], Tensor(shape=(64 * 96 * 3,)))
    head = b.op("SLICE", [flat, const([0]), const([7 * CELLS])], Tensor(shape=(7 * CELLS,)))
    content = b.finish(b.op("RESHAPE", [head, const([1, 7, CELLS])], Tensor(shape=(1, 7, CELLS))))
    frames = random.uniform(0.2, 0.8, (3, 64, 96, 3)).astype(np.float32)
    reader = Reader(tflrun.load(content), threshold=0.6, iou=0.4)
    outputs = reader.with_tail(tflrun.load(content, device=device, batch_size=3)).run([frames])
    assert [x.shape for x in outputs] == [(3, CELLS, 6), (3, 4)]
    for frame, *arrays in zip(frames, *outputs):
        rows, kept = frame.ravel()[: 7 * CELLS].reshape(7, CELLS).T, []
        for row in sorted((row for row in rows if row[4:].max() > 0.6), key=lambda row: -row[4:].max()):
            if all(x[4:].argmax() != row[4:].argmax() or overlap(x, row) <= 0.4 for x in kept):
                kept.append(row)
        found = [(x["index"], x["score"]) for x in reader(arrays).result["detections"]]
        assert found == [(row[4:].argmax(), row[4:].max()) for row in kept] and 10 < len(kept) < 60


def overlap(a, b):
    ends, starts = np.minimum(*(x[:2] + x[2:4] / 2 for x in (a, b))), np.maximum(*(x[:2] - x[2:4] / 2 for x in (a, b)))
    common = (ends - starts).clip(0).prod()
    return common / (a[2:4].prod() + b[2:4].prod() - common)


def test_the_public_detectors_give_their_makers_answers(public):
    """The figures are those of YOLOX's ONNX demo and of MediaPipe 0.10.14's `solutions`, on the same files."""

    def answer(model, picture, *options):
        return as_json(next(public.glob(f"*/{model}*")), public / "inputs" / picture, "--fit", "pad", *options)

    found = answer("yolox", "grace_hopper.bmp", "--bgr")["detections"]
    assert [x["label"] for x in found] == ["person", "tie"]
    assert np.allclose(
        [[*x["box"], x["score"]] for x in found],
        [[12.1, 40.12, 509.05, 580.62, 0.94], [220.83, 407.59, 294.96, 531.27, 0.84]],
        atol=0.02,
    )
    (face,) = answer("face_detection_short", "grace_hopper.bmp")["detections"]
    assert np.allclose(face["box"], [171.89, 147.92, 365.92, 341.94], atol=0.2)
    (hand,) = answer("palm", "squat.bmp", "--landmarks", public / "benchmark/hand_landmark_full.tflite")["poses"]
    assert hand["label"] == "right hand"
    assert np.allclose(
        [[hand["keypoints"][i][key] for key in "xyz"] for i in (0, 8)],
        [[326.79, 250.14, -0.0], [324.02, 226.93, -5.56]],
        atol=0.4,
    )
    (body,) = answer("pose_landmark", "squat.bmp")["poses"]  # without its detector's crop, so only roughly
    assert np.allclose(
        [[body["keypoints"][i][key] for key in "xy"] for i in (0, 14, 25)],
        [[293, 207], [274, 313], [286, 401]],
        atol=12,
    )


def test_a_detector_without_an_input_is_planned_only_with_its_tail(monkeypatch):
    graphs, executor = [], Backend.executor
    monkeypatch.setattr(Backend, "executor", lambda self, *rest: graphs.append(rest[0]) or executor(self, *rest))
    assert as_json(giving(np.float32(columns(table())), facts={})[0])["task"] == "detect"
    assert len(graphs) == 1
