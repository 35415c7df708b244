"""The same results from a Ray cluster. Ray Data hands out the work, and replaces an actor that dies."""

import json
import logging
import math
import os
import socket
import sys
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import numpy as np

from tflrun.bulk.folder import StoppedError, read
from tflrun.bulk.pool import identified_results
from tflrun.core.files import to_json
from tflrun.errors import DeviceError, Error, InputError
from tflrun.opencl.device import Device
from tflrun.opencl.discovery import devices
from tflrun.predictor import Predictor
from tflrun.runtime.backend import choose_device

_ROWS = 256  # in a block, which is the work that a dying actor loses
_CONNECT_SECONDS = 10
_FATAL = DeviceError, StoppedError, InputError
_WINDOW = 1 << 17  # names that Ray holds at once


@contextmanager
def connected(address: str, cpus: int | None = None) -> Iterator[Any]:
    """The module `ray`, joined to a cluster. "local" starts one that listens on loopback and contacts nothing."""
    local = address == "local"
    os.environ.setdefault("RAY_COLOR_PREFIX", str(int(sys.stderr.isatty())))
    if local:
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    try:
        import ray.data
    except ImportError:
        raise InputError("--ray needs Ray Data: pip install 'tflrun[ray]'") from None
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if local:
            # Even with the dashboard and the statistics off, that process asks cloud metadata services where it is.
            with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
                ray.init("local", num_cpus=cpus, include_dashboard=False, _node_ip_address="127.0.0.1", **quiet)
        else:
            place = urlsplit(address if "://" in address else f"//{address}")
            if place.port:  # Ray would keep trying for minutes
                socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
            ray.init(address, **quiet)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot reach Ray at {address}: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def assigned_card(wanted: str | None, number: int | str) -> Device | None:
    """The device for an actor to which Ray has given the GPU of that number on its node.

    Ray hides the other cards by a variable that NVIDIA's OpenCL driver obeys, and AMD's and Mesa's do not. Where a
    driver still shows several that `wanted` allows, the number picks among them.
    """
    best, word = choose_device(wanted), (wanted or "auto").strip().lower()
    if best is None or not str(number).isdigit():
        return best
    cards = [card for card in devices() if card.kind == "gpu" and card.platform == best.platform]
    cards = [card for card in cards if word in ("auto", "gpu") or word in card.name.lower()]
    return cards[int(number) % len(cards)] if cards else best


class _Actor:
    """Names are bytes on the way, since Arrow holds only text that is UTF-8."""

    def __init__(self, predictor: Predictor, folder: Path) -> None:
        self._unplaced, self._folder = predictor, folder

    @cached_property
    def _predictor(self) -> Predictor:
        import ray

        for number in ray.get_gpu_ids():
            if card := assigned_card(self._unplaced.choices.get("device"), number):
                return self._unplaced.with_choices(device=card)
        return self._unplaced

    def __call__(self, batch: Any) -> dict[str, Any]:
        names = [os.fsdecode(name) for name in batch["item"]]
        try:
            if not self._folder.is_dir():
                raise InputError(f"a node of the cluster does not see the folder {self._folder}")
            with ThreadPoolExecutor() as pool:
                decoded = pool.map(partial(read, self._predictor.feeder, self._folder), names)
                lines = [to_json(result) for result in identified_results(self._predictor, decoded)]
        except Error as error:  # it ends the run; raised here, it would arrive buried in Ray's tracebacks
            kind = next((i for i, kind in enumerate(_FATAL) if isinstance(error, kind)), -1)
            lines = [json.dumps({"fatal": str(error), "kind": kind})] * len(names)
        return {"item": batch["item"], "result": np.array(lines, object)}


def results(
    predictor: Predictor, folder: Path, names: Iterator[str], address: str, workers: int | None = None
) -> Generator[tuple[str, dict[str, Any]]]:
    """Each name with its result, as they come. Every node has to see the folder at the same path."""
    cpus = workers and max(workers, os.cpu_count() or 1)
    with redirect_stdout(sys.stderr), connected(address, cpus) as ray:  # Ray prints when a worker dies
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        on_host = str(predictor.choices.get("device")).lower() in ("numpy", "cpu")
        gpus = 0 if on_host else int(ray.cluster_resources().get("GPU", 0))
        actors = min(workers or gpus, gpus) if gpus else workers or 1
        try:
            while window := [os.fsencode(name) for name in islice(names, _WINDOW)]:
                blocks = min(len(window), max(len(window) // _ROWS, 4 * actors))
                dataset = ray.data.from_items(window, override_num_blocks=blocks).map_batches(
                    _Actor,
                    fn_constructor_args=(predictor, folder.absolute()),
                    batch_size=math.ceil(len(window) / blocks),  # Ray demands a number along with a GPU
                    compute=ray.data.ActorPoolStrategy(size=actors),
                    num_gpus=min(gpus, 1),
                )
                for batch in dataset.iter_batches(batch_size=None):
                    for name, result in zip(batch["item"], map(json.loads, batch["result"])):
                        if "fatal" in result:
                            raise _FATAL[result["kind"]](result["fatal"])
                        yield os.fsdecode(name), result
        except ray.exceptions.RayError as error:
            raise DeviceError(f"Ray failed: {error}") from None
