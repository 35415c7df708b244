"""`tflrun inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tflrun.cli.common import batch_option, model_options, note, print_json, print_table, say
from tflrun.errors import InputError, OperatorError

if TYPE_CHECKING:
    from tflrun.ir import Graph
    from tflrun.schedule import Plan


@click.command("inspect")
@model_options
@batch_option
@click.option("--source", "step", type=click.IntRange(0), help="Print only the OpenCL program of this step.")
def command(model: Path, inputs: tuple[Path, ...], seed: int, as_json: bool, step: int | None, **options: Any) -> None:
    """Show the tensors, the operators and the plan. INPUTS matter only if they decide shapes."""
    from tflrun.cli.feed import run_once
    from tflrun.interpreter import Interpreter
    from tflrun.kernels import entry
    from tflrun.passes.specialize import check_support, specialize

    interpreter = run_once(model, inputs, seed, **options)[0] if inputs else Interpreter(model, **options)
    session, plan, refusal = interpreter._session, None, None
    graph, pending = session.graph, tuple[int, ...]()
    try:
        check_support(graph)
        graph, pending = (session.last.graph, ()) if session.last else specialize(graph, session.shapes, {})
        if pending:
            names = ", ".join(f"'{graph.operands[index].name}'" for index in pending)
            note(f"The plan depends on the values of {names}: give input files to see it.")
        elif session.device:
            plan = session.plan(graph)
    except OperatorError as error:
        refusal = error
    if step is not None:
        if plan is None or step >= len(plan.launches):
            raise refusal or InputError(f"there is no step {step}")
        return click.echo(entry.separate([plan.launches[step]], plan.places, plan.target)[0])

    on_host = session.host_operators.values() if session.device else (op.name for op in graph.operators)
    facts = {"model": str(model), "device": interpreter.device_name, **_tables(session.graph, graph), **_plan(plan)}
    facts["host_operators"] = list(dict.fromkeys(on_host))
    if session.device is None:
        facts["launches"] = 0
    if as_json:
        print_json(facts)
    else:
        _print(facts)
    if refusal:
        raise refusal
    return None


def _tables(stored: "Graph", inferred: "Graph") -> dict[str, Any]:
    tensors = []
    for index, operand in stored.operands.items():
        x, q = inferred.operands.get(index, operand), operand.quantization
        quantization = q and {"scales": q.scales.tolist(), "zero_points": q.zero_points.tolist(), "axis": q.axis}
        kind = (
            "input"
            if index in stored.inputs
            else "output"
            if index in stored.outputs
            else "intermediate"
            if x.data is None
            else "constant"
        )
        tensors.append(
            {
                "index": index,
                "name": x.name,
                "dtype": x.unsupported or x.dtype.name,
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


def _plan(plan: "Plan | None") -> dict[str, Any]:
    from tflrun.schedule import CONSTANTS

    if plan is None:
        return {"steps": [], "launches": None, "memory": None}
    steps = [
        {"kernel": launch.name, "operators": step.describe(), "shape": list(step.output.shape), "tiles": launch.tiles}
        for step, launch in zip(plan.program.steps, plan.launches)
    ]
    memory = {
        "activation_bytes": plan.activation_bytes,
        "peak_live_bytes": plan.peak_bytes,
        "constant_bytes": plan.sizes[CONSTANTS],
    }
    return {"steps": steps, "launches": plan.launch_count, "memory": memory}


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
    say(f"Host operators: {', '.join(facts['host_operators']) or 'none'}.")
