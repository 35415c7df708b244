"""LiteRT in a process of its own, since its kernels can abort: as the oracle of `check` and as the peer of `bench`."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tflrun.errors import InputError, ModelError
from tflrun.samples import caller, median_latency

PEER_MODES = ("xnnpack-1", "xnnpack-4", "xnnpack-16", "gpu-fp16", "gpu-fp32")


def _call(
    request: dict[str, Any], content: bytes | memoryview, inputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    if find_spec("ai_edge_litert") is None:
        raise InputError("this needs LiteRT: install tflrun's `check` extra, or `pip install ai-edge-litert`")
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.tflite").write_bytes(content)
        np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", "tflrun.child", name, json.dumps(request)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        if done.returncode < 0:
            raise ModelError(f"LiteRT crashed on this model and input (signal {-done.returncode})")
        if done.returncode:
            raise ModelError(
                f"LiteRT cannot run this model: {(done.stderr.strip().splitlines() or ['no reason given'])[-1]}"
            )
        with np.load(folder / "results.npz") as results:
            return dict(results)


def tensors(
    content: bytes | memoryview, inputs: Sequence[np.ndarray], wanted: Sequence[int], resolver: str
) -> dict[int, np.ndarray]:
    """The tensors with the indices in `wanted` after one run with LiteRT's resolver of that name."""
    results = _call(
        {"resolver": resolver, "wanted": list(wanted)}, content, {f"0_{i}": x for i, x in enumerate(inputs)}
    )
    return {int(index): array for index, array in results.items()}


def latency(content: bytes | memoryview, feeds: Sequence[Sequence[np.ndarray]], mode: str, runs: int) -> float:
    """LiteRT's median microseconds from host arrays in to host arrays out, in one of `PEER_MODES`."""
    inputs = {f"{turn}_{i}": x for turn, feed in enumerate(feeds) for i, x in enumerate(feed)}
    return float(_call({"mode": mode, "runs": runs, "feeds": len(feeds)}, content, inputs)["latency"])


def _interpreter(path: str, feed: Sequence[np.ndarray], **options: Any) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, **options)
    for detail, x in zip(interpreter.get_input_details(), feed):
        interpreter.resize_tensor_input(detail["index"], x.shape)
    interpreter.allocate_tensors()
    return interpreter


def _with_outputs(path: str, wanted: Sequence[int]) -> None:
    """Rewrite the model so that it outputs these tensors: a delegate keeps no others."""
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    model, builder = ModelT.InitFromPackedBuf(Path(path).read_bytes()), flatbuffers.Builder()
    model.subgraphs[0].outputs = wanted
    builder.Finish(model.Pack(builder), b"TFL3")
    Path(path).write_bytes(builder.Output())


def _serve_tensors(path: str, feed: Sequence[np.ndarray], resolver: str, wanted: list[int]) -> dict[str, np.ndarray]:
    from ai_edge_litert.interpreter import OpResolverType

    delegated = resolver == "AUTO"
    if delegated:
        _with_outputs(path, wanted)
    options = {
        "experimental_op_resolver_type": OpResolverType[resolver],
        "experimental_preserve_all_tensors": not delegated,
    }
    interpreter = _interpreter(path, feed, **options)
    caller(interpreter, [])(feed)
    empty = {d["index"]: np.empty(d["shape"], d["dtype"]) for d in interpreter.get_tensor_details() if 0 in d["shape"]}
    return {str(index): empty[index] if index in empty else interpreter.get_tensor(index) for index in wanted}


def _gpu_caller(
    path: str, outputs: Sequence[dict[str, Any]], full_precision: bool
) -> Callable[[Sequence[np.ndarray]], Any]:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.gpu_options import GpuOptions
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import Options

    options = Options(
        HardwareAccelerator.GPU | HardwareAccelerator.CPU, gpu_options=GpuOptions(enforce_f32=full_precision)
    )
    model = CompiledModel.from_file(path, options=options)
    sources, sinks = model.create_input_buffers(0), model.create_output_buffers(0)
    kinds = [(int(np.prod(detail["shape"])), detail["dtype"]) for detail in outputs]

    def call(feed: Sequence[np.ndarray]) -> list[np.ndarray]:
        for buffer, x in zip(sources, feed):
            buffer.write(x)
        model.run_by_index(0, sources, sinks)
        return [buffer.read(*kind) for buffer, kind in zip(sinks, kinds)]

    return call


def _serve_latency(path: str, feeds: list[list[np.ndarray]], mode: str, runs: int) -> dict[str, np.ndarray]:
    kind, setting = mode.split("-")
    interpreter = _interpreter(path, feeds[0], num_threads=int(setting) if kind == "xnnpack" else 1)
    call = (
        caller(interpreter)
        if kind == "xnnpack"
        else _gpu_caller(path, interpreter.get_output_details(), setting == "fp32")
    )
    return {"latency": np.array(median_latency(call, feeds, runs))}


def _serve(folder: Path, request: dict[str, Any]) -> None:
    path = str(folder / "model.tflite")
    with np.load(folder / "inputs.npz") as stored:
        feeds = [
            [x for key, x in stored.items() if key.startswith(f"{turn}_")] for turn in range(request.pop("feeds", 1))
        ]
    results = _serve_latency(path, feeds, **request) if "mode" in request else _serve_tensors(path, feeds[0], **request)
    np.savez(folder / "results.npz", allow_pickle=False, **results)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), json.loads(sys.argv[2]))
    os._exit(0)  # LiteRT's GPU path can hang while the interpreter shuts down
