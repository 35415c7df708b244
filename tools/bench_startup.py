"""The whole command `tflrun MODEL`, exit included, with empty caches and then again, beside its floor in the same run.

python -m tools.bench_startup FOLDER_OR_MODEL... --device gpu

The floor is a script that imports PyOpenCL and runs one trivial kernel that the driver has cached. Each model gets
empty caches of its own, the driver's and tflrun's; Python's bytecode is in place, as after `pip install`. A .litertlm
or .task bundle runs `tflrun generate` for two tokens.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

import click

from tflrun.opencl import discovery

BUNDLES = (".litertlm", ".task")
FLOOR = """
import sys, numpy as np, pyopencl as cl
context = cl.Context([cl.get_platforms()[int(sys.argv[1])].get_devices()[int(sys.argv[2])]])
queue, result = cl.CommandQueue(context), np.zeros(1, np.int32)
buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
cl.Program(context, "kernel void one(global int* x) { *x = 1; }").build().one(queue, (1,), None, buffer)
cl.enqueue_copy(queue, result, buffer)
assert result[0] == 1
"""


def seconds(arguments, caches):
    """Of a Python process whose caches are all in one folder."""
    places = dict.fromkeys(("CUDA_CACHE_PATH", "POCL_CACHE_DIR", "XDG_CACHE_HOME"), str(caches))
    environment = os.environ | places | {"PYTHONDONTWRITEBYTECODE": ""}
    caches.mkdir(exist_ok=True)
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, check=False)
    if done.returncode:
        raise click.ClickException(f"{' '.join(map(str, arguments))} failed: {done.stderr.decode()}")
    return time.perf_counter() - start


def command(path, device):
    asked = ["generate", path, "Hello", "--max-tokens", 2] if path.suffix in BUNDLES else [path]
    return ["-m", "tflrun", *asked, "--device", device]


def models(paths):
    listed = (sorted(path.iterdir()) if path.is_dir() else [path] for path in paths)
    return [path for found in listed for path in found if path.suffix in (".tflite", *BUNDLES)]


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--device", default="gpu")
@click.option("--repeats", default=1, help="Warm runs of each model, of which the median counts.")
@click.option(
    "--together",
    default=max((os.cpu_count() or 1) // 8, 1),
    help="Cold runs at a time. More than 1 is quicker, and overstates their times. [default: one for 8 cores]",
)
@click.option("--output", type=Path, help="Write all figures as JSON.")
def main(paths, device, repeats, together, output):
    start, found = time.perf_counter(), models(paths)
    if not (candidates := discovery.candidates(device)):
        raise click.ClickException(f"there is no OpenCL device {device!r}")
    floor = ["-c", FLOOR, *candidates[0].position]
    with TemporaryDirectory() as name, ThreadPoolExecutor(together) as cold_runs, ThreadPoolExecutor() as preparation:
        folder = Path(name)
        bytecode = [
            "-c",
            "import tflrun.cli.feed, tflrun.compiler.plan, tflrun.tasks.answers, rich.table, numpy.random",
        ]
        package = ["-m", "compileall", "-q", "-j0", Path(discovery.__file__).parents[1]]
        list(preparation.map(seconds, (floor, bytecode, package), [folder / "floor"] * 3))
        runs = [(command(path, device), folder / str(number)) for number, path in enumerate(found)]
        colds, warms, floors = list(cold_runs.map(lambda run: seconds(*run), runs)), [], []
        for number, run in enumerate(runs):
            floors += [seconds(floor, folder / "floor") for _ in range(repeats * (number % 4 == 0))]
            warms.append(median(seconds(*run) for _ in range(repeats)))
    least = median(floors)
    click.echo(f"{candidates[0].name}. The floor is {least:.2f} s ({min(floors):.2f} to {max(floors):.2f}).\n")
    click.echo("| Model | MB | Cold s | Over the floor | Warm s | Over the floor |\n|---|---|---|---|---|---|")
    for path, cold, warm in zip(found, colds, warms):
        cells = f"{cold:.2f} | {cold / least:.1f} | {warm:.2f} | {warm / least:.2f}"
        click.echo(f"| {path.stem} | {path.stat().st_size / 1e6:.0f} | {cells} |")
    means = (
        f"{geometric_mean(colds) / least:.1f} cold, {together} at a time, and {geometric_mean(warms) / least:.2f} warm"
    )
    click.echo(f"\nGeometric means over the floor: {means}. This took {time.perf_counter() - start:.0f} s.")
    if output:
        rows = [{"model": path.stem, "cold_s": cold, "warm_s": warm} for path, cold, warm in zip(found, colds, warms)]
        output.write_text(json.dumps({"device": candidates[0].name, "floor_s": floors, "models": rows}, indent=1))


if __name__ == "__main__":
    main()
