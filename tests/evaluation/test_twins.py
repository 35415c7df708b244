"""`tflrun evaluate --against`: the twins' scaling, their agreement, and the noise of their layers."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import Image

from commands import as_json, echo, in_scratch_folder, run  # noqa: F401
from tools.builder import Builder, Tensor, const
from tools.metadata_writer import described, tensor

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

RNG = np.random.default_rng(0)
COLOURS = RNG.integers(0, 256, (24, 3), np.uint8)
WEIGHTS = [RNG.uniform(-1, 1, shape) / 3 for shape in ((16, 3), (16, 16), (16, 16), (3, 16))]


@pytest.fixture(autouse=True)
def pictures(in_scratch_folder):  # noqa: F811
    for i, colour in enumerate(COLOURS):
        Path(f"data/{colour.argmax()}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), tuple(colour)).save(f"data/{colour.argmax()}/{i}.png")


def chain(name, quantised, coarse=None, weights=WEIGHTS):
    """Four dense layers on the mean colour, from -1 to 1. The weights of the `coarse` one have three levels."""
    b = Builder()

    def spec(*shape, scale=1 / 160):
        return Tensor("int8", shape, scale) if quantised else Tensor("float32", shape)

    x = b.op("MEAN", [b.input(spec(1, 4, 4, 3, scale=1 / 128)), const([1, 2])], spec(1, 3, scale=1 / 128))
    for i, w in enumerate(weights):
        step = 1 / 3 / (1 if i == coarse else 127)
        w = const(np.rint(w / step), "int8", scale=step) if quantised else const(w, "float32")
        x = b.op("FULLY_CONNECTED", [x, w, None], spec(1, w.shape[0]))
    Path(name).write_bytes(b.finish(x))
    return name


def by_litert(model, inputs):
    """Each operator's results, as real numbers."""
    interpreter = Interpreter(
        model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF, experimental_preserve_all_tensors=True
    )
    interpreter.allocate_tensors()
    details, rows = interpreter.get_tensor_details(), []
    for x in inputs:
        interpreter.set_tensor(0, np.broadcast_to(x, (1, 4, 4, 3)))
        interpreter.invoke()
        indices = (op["outputs"][0] for op in interpreter._get_ops_details())
        rows.append([interpreter.get_tensor(i)[0] * (details[i]["quantization"][0] or 1.0) for i in indices])
    return [np.array(column, float) for column in zip(*rows)]


def decibels(values, reference):
    return 10 * np.log10((reference**2).sum() / ((values - reference) ** 2).sum())


@pytest.mark.parametrize("coarse", [0, 2])
def test_the_ratios_and_the_agreement_are_litert_s_and_the_coarse_layer_loses_most(coarse):
    small, original = chain("int8.tflite", True, coarse), chain("float.tflite", False)
    ours, theirs = by_litert(small, np.int8(COLOURS - 128.0)), by_litert(original, np.float32(COLOURS / 128 - 1))
    report = as_json("evaluate", small, "data", "--against", original)
    dense = report["layers"][2:]
    assert [x["snr_db"] for x in dense] == pytest.approx([*map(decibels, ours[1:], theirs[1:])], abs=0.01)
    own = [decibels(y, x @ w.T) for x, y, w in zip(ours, ours[1:], WEIGHTS)]
    assert [x["own_snr_db"] for x in dense] == pytest.approx(own, abs=0.01)
    assert report["worst_layer"] == dense[coarse] and dense[coarse]["index"] == coarse + 1
    best = [scores[-1].argmax(axis=1) for scores in (ours, theirs)]
    assert report["agreement"] == np.mean(best[0] == best[1])
    assert [report["accuracy"], report["against"]["accuracy"]] == [np.mean(x == COLOURS.argmax(axis=1)) for x in best]

    swapped = run("evaluate", original, "data", "--against", small, "--output", "report.png").stdout
    assert f"Loses most: FULLY_CONNECTED #{coarse + 1} " in swapped and f"against {original}" in swapped
    chart = np.asarray(Image.open("report.png"))[-280:]
    red = np.nonzero((chart == (200, 55, 35)).all(axis=-1).any(axis=0))[0]
    assert int((red.mean() - 70) / (chart.shape[1] - 94) * 6) == coarse + 2  # of six bars


