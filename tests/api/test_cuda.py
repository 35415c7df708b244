"""PyTorch's and CuPy's arrays on the card that OpenCL runs on."""

from types import SimpleNamespace

import numpy as np
import pytest

from cases.base import Recipe
from support import allocated
from tflrun import InputError
from tflrun import functional as F
from tflrun.opencl import cuda


@pytest.fixture(params=["torch", "cupy"])
def library(request, device, monkeypatch):
    """Functions that take a NumPy array to the card and back."""
    if not device.caps.ptx:
        pytest.skip("it needs an NVIDIA card")
    module = pytest.importorskip(request.param)
    monkeypatch.setattr(F, "choose_device", lambda wanted: device)
    if request.param == "cupy":
        return module.asarray, module.asnumpy
    return lambda x: module.from_numpy(x).cuda(), lambda x: x.cpu().numpy()


def test_a_model_takes_and_fills_cuda_arrays_on_opencl(library, device):
    (send, fetch), r = library, Recipe(0)
    x = r.x("int32", (1000, 300))
    interpreter = allocated(r.finish(y := r.op("ADD", [x, x])), device)
    given, out = send(start := np.arange(300_000, dtype=np.int32).reshape(1000, 300)), send(0 * start)
    for n in range(1, 30):
        given += 1  # this may still be running
        interpreter.set_tensor(x, given)
        interpreter.invoke()
        assert interpreter.get_device_tensor(y, out=out) is out and (fetch(out) == 2 * (start + n)).all()
    with pytest.raises(InputError, match="contiguous"):
        interpreter.set_tensor(x, send(start.T.copy()).T)
    with pytest.raises(InputError, match=r"out must be int32\[1000, 300\]"):
        interpreter.get_device_tensor(y, out=out[:5])


def test_functional_gives_a_cuda_array_for_one_on_opencl(library):
    send, fetch = library
    for side in (5, 1500, 5):
        x = np.random.default_rng(0).integers(0, 256, (1, side, side, 3), np.uint8)
        doubled = F.resize(given := send(x), (2 * side, 2 * side), method="nearest")
        assert type(doubled) is type(given) and (fetch(doubled) == x.repeat(2, 1).repeat(2, 2)).all()


def test_only_dense_arrays_are_described():
    def described(strides, read_only=False):
        interface = {"shape": (2, 1, 3), "typestr": "<f4", "data": (256, read_only), "strides": strides}
        return cuda.describe(SimpleNamespace(__cuda_array_interface__=interface), writing=True)

    assert described(None) == described((12, 99, 4)) == ((2, 1, 3), np.float32, 256) and described(None).nbytes == 24
    for arguments, reason in [(((4, 4, 8),), "contiguous"), ((None, True), "read-only")]:
        with pytest.raises(InputError, match=reason):
            described(*arguments)
