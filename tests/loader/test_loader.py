from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from cases.base import Recipe
from support import allocated, assert_matches, litert_interpreter, oracle, ours
from tflrun import ModelError, UnsupportedError, loader
from tflrun.loader import versions
from tflrun.ops import REGISTRY
from tools import make_models
from tools.builder import Builder, Tensor, const, pack

MODELS = Path(__file__).parents[2] / "models"


def small():
    r = Recipe(0)
    return r.model(r.op("RELU", [r.op("MUL", [r.x("float32", (2, 3)), const([1, 2, 3], "float32")])]))


def test_weights_are_views_of_the_file():
    model = loader.load_file(MODELS / "colours.tflite")
    constants = [x.data for x in model.graphs[0].operands.values() if x.data is not None]
    assert len(constants) == 2 and all(
        np.shares_memory(data, np.frombuffer(model.content, np.uint8)) for data in constants
    )


def test_a_small_file_may_be_overwritten_while_it_is_open(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(pack(small()))
    weights = loader.load_file(path).graphs[0].operands[1].data
    path.write_bytes(bytes(path.stat().st_size))
    assert weights.tolist() == [1, 2, 3]


@pytest.mark.parametrize("absent", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_opcode_field_will_do(absent):
    model = small()
    for code in model.operatorCodes:
        setattr(code, absent, 0)
    assert [op.name for op in loader.load_bytes(pack(model)).graphs[0].operators] == ["MUL", "RELU"]


def test_stored_shapes_are_not_trusted():
    model = small()
    model.subgraphs[0].tensors[-1].shape = [7, 7, 7]
    assert allocated(pack(model), "numpy").get_output_details()[0]["shape"].tolist() == [2, 3]


def test_subgraphs_and_signatures():
    model, signature, entry = small(), schema.SignatureDefT(), schema.TensorMapT()
    entry.name, entry.tensorIndex = "x", 0
    signature.signatureKey, signature.subgraphIndex, signature.inputs = "second", 1, [entry]
    model.subgraphs, model.signatureDefs = model.subgraphs * 2, [signature]
    loaded = loader.load_bytes(pack(model))
    assert len(loaded.graphs) == 2 and (loaded.signatures["second"].graph, loaded.signatures["second"].inputs) == (
        1,
        {"x": 0},
    )


DAMAGE = {
    "tensor 99": lambda model: setattr(model.subgraphs[0].operators[0], "inputs", [0, 99]),
    "tensor -1": lambda model: setattr(model.subgraphs[0], "inputs", [-1]),
    "buffer 5": lambda model: setattr(model.subgraphs[0].tensors[1], "buffer", 5),
    "needs 16 bytes": lambda model: setattr(model.subgraphs[0].tensors[1], "shape", [4]),
    r"shape \[-2\]": lambda model: setattr(model.subgraphs[0].tensors[0], "shape", [-2]),
    "nothing has written": lambda model: model.subgraphs[0].operators.reverse(),
    "reads tensor 3": lambda model: setattr(model.subgraphs[0].operators[1], "inputs", [3]),
    "already written": lambda model: setattr(model.subgraphs[0].operators[1], "outputs", [2]),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_damage_is_named(reason):
    model = small()
    DAMAGE[reason](model)
    with pytest.raises(ModelError, match=reason):
        allocated(pack(model), "numpy")


def test_no_truncation_escapes_as_another_error():
    content = (MODELS / "demo.tflite").read_bytes()
    for length in range(0, len(content) - 8, 7):
        with pytest.raises(ModelError):
            loader.load_bytes(content[:length])


@pytest.mark.parametrize("name", make_models.MODELS)
def test_the_models_in_the_repository_are_what_the_script_makes(name):
    assert (MODELS / name).read_bytes() == make_models.MODELS[name]()


def test_a_called_graph_may_list_an_unused_argument_as_minus_one(backend):
    r, spec = Recipe(0), Tensor(shape=(4,))
    branches = [r.subgraph([spec, spec], lambda _, x, name=name: r.op(name, [x], spec)) for name in ("SIN", "COS")]
    inputs = [r.parameter(1), r.given(spec), r.given(spec)]
    model = r.model(r.op("STABLEHLO_CASE", inputs, spec, branch_subgraph_indices=branches))
    for graph in model.subgraphs[1:]:
        graph.inputs = [-1, 1]
    assert_matches(ours(pack(model), r.feed, backend), oracle(pack(model), r.feed))


def test_weights_in_another_file_are_named():
    model = small()
    model.subgraphs[0].tensors[1].buffer, model.subgraphs[0].tensors[1].externalBuffer = 0, 1
    with pytest.raises(UnsupportedError, match=r"MUL \(weights in another file\)"):
        allocated(pack(model), "numpy")


def versioned(name, version, schema_version=3):
    builder = Builder()
    model = builder.model(builder.input(Tensor("float32", (1,))))
    code = schema.OperatorCodeT(builtinCode=getattr(schema.BuiltinOperator, name), version=version)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    model.operatorCodes, model.version = [code], schema_version
    return pack(model)


def test_the_newest_known_versions_are_the_newest_that_litert_has():
    for name in (name for name, definition in REGISTRY.items() if definition.builtin):
        litert_interpreter(versioned(name, versions.newest(name)))
        with pytest.raises((ValueError, RuntimeError), match="Didn't find op"):
            litert_interpreter(versioned(name, versions.newest(name) + 1))


def test_newer_versions_are_named_once_for_each_model(caplog):
    for content in (versioned("ADD", 6), versioned("ADD", 7, 4), versioned("ADD", 7, 4)):
        loader.load_bytes(content)
    (record,) = caplog.records
    assert record.name == "tflrun"
    assert "the schema has version 4 (known: 3), ADD has version 7 (known: 6)" in record.message


def test_no_public_model_is_too_new(public, caplog):
    assert [loader.load_file(path) for path in public.rglob("*.tflite")]
    assert not caplog.records
