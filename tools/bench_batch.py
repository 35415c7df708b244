"""`tflrun batch` beside the usual loop of Pillow and LiteRT, on the same JPEGs in one run.

python -m tools.bench_batch FOLDER/benchmark/mobilenet_v2_1.0_224_quant.tflite FOLDER/inputs/cat.bmp --device gpu
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
from PIL import Image

import tflrun
from tflrun.bulk import pool
from tflrun.tasks.feeding import Feeder

SIZE = 640, 480
USUAL = """
import json, os, sys, time
import numpy as np
from PIL import Image
from ai_edge_litert.interpreter import Interpreter

model, folder, output, threads = sys.argv[1:]
interpreter = Interpreter(model, num_threads=int(threads))
interpreter.allocate_tensors()
source, result, decoding = interpreter.get_input_details()[0], interpreter.get_output_details()[0], 0
with open(output, "w") as file:
    for name in sorted(os.listdir(folder)):
        start = time.perf_counter()
        picture = Image.open(os.path.join(folder, name)).convert("RGB")
        pixels = np.asarray(picture.resize(source["shape"][2:0:-1].tolist(), Image.Resampling.BILINEAR))
        decoding += time.perf_counter() - start
        interpreter.set_tensor(source["index"], pixels[None])
        interpreter.invoke()
        top = np.argsort(255 - interpreter.get_tensor(result["index"])[0], kind="stable")[:5]
        file.write(json.dumps({"input": name, "top": top.tolist()}) + "\\n")
print(decoding)
"""


def write_pictures(sources, folder, count):
    """Crops of the photos with a camera's grain, so that no two files are equal and none is cheap to decode."""
    photos = [Image.open(source).convert("RGB") for source in sources]
    grain = np.random.default_rng(0).normal(0, 4, (SIZE[1], SIZE[0], 3)).astype(np.int16)

    def write(number):
        photo, cuts = photos[number % len(photos)], np.random.default_rng(number).uniform(0, 0.2, 4)
        box = np.array([*cuts[:2], *1 - cuts[2:]]) * (photo.size * 2)
        pixels = np.asarray(photo.resize(SIZE, Image.Resampling.BICUBIC, tuple(box))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number:06}.jpg", quality=90)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, range(count)))


def timed(*arguments):
    """Seconds from the start of a Python process to its end, and what it printed."""
    start = time.perf_counter()
    printed = subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - start, printed


def decoding_alone(model, folder, count):
    feeder, start = Feeder(tflrun.load(model, device="numpy").inputs), time.perf_counter()
    with pool.decoding(feeder, folder, (path.name for path in sorted(folder.iterdir())), count) as samples:
        for _ in samples:
            pass
    return time.perf_counter() - start


@click.command()
@click.argument("model", type=click.Path(exists=True))
@click.argument("photos", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--count", default=10_000, show_default=True)
@click.option("--threads", default=16, show_default=True, help="LiteRT's.")
@click.option("--device", default="auto")
def main(model, photos, count, threads, device):
    """MODEL is a uint8 classifier. tflrun runs twice: its first run may have to fill the driver's cache of kernels."""
    with TemporaryDirectory() as scratch:
        folder, ours, theirs = (Path(scratch, name) for name in ("pictures", "ours.jsonl", "theirs.jsonl"))
        folder.mkdir()
        write_pictures(photos, folder, count)
        command = "-m", "tflrun", "batch", model, folder, "--output", ours, "--overwrite", "--device", device
        (first, _), (second, _) = timed(*command), timed(*command)
        click.echo(f"tflrun took {first:.1f} s and {second:.1f} s; the usual loop takes minutes.", err=True)
        usual, printed = timed("-c", USUAL, model, folder, theirs, threads)
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        decoding = decoding_alone(model, folder, count)
        with ours.open() as a, theirs.open() as b:
            pairs = zip(map(json.loads, a), map(json.loads, b), strict=True)
            agreeing = sum(x["outputs"][0]["top"][0]["index"] == y["top"][0] for x, y in pairs)
        figures = {
            "device": tflrun.load(model, device=device).interpreter.device_name,
            "cores": pool.cores(),
            "pictures": count,
            "mean_file_bytes": sum(path.stat().st_size for path in folder.iterdir()) // count,
            "usual_s": usual,
            "usual_decoding_share": float(printed) / usual,
            "tflrun_first_run_s": first,
            "tflrun_s": second,
            "decoding_alone_s": decoding,
            "tflrun_decoding_share": decoding / second,
            "first_run_speedup": usual / first,
            "speedup": usual / second,
            "same_top_class": agreeing / count,  # XNNPACK rounds otherwise than the reference kernels
        }
    click.echo(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
