"""`tflrun inspect`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tflrun.cli.common import note, plan_options, print_json, print_table, say
from tflrun.errors import InputError, OperatorError

if TYPE_CHECKING:
    from tflrun.cli.feed import Request
    from tflrun.compiler.plan import Plan
    from tflrun.core.ir import Graph, Operand
    from tflrun.runtime.session import Session


_Findings = tuple[Mapping[int, "Operand"], list["Plan"], list[str]]  # tensors, plans and host operators


@click.command("inspect")
@plan_options
@click.option("--source", "step", type=click.IntRange(0), help="Print only the OpenCL program of this step.")
def command(model: Path, as_json: bool, step: int | None, **options: Any) -> None:
    """Show the tensors, the operators and the plan.

    INPUTS matter only if they decide shapes or branches.
    """
    from tflrun.cli.feed import Request
    from tflrun.kernels.codegen import entry

    request = Request(model, **options)
    interpreter, session, refusal = request.model.interpreter, request.session, None
    try:
        tables, plans, on_host = _ran(request) if request.files else _foreseen(session)
    except OperatorError as error:
        tables, plans, on_host, refusal = {}, [], [], error
    if step is not None:
        launches = [(launch, plan) for plan in plans for launch in plan.launches]
        if step >= len(launches):
            raise refusal or InputError(
                f"there is no step {step}: the plan on {interpreter.device_name} has {len(launches)}"
            )
        launch, plan = launches[step]
        source = entry.separate([launch], plan.places, plan.target)[0]
        if as_json:
            return print_json({"model": str(model), "step": step, "kernel": launch.name, "source": source})
        return click.echo(source)

    facts = {"model": str(model), "device": interpreter.device_name, **_tables(session.graph, tables), **_plans(plans)}
    facts |= {"host_operators": on_host, "signatures": interpreter.get_signature_list()}
    if session.device is None:
        facts["launches"] = 0
    if as_json:
        print_json(facts)
    else:
        _print(facts)
        if not refusal:
            say(f"Host operators: {', '.join(on_host) or 'none'}.")
    if refusal:
        raise refusal
    return None


def _ran(request: "Request") -> _Findings:
    from tflrun.runtime.stages import host_operators

    request.run_once()
    session, plans = request.session, [executor.plan for executor in request.executors()]
    return {i: session.operand(i) for i in session.graph.operands}, plans, host_operators(session.stages)


def _foreseen(session: "Session") -> _Findings:
    """Without building or running anything, unless the model has to initialise variables."""
    from tflrun.compiler.passes.prune import prune
    from tflrun.compiler.passes.specialize import specialize
    from tflrun.ops import REGISTRY
    from tflrun.ops.control import CONTROL

    flow, kinds = session.prepare()
    found = specialize(flow.graph, {i: kind[0] for i, kind in kinds.items()}, {}, {i: k[1] for i, k in kinds.items()})
    graph, plans = found.graph, []
    if found.pending or found.blocking:
        causes = [*(f"'{graph.operands[index].name}'" for index in found.pending), *map(str, found.blocking)]
        note(f"The plan depends on the values of {', '.join(causes)}: give input files to see it.")
    elif session.device:
        kept = {*graph.inputs, *graph.outputs} - flow.crossing
        plans.append(session.backend.plan(prune(graph), kept, flow.carried_by(graph)))
    left = (op for op in (*found.blocking, *found.waiting) if op.name in REGISTRY and op.name not in CONTROL)
    hosted = [op for op in left if REGISTRY[op.name].on_host(op)]
    on_host = [op.name for op in (hosted if session.device else (*graph.operators, *hosted))]
    return graph.operands, plans, list(dict.fromkeys(on_host))


def _tables(stored: "Graph", inferred: Mapping[int, "Operand"]) -> dict[str, Any]:
    from tflrun.core.ir import type_name

    tensors = []
    for index, operand in stored.operands.items():
        x, q = inferred.get(index, operand), operand.quantization
        quantization = q and {"scales": q.scales.tolist(), "zero_points": q.zero_points.tolist(), "axis": q.axis}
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
    from tflrun.compiler.plan import CONSTANTS

    if not plans:
        return {"steps": [], "launches": None, "memory": None}
    steps = [
        {
            "kernel": launch.name,
            "operators": step.describe(),
            "stage": stage,
            "shape": list(step.output.shape),
            "tiles": launch.tiles,
        }
        for stage, plan in enumerate(plans)
        for step, launch in zip(plan.program.steps, plan.launches)
    ]
    memory = {
        "activation_bytes": sum(plan.activation_bytes for plan in plans),
        "peak_live_bytes": max(plan.peak_bytes for plan in plans),
        "constant_bytes": sum(plan.sizes[CONSTANTS] for plan in plans),
    }
    return {"steps": steps, "launches": sum(plan.launch_count for plan in plans), "memory": memory}


def _print(facts: dict[str, Any]) -> None:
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
    if memory := facts["memory"]:
        steps = (
            (i, ", ".join(s["operators"]), s["shape"], s["kernel"], s["tiles"]) for i, s in enumerate(facts["steps"])
        )
        print_table(["#", "Operators", "Result", "Kernel", "Tiles"], steps, f"Plan on {facts['device']}")
        say(f"Steps: {len(facts['steps'])}. Launches: {facts['launches']}.")
        say(f"Activations: {memory['activation_bytes']:,} bytes.")
        say(f"Largest set of tensors alive at once: {memory['peak_live_bytes']:,} bytes.")
        say(f"Constants: {memory['constant_bytes']:,} bytes.")
    for key, names in facts["signatures"].items():
        say(f"Signature {key}: {', '.join(names['inputs'])} -> {', '.join(names['outputs'])}")
