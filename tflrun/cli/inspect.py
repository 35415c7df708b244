"""`tflrun inspect`."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tflrun.cli.common import note, plan_options, print_json, print_table, say
from tflrun.errors import InputError, OperatorError

if TYPE_CHECKING:
    from tflrun.cli.feed import Request
    from tflrun.compiler.plan import Plan
    from tflrun.core.ir import Graph, Operand
    from tflrun.runtime.open_model import OpenModel
    from tflrun.runtime.session import Session


_Findings = tuple[Mapping[int, "Operand"], list["Plan"], list[str]]  # tensors, plans and host operators
_LISTED_OPERATORS = 250  # a model with more gets a summary


@click.command("inspect")
@plan_options
@click.option("--source", "step", type=click.IntRange(0), help="Print only the OpenCL program of this step.")
@click.option("--full", is_flag=True, help="List every tensor, operator and step of a large model too.")
def command(model: Path, as_json: bool, step: int | None, full: bool, **options: Any) -> None:
    """Show the tensors, the operators and the plan, or for a large model a summary.

    INPUTS matter only if they decide shapes or branches.
    """
    from tflrun.cli.feed import Request
    from tflrun.compiler.layout import CONSTANTS
    from tflrun.kernels.codegen import entry

    parts, must_choose = _parts(model)
    if parts and not as_json and step is None:
        print_table(["Name", "Kind", "Bytes"], ([x["name"], x["kind"], f"{x['bytes']:,}"] for x in parts), "Bundle")
    if must_choose and step is None:
        advice = f"It holds several models: choose one as {model}#NAME."
        return print_json({"model": str(model), "parts": parts}) if as_json else say(advice)
    request = Request(model, **options)
    interpreter, session, refusal = request.model.interpreter, request.session, None
    try:
        tables, plans, on_host = _ran(request) if request.files else _foreseen(session)
    except OperatorError as error:
        tables, plans, on_host, refusal = {}, [], [], error
    if step is not None:
        specs = [(spec, plan) for plan in plans for spec in plan.specs]
        if step >= len(specs):
            raise refusal or InputError(
                f"there is no step {step}: the plan on {interpreter.device_name} has {len(specs)}"
            )
        spec, plan = specs[step]
        places = plan.layout.places | dict.fromkeys(plan.constants, entry.Place(CONSTANTS, 0))
        source = entry.separate([spec], places, plan.target)[0]
        if as_json:
            return print_json({"model": str(model), "step": step, "kernel": spec.name, "source": source})
        return click.echo(source)

    facts = {"model": str(model), "device": interpreter.device_name, **_tables(session.graph, tables), **_plans(plans)}
    facts |= {"host_operators": on_host, "signatures": interpreter.get_signature_list()}
    if parts:
        facts["parts"] = parts
    if session.device is None:
        facts["launches"] = 0
    elif plans:
        facts["memory"] |= _weights(interpreter.open_model, session, plans)
    if as_json:
        print_json(facts)
    else:
        _print(facts, full or len(facts["operators"]) <= _LISTED_OPERATORS)
        if not refusal:
            say(f"Host operators: {', '.join(on_host) or 'none'}.")
    if refusal:
        raise refusal
    return None


def _parts(path: Path) -> tuple[list[dict[str, Any]], bool]:
    """The parts of a bundle, and whether the path leaves open which of its models is meant."""
    from tflrun import loader
    from tflrun.loader import bundle

    file, name = loader.split_path(path)
    parts = bundle.parts(content, file) if bundle.is_bundle(content := loader.read_file(file)) else []
    listed = [{"name": part.name, "kind": part.kind, "bytes": len(part.content)} for part in parts]
    return listed, name is None and sum(part.kind == bundle.MODEL for part in parts) > 1


def _ran(request: "Request") -> _Findings:
    from tflrun.runtime.stages import host_operators

    request.run_once()
    session, plans = request.session, [executor.plan.with_steps() for executor in request.executors()]
    return {i: session.operand(i) for i in session.graph.operands}, plans, host_operators(session.stages)


def _foreseen(session: "Session", remark: Callable[[str], None] = note) -> _Findings:
    """Without building or running anything, unless the model has to initialise variables."""
    from tflrun.compiler.passes.specialize import specialize
    from tflrun.ops import REGISTRY
    from tflrun.ops.control import CONTROL

    staged, kinds = session.prepare()
    found = specialize(staged.graph, {i: kind[0] for i, kind in kinds.items()}, {}, {i: k[1] for i, k in kinds.items()})
    graph, plans = found.graph, []
    if found.pending or found.blocking:
        causes = [*(f"'{graph.operands[index].name}'" for index in found.pending), *map(str, found.blocking)]
        remark(f"The plan depends on the values of {', '.join(causes)}: give input files to see it.")
    elif session.device:
        plans.append(session.backend.plan(*staged.whole(graph)))
    left = (op for op in (*found.blocking, *found.waiting) if op.name in REGISTRY and op.name not in CONTROL)
    hosted = [op for op in left if REGISTRY[op.name].on_host(op)]
    on_host = [op.name for op in (hosted if session.device else (*graph.operators, *hosted))]
    return graph.operands, plans, list(dict.fromkeys(on_host))


def _tables(stored: "Graph", inferred: Mapping[int, "Operand"]) -> dict[str, Any]:
    from tflrun.core.ir import type_name

    tensors = []
    for index, operand in stored.operands.items():
        x, q = inferred.get(index, operand), operand.quantization
        quantization = q and {"scales": q.scales, "zero_points": q.zero_points, "axis": q.axis}
        kind = (
            "input"
            if index in stored.inputs
            else "output"
            if index in stored.outputs
            else "intermediate"
            if not x.is_constant
            else "constant"
        )
        tensors.append(
            {
                "index": index,
                "name": x.name,
                "dtype": x.unsupported or type_name(x.dtype),
                "shape": list(x.shape),
                "kind": kind,
                "quantization": quantization,
            }
        )
    operators = [
        {
            "index": op.index,
            "name": op.name,
            "inputs": [x.index if x else -1 for x in op.operands],
            "outputs": [x.index for x in op.outputs],
        }
        for op in stored.operators
    ]
    return {"inputs": list(stored.inputs), "outputs": list(stored.outputs), "tensors": tensors, "operators": operators}


def _plans(plans: list["Plan"]) -> dict[str, Any]:
    if not plans:
        return {"steps": [], "launches": None, "memory": None}
    steps = [
        {
            "kernel": spec.name,
            "operators": step.describe(),
            "stage": stage,
            "shape": list(step.output.shape),
            "tiles": spec.tiles,
        }
        for stage, plan in enumerate(plans)
        for step, spec in zip(plan.steps, plan.specs)
    ]
    memory = {
        "activation_bytes": sum(sum(plan.layout.sizes) for plan in plans),
        "peak_live_bytes": max(plan.layout.peak_bytes for plan in plans),
    }
    return {"steps": steps, "launches": sum(plan.launch_count for plan in plans), "memory": memory}


def _weights(model: "OpenModel", shown: "Session", plans: list["Plan"]) -> dict[str, int]:
    """The bytes on the device of these plans' constants, and of those of all signatures together."""
    everything = [*plans]
    for signature in model.model.signatures.values():
        if (session := model.session(signature.graph)) is not shown:
            with suppress(OperatorError):  # a signature that cannot run uploads nothing
                everything += _foreseen(session, lambda _: None)[1]
    return {
        key: model.backend.weights.needed_bytes(storage for plan in some for storage in plan.constants)
        for key, some in (("constant_bytes", plans), ("weight_bytes", everything))
    }


