import numpy as np
import pytest

import tflrun
from commands import BALLOONS, COLOURS, DEMO, as_json, in_scratch_folder, received, run  # noqa: F401
from support import oracle
from tools.builder import Builder, Tensor

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def arithmetic():
    b, spec = Builder(), Tensor(shape=(1, 2), signature=(-1, 2))
    y, x = b.input(spec.like(shape=(1, 2), name="main_y:0")), b.input(spec)
    difference = b.op("SUB", [x, y], spec)
    b.signature("subtract", {"x": x, "y": y}, {"difference": difference})
    graph = b.subgraph([spec], lambda x: [b.op("NEG", [x], spec), b.op("SQUARE", [x], spec)])
    b.signature("both", {"self": 0}, {"negative": 1, "square": 2}, graph)
    return b.finish(difference)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_model_is_a_function(backend):
    x = np.random.default_rng(0).random((1, 32, 32, 3), np.float32)
    with tflrun.load(DEMO, device=backend) as model:
        for value in x, x[0], x.astype(float), x.tolist(), memoryview(x), OnlyDLPack(x), np.asfortranarray(x):
            results = model(value)
            assert list(results) == ["red", "green", "blue", "preview"]
            assert np.array_equal(results["red"], model(picture=x)["red"])
        assert np.allclose(results["preview"], oracle(DEMO.read_bytes(), [x])[3], atol=1e-6)
    with pytest.raises(tflrun.StateError, match="closed"):
        model(x)


def test_names_signatures_and_resizing():
    main, both = tflrun.load(arithmetic()), tflrun.load(arithmetic(), signature="both")
    assert main.signatures == ["subtract", "both"] and [tensor.name for tensor in main.inputs] == ["y", "x"]
    assert main(x=[[5, 7], [1, 1]], y=[1, 2]).tolist() == [[4, 5], [0, -1]]
    assert main(x=[5, 7], **{"main_y:0": [1, 2]}).tolist() == [[4, 5]]
    assert tflrun.load(arithmetic(), "subtract")([5, 7], [1, 2]).tolist() == [[4, 5]]
    assert {name: x.tolist() for name, x in both(self=[[2, 3]] * 2).items()} == {
        "negative": [[-2, -3]] * 2,
        "square": [[4, 9]] * 2,
    }


@pytest.mark.parametrize("signature", [None, "subtract"])
def test_a_batch_may_be_short(signature, backend):
    x, model = np.arange(8.0).reshape(4, 2), tflrun.load(arithmetic(), signature, batch_size=3, device=backend)
    for rows in x[:3], x[2:], x[3], x[1:]:
        assert np.array_equal(model(x=rows, y=-rows), 2 * np.atleast_2d(rows))
    for first, second in (x, x), (x[:0], x[:0]), (x[:3], x[:2]):
        with pytest.raises(tflrun.InputError, match="1 to 3 samples"):
            model(first, second)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 2)])
def test_a_short_batch_of_any_rank_is_filled_with_valid_samples(shape):
    b, spec = Builder(), Tensor("int32", shape)
    model = tflrun.load(b.finish(b.op("DIV", [b.input(spec), b.input(spec)], spec)), batch_size=8)
    x = np.arange(1, 1 + 5 * np.prod(shape, dtype=int)).reshape(5, *model.inputs[0].shape[1:])
    assert np.array_equal(model(x * x, x), x)


def test_a_signature_on_the_command_line(tmp_path):
    (tmp_path / "m.tflite").write_bytes(arithmetic()), np.save("x.npy", [2.0, 3.0])
    outputs = as_json("m.tflite", "self=x.npy", "--signature", "both")["outputs"]
    assert {output["name"]: output["values"] for output in outputs} == {"negative": [-2, -3], "square": [4, 9]}
    assert (
        "subtract, both" in run("m.tflite").stderr and "'both'" in run("m.tflite", "--signature", "x", status=2).stderr
    )
    facts = as_json("inspect", "m.tflite", "--signature", "both")
    assert [op["name"] for op in facts["operators"]] == ["NEG", "SQUARE"]
    assert "Signature both: self -> negative, square" in run("inspect", "m.tflite").stdout
    assert as_json("bench", "m.tflite", "self=x.npy", "--signature", "both", "--runs", 1)["latency_us"] > 0


@pytest.mark.parametrize(
    ("ordered", "named", "reason"),
    [
        ([], {}, "picture"),
        ([0, 0], {}, "2 were given"),
        ([], {"image": 0}, "no input 'image'"),
        ([0], {"picture": 0}, "twice"),
        ([np.zeros((16, 16, 3))], {}, "float64"),
        ([np.full((16, 16, 3), 200, np.uint8)], {}, "uint8"),
        ([np.zeros((20, 16, 3), np.int8)], {}, r"int8\[20, 16, 3\].*int8\[1, 16, 16, 3\]"),
        ([[[1], [1, 2]]], {}, "cannot view"),
        (["photo.jpg"], {}, "int8"),
    ],
)
def test_a_bad_call_leaves_the_model_usable(ordered, named, reason):
    model = tflrun.load(COLOURS)
    with pytest.raises(tflrun.InputError, match=reason):
        model(*ordered, **named)
    assert model(np.full((16, 16, 3), [-128, -128, 127])).argmax() == 2


def test_run_resizes_any_axis():
    wider = np.ones((1, 3), np.float32)
    assert tflrun.load(arithmetic()).run([wider, 3 * wider])[0].tolist() == [[2, 2, 2]]


def test_labels_and_metadata(public):
    own, plain = tflrun.load(BALLOONS), tflrun.load(COLOURS)
    assert own.labels == ["background", "balloon", "hill", "cloud"] and own.metadata["name"] == "Balloons"
    assert plain.labels is None and plain.metadata == {} and plain.files == {}
    model = tflrun.load(public / "benchmark/mobilenet_v2_1.0_224_quant.tflite")
    assert len(model.labels) == 1001 and model.labels[286] == "Egyptian cat"
    assert {"content": "image", "mean": [127.5], "std": [127.5]}.items() <= model.metadata["inputs"][0].items()
