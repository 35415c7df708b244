"""`tflrun profile`."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import note, plan_options, print_json, print_table, say


@click.command("profile")
@plan_options
@click.option(
    "--trace",
    "--output",
    "trace",
    type=click.Path(path_type=Path),
    help="Where to write the trace for Perfetto. [default: MODEL.trace.json, here]",
)
def command(model: Path, as_json: bool, trace: Path | None, **options: Any) -> None:
    """Show each kernel's time, and write a trace."""
    from tflrun.cli.feed import Request
    from tflrun.core import files
    from tflrun.perf import profile, roofline

    request = Request(model, **options)
    device = request.require_device()
    request.run_once()
    executors, ceilings, kernels = request.executors(), roofline.measure(device), list[dict[str, Any]]()
    for stage, executor in enumerate(executors):
        plan = executor.plan.with_steps()
        start = max((k["start_us"] + k["time_us"] for k in kernels), default=0)
        kernels += [
            {
                "kernel": spec.name,
                "operators": step.describe(),
                "stage": stage,
                "start_us": start + span.start,
                "time_us": span.end - span.start,
                "roofline_share": ceilings.step(step, plan.target.batch) / max(span.end - span.start, 1e-3),
            }
            for step, spec, span in zip(plan.steps, plan.specs, profile.spans(executor))
        ]
    floors = [roofline.floor(executor.plan.with_steps(), device, ceilings) for executor in executors]
    terms = {term.name: sum(asdict(floor)[term.name] for floor in floors) for term in fields(roofline.Floor)}
    total, device_us = sum(floor.total for floor in floors), sum(map(profile.device_microseconds, executors))
    trace = trace or Path(f"{model.stem}.trace.json")
    with files.replacing(trace) as file:
        file.write(json.dumps({"traceEvents": _events(kernels)}).encode())
    note(f"Wrote {trace}; open it at https://ui.perfetto.dev")
    if as_json:
        totals = {"device": device.name, "device_us": device_us, "floor_us": {**terms, "total": total}}
        return print_json({"model": str(model), **totals, "kernels": kernels, "trace": str(trace)})
    rows = (
        (i, f"{k['time_us']:.1f}", f"{k['roofline_share']:.1%}", ", ".join(k["operators"]), k["kernel"])
        for i, k in enumerate(kernels)
    )
    print_table(["#", "µs", "Roofline", "Operators", "Kernel"], rows, f"{model.name} on {device.name}")
    say(f"On the device: {device_us:.1f} µs. Launches: {sum(executor.plan.launch_count for executor in executors)}.")
    listed = ", ".join(f"{name} {time:.1f}" for name, time in terms.items())
    return say(f"Floor from host to host: {total:.1f} µs ({listed}).")


def _events(kernels: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Chrome's trace format. Steps that overlap go on different tracks."""
    events, busy_until = [], list[float]()
    for kernel in sorted(kernels, key=lambda kernel: kernel["start_us"]):
        start, time = kernel["start_us"], kernel["time_us"]
        track = next((i for i, end in enumerate(busy_until) if end <= start + 1e-6), len(busy_until))
        busy_until[track : track + 1] = [start + time]
        events.append(
            {
                "name": ", ".join(kernel["operators"]),
                "ph": "X",
                "ts": start,
                "dur": time,
                "pid": 1,
                "tid": track + 1,
                "args": kernel,
            }
        )
    return events
