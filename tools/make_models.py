"""Write the small models in models/: `python -m tools.make_models`."""

from pathlib import Path

import numpy as np
from flatbuffers import flexbuffers

from tools.builder import Builder, Tensor, const
from tools.metadata_writer import described, tensor

FOLDER = Path(__file__).parent.parent / "models"


def demo():
    """All five headline operators: a picture is enlarged, blurred with a dilated filter, and split by colour."""
    b = Builder()
    x = b.input(Tensor(shape=(1, 32, 32, 3), name="picture"))
    x = b.op("RESIZE_BILINEAR", [x, const([64, 64])], Tensor(shape=(1, 64, 64, 3)), half_pixel_centers=True)
    x = b.op("SPACE_TO_BATCH_ND", [x, const([2, 2]), const([[2, 2], [2, 2]])], Tensor(shape=(4, 34, 34, 3)))
    blur = const(np.outer([1, 2, 1], [1, 2, 1]).reshape(1, 3, 3, 1).repeat(3, axis=3) / 16, "float32")
    options = {"stride_h": 1, "stride_w": 1, "padding": "VALID", "depth_multiplier": 1}
    x = b.op("DEPTHWISE_CONV_2D", [x, blur, const([0, 0, 0], "float32")], Tensor(shape=(4, 32, 32, 3)), **options)
    x = b.op("BATCH_TO_SPACE_ND", [x, const([2, 2]), const([[0, 0], [0, 0]])], Tensor(shape=(1, 64, 64, 3)))
    planes = [Tensor(shape=(1, 64, 64, 1), name=name) for name in ("red", "green", "blue")]
    red, green, blue = b.op("SPLIT", [const(3), x], planes, num_splits=3)
    preview = b.op("RESIZE_NEAREST_NEIGHBOR", [x, const([16, 16])], Tensor(shape=(1, 16, 16, 3), name="preview"))
    return b.finish([red, green, blue, preview])


def colours():
    """An int8 classifier that tells whether a picture is mostly red, green or blue."""
    b = Builder()
    x = b.input(Tensor("int8", (1, 16, 16, 3), 1 / 255, -128, name="picture"))
    x = b.op("MEAN", [x, const([1, 2])], b.specs[x].like(shape=(1, 3)))
    weights = const(np.eye(3, dtype=int) * 150 - 50, "int8", scale=0.04)
    x = b.op("FULLY_CONNECTED", [x, weights, None], Tensor("int8", (1, 3), 0.04))
    return b.finish(b.op("SOFTMAX", [x], Tensor("int8", (1, 3), 1 / 256, -128, name="scores"), beta=1.0))


def balloons():
    """Segments a picture by colour: what is red or yellow is a balloon, green a hill, and white a cloud."""
    b = Builder()
    x = b.input(Tensor(shape=(1, 192, 256, 3), name="picture"))
    rows = [[0, 0, 0], [2, 0, -2], [-1, 2, -1.5], [2, 0, 2]]
    weights = const(np.reshape(rows, (4, 1, 1, 3)).repeat(3, axis=1).repeat(3, axis=2) / 9, "float32")
    options = {"stride_h": 1, "stride_w": 1, "padding": "SAME"}
    x = b.op(
        "CONV_2D", [x, weights, const([0, -0.7, -0.5, -3.2], "float32")], Tensor(shape=(1, 192, 256, 4)), **options
    )
    scores = Tensor(shape=(1, 384, 512, 4), name="scores")
    x = b.op("RESIZE_BILINEAR", [x, const([384, 512])], scores, half_pixel_centers=True)
    files = {"labels.txt": "background\nballoon\nhill\ncloud\n"}
    return described(
        b.model(x), [tensor("picture", 127.5, 127.5)], [tensor("scores", labels="labels.txt")], files, "Balloons"
    )


def totals():
    """A signature that takes any number of rows, and a state that adds them up over the invocations."""
    b, row, identity = Builder(), Tensor(shape=(1, 3)), const(np.eye(3), "float32")
    rows = b.input(Tensor(shape=(1, 3), signature=(-1, 3), name="rows"))
    state = b.tensor(Tensor(shape=(1, 3), variable=True, name="state"))
    x = b.op("SUM", [rows, const([0])], row, keep_dims=True)
    total = b.op("RNN", [x, identity, identity, const([0, 0, 0], "float32"), state], Tensor(shape=(1, 3), name="total"))
    b.signature("add", {"rows": rows}, {"total": total})
    return b.finish(total)


def shrink():
    """One custom operator, which its user has to define."""
    b, options = Builder(), bytes(flexbuffers.Dumps({"threshold": 1.0}))
    return b.finish(b.op("Shrink", [b.input(Tensor(shape=(4,), name="x"))], Tensor(shape=(4,), name="y"), options))


MODELS = {f"{make.__name__}.tflite": make for make in (demo, colours, balloons, totals, shrink)}

if __name__ == "__main__":
    for name, make in MODELS.items():
        (FOLDER / name).write_bytes(make())
