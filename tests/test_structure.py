"""The package's layers, and that what it declares is tested and documented."""

import ast
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from cases import CASES
from tflrun import loader
from tflrun.core.ir import type_name
from tflrun.kernels import select
from tflrun.ops import REGISTRY
from tflrun.verify import litert_bugs
from tools import operator_table

ROOT = Path(__file__).parent.parent
LAYERS = [
    "version errors redirect",
    "core",
    "loader metadata kernels",
    "ops labels",
    "compiler",
    "opencl",
    "runtime perf",
    "interpreter functional compiled_model",
    "verify model experimental",
    "tasks lite language",
    "predictor",
    "bulk",
    "evaluation",
    "cli",
    "__init__ __main__",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
ONLY_IMPORTER = {"tflite": "loader", "pyopencl": "opencl", "ai_edge_litert": "verify"}


@pytest.mark.parametrize("path", sorted((ROOT / "tflrun").rglob("*.py")), ids=lambda path: str(path.relative_to(ROOT)))
def test_a_module_imports_only_from_the_layers_above_it(path):
    own = path.relative_to(ROOT / "tflrun").parts[0].removesuffix(".py")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package, module, *_ = [
                    *filter(None, getattr(node, "module", "").split(".")),
                    *alias.name.split("."),
                    "",
                ]
                assert ONLY_IMPORTER.get(package, own) == own
                assert package != "tflrun" or module == own or DEPTH[module] < DEPTH[own], module


def test_no_folder_is_crowded():
    assert len(list((ROOT / "tflrun").glob("*.py"))) <= 14
    for top in ("tflrun", "tests", "tools"):
        sources = Counter(path.parent for path in (ROOT / top).rglob("*") if path.suffix in (".py", ".cl"))
        assert max(sources.values()) <= 24, sources.most_common(1)


def test_every_kernel_is_in_the_list_that_select_offers():
    sources = (path.read_text() for path in (ROOT / "tflrun/kernels").rglob("*.py"))
    defined = {name for text in sources for name in re.findall(r"class (\w+)\(Kernel\)", text)}
    assert defined - {kind.__name__ for kind in select.KERNELS} == {"Evaluate", "GenericElements", "GenericProduct"}


def test_every_declared_operator_and_type_has_a_case():
    graphs = (graph for case in CASES.values() for graph in loader.load_bytes(case.content).graphs)
    operators = [op for graph in graphs for op in graph.operators if op.name in REGISTRY]
    tested = {(op.name, type_name(x.dtype)) for op in operators if (x := op.optional(REGISTRY[op.name].main))}
    assert {(name, dtype) for name, definition in REGISTRY.items() for dtype in definition.dtypes} - tested == set()
    assert REGISTRY.keys() == {op.name for op in operators}


def test_known_litert_bugs_are_of_registered_operators():
    assert litert_bugs.FINDERS.keys() <= REGISTRY.keys()


def test_the_table_of_operators_is_current():
    assert operator_table.table() in (ROOT / "docs/operators.md").read_text()


def test_the_python_examples_in_the_docs_run_on_opencl(device, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("TFLRUN_DEVICE", device.name)
    pages = [
        re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    ]
    assert sum(map(len, pages)) >= 4
    for examples in pages:
        with mock.patch.dict(REGISTRY):
            exec("\n".join(examples), {})