def test_layers_are_paired_across_another_order_other_names_conversions_and_a_fused_activation():
    def twin(name, order, quantised):
        b, spec = Builder(), Tensor("float32", (1, 16))
        x, branches = b.op("MEAN", [b.input(Tensor("float32", (1, 4, 4, 3))), const([1, 2])], Tensor(shape=(1, 3))), {}
        for place, i in enumerate(order):
            inputs = [x, const(WEIGHTS[1][:, 3 * i : 3 * i + 3], "float32"), None]
            named = Tensor("float32", (1, 16), name=f"dense{place}")
            if quantised:
                y = b.op("FULLY_CONNECTED", inputs, named, fused_activation_function="RELU")
                branches[i] = b.op("DEQUANTIZE", [b.op("QUANTIZE", [y], Tensor("int8", (1, 16), 0.005 * 4**i))], spec)
            else:
                branches[i] = b.op("RELU", [b.op("FULLY_CONNECTED", inputs, named)], spec)
        Path(name).write_bytes(b.finish(b.op("SUB", [branches[0], branches[1]], spec)))
        return name

    twins = twin("small.tflite", (1, 0), True), twin("float.tflite", (0, 1), False)
    report = as_json("evaluate", twins[0], "data/0", "--against", twins[1])
    ratios = {x["name"]: x["snr_db"] for x in report["layers"] if x["operator"] == "FULLY_CONNECTED"}
    assert 20 < ratios["dense0"] < ratios["dense1"] - 6 < 50
    assert (report["worst_layer"]["name"], report["layers"][-1]["own_snr_db"]) == ("dense0", 120)


def seen(first, second, *options):
    """The report for two models that give back their input: each a tensor, or one with its metadata."""
    for name, (spec, *metadata) in ("a.tflite", first), ("b.tflite", second):
        b = Builder()
        model = b.model(b.op("RESHAPE", [b.input(spec), const(spec.shape)], spec))
        Path(name).write_bytes(described(model, metadata or [tensor()], [tensor()]))
    return as_json("evaluate", "a.tflite", "data/0", "--against", "b.tflite", *options)


SHAPE = (1, 4, 4, 3)
FLOAT, BYTES = Tensor("float32", SHAPE), Tensor("int8", SHAPE, 1.0, -128)


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ([FLOAT], [BYTES], ()),
        ([Tensor("uint8", SHAPE, 1 / 128, 128)], [FLOAT], ()),
        ([FLOAT], [Tensor("int16", SHAPE, 1 / 4096), tensor("", 100, 50)], ()),
        ([FLOAT], [Tensor("int8", SHAPE, 0.02, -20)], ("--mean", 110, "--std", 55)),
    ],
)
def test_twins_get_the_same_real_values(first, second, options):
    report = seen(first, second, *options)
    assert report["layers"][0]["snr_db"] > 40 and not report["warnings"]


def test_a_twin_can_have_a_scaling_of_its_own():
    given = "--mean", 127.5, "--std", 127.5
    report = seen([FLOAT], [BYTES], *given)
    assert "b.tflite: pictures are stretched to the input, RGB, values -128 to 127" in "".join(report["notes"])
    assert "different inputs" in report["warnings"][0]
    assert seen([FLOAT], [FLOAT], *given)["worst_layer"] is None
    halved = seen([FLOAT], [FLOAT], *given, "--against-mean", 127.5, "--against-std", 255)
    assert halved["layers"][0]["snr_db"] == pytest.approx(0, abs=0.01)


def test_twins_share_arrays_of_floats_and_agree_across_a_background_class():
    for name, row in ("cat", [0.9, 0.1]), ("dog", [0.2, 0.8]), ("dog/deeper", [0.501, 0.502]):
        Path("arrays", name).mkdir(parents=True)
        np.save(f"arrays/{name}/0.npy", np.float32(row))
    b = Builder()
    padded = b.op("PAD", [b.input(Tensor("int8", (1, 2), 0.01)), const([[0, 0], [1, 0]])], Tensor("int8", (1, 3), 0.01))
    files = {"labels.txt": "background\ncat\ndog"}
    Path("int8.tflite").write_bytes(described(b.model(padded), [tensor()], [tensor(labels="labels.txt")], files))
    report = as_json("evaluate", echo(Tensor("float32", (1, 2))), "arrays", "--against", "int8.tflite")
    assert (report["accuracy"], report["against"]["accuracy"], report["agreement"]) == (1, 2 / 3, 2 / 3)


def test_models_that_were_trained_apart_get_a_warning():
    other = chain("other.tflite", True, weights=[w[::-1] for w in WEIGHTS])
    report = as_json("evaluate", other, "data", "--against", chain("float.tflite", False))
    assert "trained apart" in report["warnings"][-1]
