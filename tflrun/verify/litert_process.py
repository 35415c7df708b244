"""LiteRT in a process of its own, since its kernels can abort: as the oracle of `check` and as the peer of `bench`."""

import json
import os
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from tflrun import redirect
from tflrun.core.ir import STRING, dtype_named
from tflrun.errors import InputError, ModelError
from tflrun.perf.timing import caller, median_latency
from tflrun.verify.spill import Spill

PEER_MODES = ("xnnpack-1", "xnnpack-4", "xnnpack-16", "gpu-fp16", "gpu-fp32")


class CrashError(ModelError):
    """LiteRT's process died without raising an exception."""


def _call(
    request: dict[str, Any], content: bytes | memoryview, inputs: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """The results come one at a time, since together they may be very large."""
    if (spec := find_spec("ai_edge_litert")) is None or redirect.is_stand_in(spec):
        raise InputError("this needs LiteRT: install tflrun's `check` extra, or `pip install ai-edge-litert`")
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.tflite").write_bytes(content)
        _save(folder / "inputs.npz", inputs.items())
        (folder / "request.json").write_text(json.dumps(request))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", "tflrun.verify.litert_process", name]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        if done.returncode not in (0, 1):  # an exception gives 1; a crash a signal, or on Windows a positive status
            how = f"signal {-done.returncode}" if done.returncode < 0 else f"exit status {done.returncode:#x}"
            raise CrashError(f"LiteRT crashed on this model and input ({how})")
        if done.returncode:
            raise ModelError(
                f"LiteRT cannot run this model: {(done.stderr.strip().splitlines() or ['no reason given'])[-1]}"
            )
        yield from _load(folder / "results.npz")


def _save(path: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """Strings get a last character, since NumPy's type for bytes drops zeros at the end."""
    with zipfile.ZipFile(path, "w") as archive:
        for key, x in arrays:
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, np.array(x + b".", "S") if x.dtype == STRING else x, allow_pickle=False)


def _load(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    def restored(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind == "S":
            return np.array([text[:-1] for text in x.ravel().tolist()], STRING).reshape(x.shape)
        return x.view(dtype_named("bfloat16")) if x.dtype.kind == "V" else x

    with np.load(path) as stored:
        yield from ((key, restored(stored[key])) for key in stored)


def _settable(x: np.ndarray) -> np.ndarray:
    """LiteRT takes the raw memory of an array without axes for its string."""
    return np.array(x.item()) if x.dtype == STRING and not x.ndim else x


class Call(NamedTuple):
    """An invocation of the main graph or of a signature, and the indices of the tensors to read after it."""

    signature: str | None
    graph: int
    inputs: Mapping[int, np.ndarray]
    wanted: Sequence[int]


def tensors(
    content: bytes | memoryview, calls: Sequence[Call], resolver: str, outputs_only: bool = False
) -> list[Spill]:
    """The wanted tensors that LiteRT's resolver of that name has after each of these calls on one interpreter.

    If only outputs are wanted, LiteRT can run the model as it does for its users.
    """
    inputs = {f"{number}_{index}": x for number, call in enumerate(calls) for index, x in call.inputs.items()}
    request = {"resolver": resolver, "outputs_only": outputs_only, "calls": [c._replace(inputs={}) for c in calls]}
    return by_invocation(_call(request, content, inputs), len(calls))


def by_invocation(arrays: Iterable[tuple[str, np.ndarray]], invocations: int) -> list[Spill]:
    found = [Spill() for _ in range(invocations)]
    for key, array in arrays:
        number, index = map(int, key.split("_"))
        found[number][index] = array
    return found


def latency(content: bytes | memoryview, feeds: Sequence[Sequence[np.ndarray]], mode: str, runs: int) -> float:
    """LiteRT's median microseconds from host arrays in to host arrays out, in one of `PEER_MODES`."""
    inputs = {f"{number}_{i}": x for number, feed in enumerate(feeds) for i, x in enumerate(feed)}
    return float(dict(_call({"mode": mode, "runs": runs, "invocations": len(feeds)}, content, inputs))["latency"])


def _interpreter(path: str, feed: Sequence[np.ndarray], **options: Any) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, **options)
    for detail, x in zip(interpreter.get_input_details(), feed):
        interpreter.resize_tensor_input(detail["index"], x.shape)
    interpreter.allocate_tensors()
    return interpreter


def _with_outputs(path: str, calls: Sequence[Call]) -> None:
    """Rewrite the model so that it outputs the wanted tensors: a delegate keeps no others."""
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    content = Path(path).read_bytes()
    model, builder = ModelT.InitFromPackedBuf(content), flatbuffers.Builder()
    for buffer in model.buffers or ():
        if buffer.offset > 1:  # it lies behind the flatbuffer, which is all that gets written
            buffer.data, buffer.offset, buffer.size = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0, 0
    for call in reversed(calls):
        model.subgraphs[call.graph].outputs = call.wanted
    builder.Finish(model.Pack(builder), b"TFL3")
    Path(path).write_bytes(builder.Output())


def serve_tensors(path: str, calls: Sequence[Call], resolver: str) -> list[tuple[str, np.ndarray]]:
    """What `tensors` gets from its process, computed in this one."""
    return list(_tensors(path, calls, resolver, False))


def _tensors(path: str, calls: Sequence[Call], resolver: str, outputs_only: bool) -> Iterator[tuple[str, np.ndarray]]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    delegated = resolver == "AUTO"
    if delegated and not outputs_only:
        _with_outputs(path, calls)
    interpreter = Interpreter(
        path,
        experimental_op_resolver_type=OpResolverType[resolver],
        experimental_preserve_all_tensors=not (delegated or outputs_only),
    )
    for number, call in enumerate(calls):
        if call.signature is None:
            for index, x in call.inputs.items():
                interpreter.resize_tensor_input(index, x.shape)
            interpreter.allocate_tensors()
            for index, x in call.inputs.items():
                interpreter.set_tensor(index, x)
            interpreter.invoke()
        else:
            runner = interpreter.get_signature_runner(call.signature)
            runner(**{name: call.inputs[detail["index"]] for name, detail in runner.get_input_details().items()})
        details = {detail["index"]: detail for detail in interpreter.get_tensor_details(call.graph)}
        for index in details.keys() & call.wanted:
            shape, dtype = details[index]["shape"], details[index]["dtype"]
            dtype = STRING if dtype is np.bytes_ else dtype
            with suppress(ValueError):  # it has no memory for a tensor that nothing needs
                value = np.empty(shape, dtype) if 0 in shape else interpreter.get_tensor(index, call.graph)
                yield f"{number}_{index}", value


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


def peer_caller(path: str, feed: Sequence[np.ndarray], mode: str) -> Callable[[Sequence[np.ndarray]], Any]:
    """LiteRT from host arrays to host arrays in a mode like those of `PEER_MODES`, in this process."""
    kind, setting = mode.split("-")
    interpreter = _interpreter(path, feed, num_threads=int(setting) if kind == "xnnpack" else 1)
    if kind == "xnnpack":
        return caller(interpreter)
    return _gpu_caller(path, interpreter.get_output_details(), setting == "fp32")


def _serve_latency(path: str, feeds: list[list[np.ndarray]], mode: str, runs: int) -> dict[str, np.ndarray]:
    return {"latency": np.array(median_latency(peer_caller(path, feeds[0], mode), feeds, runs))}


def _serve(folder: Path) -> None:
    path, request = str(folder / "model.tflite"), json.loads((folder / "request.json").read_text())
    inputs = ((key, _settable(x)) for key, x in _load(folder / "inputs.npz"))
    feeds = by_invocation(inputs, request.get("invocations") or len(request["calls"]))
    if "mode" in request:
        figures = _serve_latency(path, [list(feed.values()) for feed in feeds], request["mode"], request["runs"])
        _save(folder / "results.npz", figures.items())
    else:
        calls = [Call(*call)._replace(inputs=feed) for call, feed in zip(request["calls"], feeds)]
        _save(folder / "results.npz", _tensors(path, calls, request["resolver"], request["outputs_only"]))


if __name__ == "__main__":
    redirect.withdraw()  # a start-up file may have called `install`, and tflrun must not be its own oracle
    _serve(Path(sys.argv[1]))
    os._exit(0)  # LiteRT's GPU path can hang while the interpreter shuts down