def _print(facts: dict[str, Any], in_full: bool) -> None:
    (_list if in_full else _summarise)(facts)
    if memory := facts["memory"]:
        say(f"Steps: {len(facts['steps'])}. Launches: {facts['launches']}.")
        say(f"Activations: {memory['activation_bytes']:,} bytes.")
        say(f"Largest set of tensors alive at once: {memory['peak_live_bytes']:,} bytes.")
        say(f"Weights on the device: {memory['weight_bytes']:,} bytes.")
    for key, names in facts["signatures"].items():
        inputs, outputs = (", ".join(x) if in_full else _abridged(x) for x in (names["inputs"], names["outputs"]))
        say(f"Signature {key}: {inputs} -> {outputs}")


def _abridged(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 6 else f"{', '.join(names[:3])} and {len(names) - 3} more"


def _summarise(facts: dict[str, Any]) -> None:
    alike: dict[tuple[str, str], list[str]] = {}
    for x in facts["tensors"]:
        if x["kind"] in ("input", "output"):
            alike.setdefault((x["kind"], f"{x['dtype']}{x['shape']}"), []).append(x["name"])
    print_table(
        ["Kind", "Type", "Names"], ((*key, _abridged(names)) for key, names in alike.items()), "Inputs and outputs"
    )
    print_table(["Operator", "Count"], Counter(op["name"] for op in facts["operators"]).most_common(), "Operators")
    if kernels := Counter(step["kernel"].partition("(")[0] for step in facts["steps"]):
        print_table(["Kernel", "Steps"], kernels.most_common(), f"Plan on {facts['device']}")
    say(f"Tensors: {len(facts['tensors']):,}. Operators: {len(facts['operators']):,}. --full lists them.")


def _list(facts: dict[str, Any]) -> None:
    def quantization(q: dict[str, Any] | None) -> str:
        if q is None:
            return ""
        return (
            f"scale {q['scales'][0]:.6g}, zero {q['zero_points'][0]}"
            if len(q["scales"]) == 1
            else f"per channel, axis {q['axis']}"
        )

    tensors = (
        (x["index"], x["name"], f"{x['dtype']}{x['shape']}", x["kind"], quantization(x["quantization"]))
        for x in facts["tensors"]
    )
    print_table(["#", "Name", "Type", "Kind", "Quantisation"], tensors, "Tensors")
    print_table(["#", "Operator", "Inputs", "Outputs"], (list(op.values()) for op in facts["operators"]), "Operators")
    if facts["memory"]:
        steps = (
            (i, ", ".join(s["operators"]), s["shape"], s["kernel"], s["tiles"]) for i, s in enumerate(facts["steps"])
        )
        print_table(["#", "Operators", "Result", "Kernel", "Tiles"], steps, f"Plan on {facts['device']}")
