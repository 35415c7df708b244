"""The same scripts against LiteRT and tflrun: what they return and raise must agree."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import tflrun
from cases import CASES
from cases.base import Recipe
from tflrun import interpreter as ours
from tflrun.perf.timing import caller
from tflrun.verify.random_inputs import random_inputs
from tools.builder import Tensor, const

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def doubling():
    """Tensors: 0 the input, 1 a constant, 2 an intermediate, 3 the output."""
    r = Recipe(0)
    x = r.input(Tensor("float32", (2, 3), signature=(-1, 3), name="x"))
    y = r.op("NEG", [r.op("MUL", [x, const([1, 2, 3], "float32")], Tensor(shape=(2, 3)))], Tensor(shape=(2, 3)))
    r.signature("main", {"x": x}, {"y": y})
    return r.finish(y)


def two_signatures():
    r, spec = Recipe(0), Tensor("float32", (2, 3))
    a, b = r.input(spec), r.input(spec)
    total = r.op("ADD", [a, b], spec)
    r.signature("sum", {"b": b, "a": a}, {"total": total})
    graph = r.subgraph([spec], lambda x: [r.op("SUB", [x, const(1, "float32")], spec), r.op("NEG", [x], spec)])
    r.signature("both", {"x": 0}, {"negated": 3, "less": 2}, graph)
    return r.finish(total)


def summing():
    """A recurrent layer whose state, tensor 1, adds up its inputs."""
    r, identity = Recipe(0), const(np.eye(3), "float32")
    x, state = r.input(Tensor("float32", (2, 3))), r.tensor(Tensor("float32", (2, 3), variable=True))
    return r.finish(r.op("RNN", [x, identity, identity, const([0, 0, 0], "float32"), state], Tensor(shape=(2, 3))))


MODELS = {
    "doubling": doubling(),
    "signatures": two_signatures(),
    "summing": summing(),
    **{name: CASES[name].content for name in ("DENSIFY-blocks-int8", "variables-float32", "size-from-data-float32")},
    "per-channel": CASES["CONV_2D-weights-as-inputs-int8"].content,
}


def made(module, name="doubling", **options):
    options = {"experimental_op_resolver_type": module.OpResolverType.BUILTIN_REF, **options}
    return module.Interpreter(model_content=MODELS[name], **options)


def ready(module, name="doubling", **options):
    interpreter = made(module, name, **options)
    interpreter.allocate_tensors()
    return interpreter


def attempt(call):
    """The result, or the built-in type of the error."""
    try:
        return call()
    except (ValueError, RuntimeError, OSError) as error:
        return next(kind.__name__ for kind in (ValueError, RuntimeError, OSError) if isinstance(error, kind))


def result(interpreter, x=X):
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def details(module):
    for name in MODELS:
        interpreter = made(module, name)
        yield interpreter.num_subgraphs(), interpreter.get_signature_list(), interpreter._get_full_signature_list()
        yield interpreter.get_input_details(), interpreter.get_output_details(), interpreter._get_ops_details()
        yield [interpreter.get_tensor_details(index) for index in range(interpreter.num_subgraphs())]
        yield attempt(lambda: interpreter.get_tensor_details(9))  # noqa: B023


def construction(module):
    yield [(kind.name, kind.value) for kind in module.OpResolverType]
    yield attempt(lambda: module.load_delegate("libmissing.so.1", {"device": "usb"}))
    yield result(ready(module, num_threads=3, experimental_delegates=[], experimental_disable_delegate_clustering=True))
    yield attempt(lambda: made(module, num_threads=1.5)), attempt(lambda: made(module, experimental_op_resolver_type=9))
    positional = module.Interpreter(None, MODELS["doubling"], None, 2, module.OpResolverType.AUTO, False, *[False] * 5)
    yield module.InterpreterWithCustomOps([], model_content=MODELS["doubling"])._get_op_details(1)
    yield attempt(lambda: module.Interpreter(MODELS["doubling"]))
    yield positional.get_signature_list(), positional.experimental_compress_quantization_zero_points


def setting_and_getting(module):
    interpreter = ready(module)
    yield result(interpreter, np.asfortranarray(X)), interpreter.get_tensor(np.int64(0)), interpreter.get_tensor(1)
    for wrong in (X.astype(np.float64), X[0], X[:1], X.tolist()):
        yield attempt(lambda: interpreter.set_tensor(0, wrong))  # noqa: B023
    interpreter.allocate_tensors()
    interpreter.invoke()
    yield (
        interpreter.get_tensor(3),
        interpreter.get_tensor(3).flags.writeable,
        interpreter.get_tensor(1).flags.writeable,
    )
    preserving = ready(module, experimental_preserve_all_tensors=True)
    yield result(preserving), preserving.get_tensor(2)
    yield made(module).get_tensor(1), interpreter.set_tensor(3, X), interpreter.get_tensor(3), result(interpreter)


def views(module):
    interpreter = ready(module)
    source, sink = interpreter.tensor(0), interpreter.tensor(3)
    source()[:] = X
    interpreter.invoke()
    yield sink().copy(), source().flags.writeable
    row = source()[1]
    row[:] = 7
    yield attempt(interpreter.invoke), attempt(interpreter.allocate_tensors)
    yield attempt(lambda: interpreter.resize_tensor_input(0, [4, 3])), interpreter.get_tensor(0)
    interpreter.set_tensor(0, X + 1)
    yield row.copy()
    del row
    interpreter.invoke()
    yield sink().copy(), attempt(made(module).tensor(0)), attempt(interpreter.tensor(77))


def resizing(module):
    interpreter = ready(module)

    def shapes():
        return [d["shape"] for d in interpreter.get_input_details() + interpreter.get_output_details()]

    interpreter.resize_tensor_input(0, (2, 3))
    yield result(interpreter)
    interpreter.resize_tensor_input(0, np.array([4, 3]), strict=True)
    yield shapes(), attempt(interpreter.invoke), interpreter.get_input_details()
    interpreter.allocate_tensors()
    yield shapes(), result(interpreter, np.tile(X, (2, 1)))
    yield attempt(lambda: interpreter.resize_tensor_input(0, [4, 1], strict=True))
    interpreter.resize_tensor_input(0, [5, 2])
    yield attempt(interpreter.allocate_tensors)
    interpreter.resize_tensor_input(0, [3, 2, 1])
    interpreter.allocate_tensors()
    yield shapes(), result(interpreter, X.reshape(3, 2, 1))


def resizing_loosely(module):
    interpreter = ready(module)
    for rows in (4, 7):
        interpreter.resize_tensor_input(0, [rows, 3])
        yield interpreter.get_tensor_details(), interpreter.get_tensor(3).shape
        interpreter.resize_tensor_input(3, [rows, 3])  # the output
        interpreter.allocate_tensors()
        yield result(interpreter, np.ones((rows, 3), np.float32))
    for index, shape in ((1, [4]), (99, [4]), (-1, [4]), (0, [-1, 3]), (0, [[4, 3]]), (0, 4)):
        yield attempt(lambda: interpreter.resize_tensor_input(index, shape))  # noqa: B023
    interpreter.resize_tensor_input(0, [0, 3])
    interpreter.allocate_tensors()
    yield result(interpreter, X[:0])


def resizing_one_input_of_two(module):
    interpreter = ready(module, "signatures")
    interpreter.set_tensor(0, X)
    interpreter.resize_tensor_input(1, [1, 3])
    yield interpreter.get_tensor(0), attempt(lambda: interpreter.set_tensor(1, X[:1]))
    yield [attempt(lambda: interpreter.resize_tensor_input(1, [rows, 3], strict=True)) for rows in (1, 2)]  # noqa: B023
    interpreter.allocate_tensors()
    interpreter.set_tensor(1, X[:1])
    interpreter.invoke()
    yield interpreter.get_tensor(2)


def shapes_from_data(module):
    interpreter, case = ready(module, "size-from-data-float32"), CASES["size-from-data-float32"]
    for detail, x in zip(interpreter.get_input_details(), case.feed):
        interpreter.set_tensor(detail["index"], x)
    interpreter.invoke()
    yield [detail["shape"] for detail in interpreter.get_output_details()]


def signatures(module):
    interpreter = made(module, "signatures")
    both, total = interpreter.get_signature_runner("both"), interpreter.get_signature_runner("sum")
    yield both.get_input_details(), total.get_output_details(), isinstance(both, module.SignatureRunner)
    yield both(x=X), total(a=X, b=X[:1]), both(x=X[0]), list(both(x=X)), both.get_output_details()
    yield interpreter.get_tensor(1, subgraph_index=1), interpreter.get_tensor(3, 1)
    yield attempt(interpreter.get_signature_runner), attempt(lambda: interpreter.get_signature_runner("other"))
    yield attempt(lambda: total(a=X)), attempt(lambda: total(a=X, c=X)), attempt(lambda: both(x=X.astype(int)))
    yield made(module).get_signature_runner()(x=X), attempt(made(module, "summing").get_signature_runner)


def composites(module):
    """A calibrator reads every tensor of a composite's graph after each invocation."""
    r, spec = Recipe(0), Tensor("float32", (2, 3))

    def call(graph, *operands):
        options = {"name": "test", "version": 1, "composite_attributes": [0], "decomposition_subgraph_index": graph}
        return r.op("STABLEHLO_COMPOSITE", operands, spec, **options)

    inner = r.subgraph([spec, spec], lambda x, y: r.op("NEG", [r.op("MUL", [x, y], spec)], spec))
    outer = r.subgraph([spec], lambda x: call(inner, r.op("ADD", [x, x], spec), const(X + 1, "float32")))
    interpreter = module.Interpreter(
        model_content=r.finish(call(outer, call(outer, r.input(spec)))),
        experimental_op_resolver_type=module.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    for x in X, X - 4:
        yield result(interpreter, x)
        yield [interpreter.get_tensor(index, graph) for graph in (inner, outer) for index in range(4)]


def state(module):
    interpreter = ready(module, "summing")
    yield result(interpreter), result(interpreter), interpreter.get_tensor(1)
    interpreter.allocate_tensors()
    yield result(interpreter)
    interpreter.reset_all_variables()
    yield result(interpreter)
    interpreter.set_tensor(1, X * 10)
    yield result(interpreter)
    interpreter.tensor(1)()[0] = 0
    yield result(interpreter)
    interpreter.resize_tensor_input(0, [1, 3])
    interpreter.resize_tensor_input(1, [1, 3])
    interpreter.allocate_tensors()
    yield result(interpreter, X[1:]), result(interpreter, X[1:])


def resource_variables(module):
    interpreter, (x,) = ready(module, "variables-float32"), CASES["variables-float32"].feed
    for _ in range(2):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        interpreter.reset_all_variables()
        yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def plain(item):
    """In a form in which == also compares the types of arrays and the order of dictionaries."""
    if isinstance(item, np.ndarray):
        return item.dtype.name, item.shape, item.tolist()
    if isinstance(item, dict):
        return [(key, plain(value)) for key, value in item.items()]
    return type(item)(map(plain, item)) if isinstance(item, list | tuple) else item


@pytest.mark.filterwarnings("ignore:.*Delegate.__del__")  # LiteRT's, after a library has failed to load
@pytest.mark.parametrize(
    "script",
    [
        details,
        construction,
        setting_and_getting,
        views,
        resizing,
        resizing_loosely,
        resizing_one_input_of_two,
        shapes_from_data,
        signatures,
        composites,
        state,
        resource_variables,
    ],
)
def test_a_script_sees_no_difference(script, backend, monkeypatch):
    monkeypatch.setenv("TFLRUN_DEVICE", getattr(backend, "name", backend))
    for mine, theirs in zip(script(ours), script(litert), strict=True):
        assert plain(mine) == plain(theirs)


def test_the_names_of_tf_lite():
    assert tflrun.experimental.load_delegate is tflrun.load_delegate is tflrun.interpreter.load_delegate
    assert tflrun.lite.experimental.OpResolverType is tflrun.OpResolverType
    assert tflrun.lite.Interpreter is tflrun.Interpreter


@pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")
@pytest.mark.parametrize("name", ["keras_lstm_mnist_ptq", "multi_signature_model", "split_concat"])
def test_every_tensor_of_a_public_model_is_litert_s(name, public):
    """LiteRT lists its kernels' scratch tensors after those of the file."""
    options = {"experimental_op_resolver_type": litert.OpResolverType.BUILTIN_REF}
    options |= {"model_path": public / f"coverage/{name}.tflite", "experimental_preserve_all_tensors": True}
    mine, theirs = ours.Interpreter(**options, device="numpy"), litert.Interpreter(**options)
    for interpreter in (mine, theirs):
        interpreter.allocate_tensors()
        caller(interpreter)(random_inputs(interpreter))
    for detail, expected in zip(mine.get_tensor_details(), theirs.get_tensor_details()):
        assert plain(detail) == plain(expected)
        assert plain(mine.get_tensor(detail["index"])) == plain(theirs.get_tensor(detail["index"]))


def test_an_error_gives_both_shapes_and_no_earlier_text():
    interpreter = ready(ours, device="numpy")
    with pytest.raises(ValueError, match=r"float32\[2, 3\], not float32\[1, 3\]"):
        interpreter.set_tensor(0, X[:1])
    interpreter.resize_tensor_input(0, [5, 2])
    with pytest.raises(RuntimeError, match=r"^MUL \(operator 0\): the shapes \[5, 2\] and \[3\] do not broadcast$"):
        interpreter.allocate_tensors()


def test_a_live_signature_runner_is_in_nobody_s_way():
    interpreter = ready(ours, device="numpy")
    runner = interpreter.get_signature_runner()
    interpreter.allocate_tensors()
    assert np.array_equal(result(interpreter), runner(x=X)["y"])


def test_a_batch_that_a_reshape_forbids_names_it_and_the_way_out(public):
    interpreter = ours.Interpreter(public / "benchmark/mobilenet_v2_1.0_224_quant.tflite", device="numpy")
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], [2, 224, 224, 3])
    with pytest.raises(RuntimeError, match=r"RESHAPE \(operator 64\).*\[2, 1, 1, 1001\].*batch_size=2"):
        interpreter.allocate_tensors()


def test_a_subclass_may_use_the_names_that_tflrun_adds():
    class Own(tflrun.Interpreter):
        def __init__(self, content):
            super().__init__(model_content=content, device="numpy")
            self.device_name, self.context = "camera", 7

    own = Own(CASES["ADD-float32"].content)
    own.allocate_tensors(), own.invoke()
    assert (own.device_name, own.context) == ("camera", 7)
