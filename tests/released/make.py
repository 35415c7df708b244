"""Writes this folder's fixtures. It needs the released commit first on PYTHONPATH; see README.md."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from interface import facts
from PIL import Image

import tflrun
from support import CPU, HOPPER, plan_of
from tflrun.cli import main
from tflrun.kernels import select
from tflrun.kernels.target import Capabilities
from tflrun.opencl import tuning_cache
from tools.builder import Builder, Tensor, const
from tools.metadata_writer import described, tensor

MODELS = Path(tflrun.__file__).parent.parent / "models"


def batch(model, output, *options):
    """A run that was stopped in its fourth line."""
    arguments = "batch", model, "photos", "--output", output, "--overwrite", "--device", "numpy", *options
    main(arguments, standalone_mode=False)
    lines = Path(output).read_bytes().splitlines(keepends=True)
    Path(output).write_bytes(b"".join(lines[:3]) + lines[3][:40])


def thresholded():
    """Scores the mean of each colour, and has a threshold in its metadata."""
    b = Builder()
    x = b.op("MEAN", [b.input(Tensor(shape=(1, 4, 4, 3))), const([1, 2])], Tensor(shape=(1, 3)))
    return described(b.model(x), [tensor()], [tensor(threshold=0.5)])


def layers():
    """The layers whose tilings tuning chooses among."""
    b, options = Builder(), {"stride_h": 1, "stride_w": 1, "padding": "SAME"}
    maps = Tensor("int8", (1, 32, 32, 16), 0.1)

    def weights(*shape):
        return const(np.ones(shape), "int8", scale=0.01)

    bias = const(np.zeros(16), scale=0.001)
    x = b.op("CONV_2D", [b.input(maps), weights(16, 3, 3, 16), bias], maps, **options)
    x = b.op("DEPTHWISE_CONV_2D", [x, weights(1, 3, 3, 16), bias], maps, depth_multiplier=1, **options)
    x = b.op("MAX_POOL_2D", [x], maps, filter_width=3, filter_height=3, **options)
    return b.finish(b.op("FULLY_CONNECTED", [x, weights(16, 16), bias], maps.like(shape=(1024, 16))))


def tune(models):
    """Stores the runner-up of the rules for each step, where `tflrun tune` would store the fastest."""
    planned = {}
    for name, caps in {"hopper": HOPPER, "cpu": CPU, "portable": Capabilities()}.items():
        device, planned[name] = SimpleNamespace(platform="Example", name=name, driver="1.0"), {}
        for model in models:
            plan, chosen = plan_of(Path(model).read_bytes(), caps), planned[name].setdefault(model, [])
            for step, kernel in zip(plan.program.steps, plan.kernels):
                others = (k.name for k in select.candidates(step.value, step.output, plan.target, 4))
                if other := next((other for other in others if other != kernel.name), None):
                    chosen.append(other)
                    with mock.patch("platformdirs.user_cache_path", lambda _: Path("cache")):
                        tuning_cache.store(device, {select.fingerprint(step.value, step.output, plan.target): other})
    Path("tuned.json").write_text(json.dumps(planned, indent=1) + "\n")


if __name__ == "__main__":
    os.chdir(sys.path[0])
    shutil.rmtree("cache", ignore_errors=True), Path("photos").mkdir(exist_ok=True)
    for number, colour in enumerate(("red", "lime", None, "blue", "orange")):
        path = Path(f"photos/{number}.png")
        Image.new("RGB", (8, 6), colour).save(path) if colour else path.write_bytes(b"")
    for model in "colours", "balloons", "demo":
        shutil.copyfile(MODELS / f"{model}.tflite", f"{model}.tflite")
    Path("thresholded.tflite").write_bytes(thresholded()), Path("layers.tflite").write_bytes(layers())
    Path("labels.txt").write_text("red\ngreen\nblue\n"), Path("labels.csv").write_text("blue,2\nred,0\ngreen,1\n")

    batch("colours.tflite", "results.jsonl")
    options = "--labels labels.txt --fit pad --mean 0 --std 255,255,250 --task classify --precision fast"
    batch("colours.tflite", "options.jsonl", *options.split())
    batch("balloons.tflite", "segments.jsonl", "--threshold", "0.25")
    batch("colours.tflite", "csv_labels.jsonl", "--labels", "labels.csv")
    batch("thresholded.tflite", "thresholded.jsonl")

    predictor = tflrun.Predictor("colours.tflite", labels=["red", "green", "blue"], fit="pad", batch_size=2)
    Path("predictor.pickle").write_bytes(pickle.dumps(predictor))
    Path("predicted.jsonl").write_text(
        "\n".join(predictor({"path": ["photos/0.png", "photos/3.png"]})["result"]) + "\n"
    )
    tune(["layers.tflite", "balloons.tflite", "demo.tflite"])
    Path("interface.txt").write_text("\n".join(facts()) + "\n")
