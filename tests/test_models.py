"""Public models."""

import numpy as np
import pytest
from PIL import Image

import tflrun
from support import CPU, HOPPER, exhaustive, ours, plan_of
from tflrun.cli.feed import Request

PICTURES = {
    "deeplabv3_mnv2_pascal_quant": "bird_segmentation",
    "face_detection_short_range": "grace_hopper",
    "hand_landmark_full": "grace_hopper",
    "mobilenet_v2_1.0_224_quant": "cat",
    "movenet_single_pose_lightning_ptq": "squat",
    "palm_detection_full": "squat",
    "pose_landmark_full": "squat",
    "selfie_segmentation": "grace_hopper",
    "traffic_model": "traffic_0001",
    "vww_96_int8": "grace_hopper",
}


def load(public, name, picture):
    path = public / "benchmark" / f"{name}.tflite"
    request = Request(path, [str(public / "inputs" / f"{picture}.bmp")], device="numpy")
    return path.read_bytes(), request.read()[1]


def matches(public, name, device, noise):
    content, feed = load(public, name, PICTURES[name])
    report = tflrun.check(content, None if noise else feed, device=device)
    assert report.passed, report
    assert report.resolver == ("AUTO" if name == "selfie_segmentation" else "BUILTIN_REF")


@pytest.mark.parametrize("noise", [False, exhaustive(True)])
@pytest.mark.parametrize("name", PICTURES)
def test_matches_litert_on_opencl(name, noise, device, public):
    matches(public, name, device, noise)


@pytest.mark.parametrize("noise", [exhaustive(False), True])
@pytest.mark.parametrize("name", [name if name.startswith(("face", "vww")) else exhaustive(name) for name in PICTURES])
def test_matches_litert_on_numpy(name, noise, public):
    matches(public, name, "numpy", noise)


@pytest.mark.parametrize(("picture", "label", "score"), [("cat", 286, 205), ("grace_hopper", 653, 239)])
def test_known_classes(picture, label, score, backend, public):
    (scores,) = ours(*load(public, "mobilenet_v2_1.0_224_quant", picture), backend)
    assert (scores.argmax(), scores.max()) == (label, score)


def test_known_segmentation(backend, public):
    (classes,) = ours(*load(public, "deeplabv3_mnv2_pascal_quant", "bird_segmentation"), backend)
    assert dict(zip(*np.unique(classes, return_counts=True))) == {0: 513 * 513 - 55977, 3: 55977}
    published = np.asarray(Image.open(public / "inputs/bird_segmentation_mask.bmp"))
    assert (classes[0] == published).mean() == pytest.approx(0.978, abs=0.001)


@pytest.mark.parametrize("caps", [HOPPER, CPU], ids=["hopper", "cpu"])
@pytest.mark.parametrize("name", PICTURES)
def test_activation_memory_is_near_the_least(name, caps, public):
    plan = plan_of((public / "benchmark" / f"{name}.tflite").read_bytes(), caps)
    assert plan.layout.peak_bytes <= sum(plan.layout.sizes) <= 1.2 * plan.layout.peak_bytes
    assert plan.persistent


def test_an_unknown_custom_operator_is_named(public):
    interpreter = tflrun.Interpreter(public / "coverage/model_invoking_error.tflite", device="numpy")
    with pytest.raises(tflrun.UnsupportedError, match="fake-op-double"):
        interpreter.allocate_tensors()


FURTHER = [
    "conv0",
    "dtln_noise_suppression",
    exhaustive("face_detection_full_range_sparse"),
    "keras_lstm_mnist_ptq",
    "keyword_scrambled",
    "kws_ref_model_float32",
    "l2_norm_composite",
    "multi_signature_model",
    exhaustive("nmp"),
    "pretrainedResnet",
    "simple_add_dynamic_shape",
    "split_concat",
    "static_w8_a16_quantized_q_einsum",
    "torchaudio_conformer",
    "trained_lstm",
]


@pytest.mark.parametrize("name", FURTHER)
def test_further_models_match_litert(name, backend, public):
    report = tflrun.check(public / "coverage" / f"{name}.tflite", device=backend)
    assert report.passed and not report.drift, report
