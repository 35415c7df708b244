"""Operators that users register."""

from unittest import mock

import numpy as np
import pytest
from flatbuffers import flexbuffers

import tflrun
from cases.base import Recipe
from commands import run
from support import allocated, ours
from tflrun.ops import REGISTRY
from tflrun.perf.timing import caller
from tflrun.runtime.stages import host_operators
from tools.builder import Tensor, const, pack

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def forgotten():
    with mock.patch.dict(REGISTRY):
        yield


def between_others(outputs=None, **options):
    r = Recipe(0)
    x = r.op("NEG", [r.x("float32", (2, 3))])
    y = r.op("Mine", [x, const([1, 2], "float32")], outputs, custom=bytes(flexbuffers.Dumps(options)))
    return r.finish([r.op("NEG", [each]) for each in np.ravel(y).tolist()])


def test_a_numpy_function_runs_on_the_host_and_is_reported(backend):
    tflrun.register_operator("Mine", numpy=lambda x, _, below: [x[x < below], np.int64(x.size)], options={"below": 0.0})
    interpreter = allocated(between_others([Tensor(), Tensor("int32")], below=-2.5), backend)
    assert [x.tolist() for x in caller(interpreter)([X])] == [[3, 4, 5], -6]
    assert backend == "numpy" or host_operators(interpreter._session.stages) == ["Mine"]


def test_opencl_source_joins_the_plan(device):
    source = "return gain * x0(i / 2) + x1(i % 2) + x1(x1_size + 9) * y_shape[0];"
    tflrun.register_operator("Mine", opencl=source, shape=lambda x, y, gain: (*x, *y), options={"gain": 1.0})
    interpreter = allocated(between_others(gain=10), device)
    assert np.array_equal(caller(interpreter)([X])[0], 10 * X[..., None] - [1, 2] - 4)
    assert len(interpreter._session.stages) == 1 and not host_operators(interpreter._session.stages)


def test_a_batch_calls_the_function_for_each_sample(backend):
    tflrun.register_operator("Mine", numpy=lambda x, _: x.sum(axis=0))
    assert ours(between_others(), [np.stack([X, X + 1])], backend, batch_size=2)[0].tolist() == [[3, 5, 7], [5, 7, 9]]


def test_source_that_does_not_build_shows_the_compiler_s_words_on_opencl(device):
    tflrun.register_operator("Mine", opencl="return nonsense;")
    with pytest.raises(tflrun.DeviceError, match=r"(?s)nonsense.*another device"):
        allocated(between_others(), device)


def test_a_custom_operator_does_not_pass_for_the_builtin_of_its_name():
    r = Recipe(0)
    model = r.model(r.op("Mine", [r.x("float32", (2, 3))]))
    model.operatorCodes[0].customCode = "SOFTMAX"
    with pytest.raises(tflrun.UnsupportedError, match="custom SOFTMAX"):
        allocated(pack(model), "numpy")
    tflrun.register_operator("custom SOFTMAX", numpy=np.negative)
    assert np.array_equal(ours(pack(model), [X], "numpy")[0], -X)


def test_a_failing_function_leaves_the_interpreter_usable(backend):
    tflrun.register_operator("Mine", numpy=lambda x, _: x * (1 // int(x[0, 0])))
    call = caller(allocated(between_others(), backend))
    with pytest.raises(ZeroDivisionError):
        call([X])
    assert np.array_equal(call([X - 1])[0], X - 1)


def test_the_command_exits_3_if_a_kernel_does_not_build_on_opencl(device, tmp_path):
    tflrun.register_operator("Mine", opencl="return nonsense;")
    (tmp_path / "model.tflite").write_bytes(between_others())
    assert "--kernels simple" in run(tmp_path / "model.tflite", "--device", device.name, status=3).stderr


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="builtin"):
        tflrun.register_operator("ADD", numpy=np.add)
    with pytest.raises(ValueError, match="cannot be called 'i'"):
        tflrun.register_operator("Mine", opencl="return i;", options={"i": 1})
    tflrun.register_operator("Mine", numpy=lambda x, y: None)
    with pytest.raises(tflrun.OperatorError, match="returned nothing"):
        ours(between_others(), [X], "numpy")
    tflrun.register_operator("Mine", opencl="return 0;")
    with pytest.raises(tflrun.OperatorError, match="cannot run on NumPy"):
        ours(between_others(), [X], "numpy")
    tflrun.register_operator("Mine", numpy=lambda x, y, count: [x, y], options={"count": 0})
    with pytest.raises(tflrun.OperatorError, match="no FlexBuffers map"):
        ours(between_others(count="many"), [X], "numpy")
    with pytest.raises(tflrun.OperatorError, match="2 results for 1 outputs"):
        ours(between_others(), [X], "numpy")
