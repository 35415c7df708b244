"""`tflrun profile`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import batch_option, executor_of, model_options, note, print_json, print_table, replacing, say


@click.command("profile")
@model_options
@batch_option
@click.option(
    "--trace",
    "--output",
    "trace",
    type=click.Path(path_type=Path),
    help="Where to write the trace for Perfetto. [default: MODEL.trace.json, here]",
)
def command(
    model: Path, inputs: tuple[Path, ...], seed: int, as_json: bool, trace: Path | None, **options: Any
) -> None:
    """Show each kernel's time and share of the roofline, and write a trace."""
    from tflrun import profiling, roofline
    from tflrun.cli.feed import run_once

    executor = executor_of(run_once(model, inputs, seed, **options)[0])
    plan, ceilings = executor.plan, roofline.measure(executor.device)
    kernels: list[dict[str, Any]] = [
        {
            "kernel": launch.name,
            "operators": step.describe(),
            "start_us": span.start,
            "time_us": span.end - span.start,
            "roofline_share": ceilings.step(step, plan.target.batch) / max(span.end - span.start, 1e-3),
        }
        for step, launch, span in zip(plan.program.steps, plan.launches, profiling.spans(executor))
    ]
    floor, device_us = roofline.floor(plan, executor.device, ceilings), profiling.device_microseconds(executor)
    trace = trace or Path(f"{model.stem}.trace.json")
    with replacing(trace) as file:
        file.write(json.dumps({"traceEvents": _events(kernels)}).encode())
    note(f"Wrote {trace}; open it at https://ui.perfetto.dev")
    if as_json:
        totals = {
            "device": executor.device.name,
            "device_us": device_us,
            "floor_us": {**asdict(floor), "total": floor.total},
        }
        return print_json({"model": str(model), **totals, "kernels": kernels, "trace": str(trace)})
    rows = (
        (i, f"{k['time_us']:.1f}", f"{k['roofline_share']:.1%}", ", ".join(k["operators"]), k["kernel"])
        for i, k in enumerate(kernels)
    )
    print_table(["#", "µs", "Roofline", "Operators", "Kernel"], rows, f"{model.name} on {executor.device.name}")
    say(f"On the device: {device_us:.1f} µs. Launches: {plan.launch_count}.")
    parts = ", ".join(f"{name} {time:.1f}" for name, time in asdict(floor).items())
    return say(f"Floor from host to host: {floor.total:.1f} µs ({parts}).")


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
