"""Markdown tables and a chart from the JSON file of tools.large.bench. This needs no GPU.

python -m tools.large.report figures.json --chart large.png
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click

from tools.large.architectures import ARCHITECTURES

BATCH, MOBILENET_BATCH, PRODUCT_SIZE = 32, 64, 4096
PRODUCT = f"product_{PRODUCT_SIZE}"
COUNTERPARTS = {"exact": "float32", "fast": "tf32", "half": "float16"}  # PyTorch's mode for each precision
Figures = dict[str, Any]


def architecture(model: str) -> str | None:
    return next((name for name in ARCHITECTURES if model.startswith(name)), None)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    return f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|\n{''.join(lines)}" if lines else ""


def _cell(value: float, form: str = ",.0f") -> str:
    return "" if math.isnan(value) else format(value, form)


def _results(figures: Figures, **wanted: Any) -> list[Figures]:
    return [result for result in figures["results"] if wanted.items() <= result.items()]


def _time(figures: Figures, key: str, model: str, batch: int = 1, **wanted: str) -> float:
    """The shortest of the matching times, or NaN, which carries through to whatever is derived from it."""
    return min((r[key] for r in _results(figures, model=model, batch=batch, **wanted) if key in r), default=math.nan)


def _speedup(figures: Figures, peer: str, model: str, precision: str, batch: int = 1) -> float:
    key, theirs = ("host_us", {}) if peer == "litert" else ("device_us", {"mode": COUNTERPARTS[precision]})
    return _time(figures, key, model, batch, runner=peer, **theirs) / _time(figures, key, model, batch, mode=precision)


def _compared(figures: Figures, peer: str, batch: int = 1) -> list[str]:
    return [model for model in figures["models"] if _results(figures, model=model, runner=peer, batch=batch)]


def summary(figures: Figures) -> dict[str, Figures]:
    """Speed-ups over the models with float weights. `missing` names those whose case or peer gave no time."""
    found = {}
    for peer, batch in (("pytorch", 1), ("pytorch", BATCH), ("litert", 1)):
        models = [model for model in _compared(figures, peer, batch) if not figures["models"][model]["quantized"]]
        for precision in figures["precisions"]:
            ratios = {model: _speedup(figures, peer, model, precision, batch) for model in models}
            if known := {model: ratio for model, ratio in ratios.items() if not math.isnan(ratio)}:
                over = f"PyTorch {COUNTERPARTS[precision]}, batch {batch}" if peer == "pytorch" else "LiteRT's best"
                found[f"`{precision}` over {over}"] = {
                    "geometric_mean": geometric_mean(known.values()),
                    "least": min(known.values()),
                    "models": known,
                    "missing": sorted(ratios.keys() - known.keys()),
                }
    return found


def _beside_pytorch(figures: Figures, batch: int) -> str:
    pairs = [(precision, COUNTERPARTS[precision]) for precision in figures["precisions"]]
    rows = []
    for model in figures["models"]:
        if architecture(model) and _results(figures, model=model, batch=batch):
            rows.append([model])
            for pair in pairs:
                ours, theirs = (_time(figures, "device_us", model, batch, mode=mode) for mode in pair)
                rows[-1] += [_cell(ours), _cell(theirs), _cell(theirs / ours, ".2f")]
    header = [title for ours, theirs in pairs for title in (f"`{ours}`", f"PyTorch {theirs}", "Speed-up")]
    return table(f"Microseconds without transfers, batch {batch}", ["Model", *header], rows)


def _beside_litert(figures: Figures) -> str:
    rows = []
    for model in figures["models"]:
        if timed := [result for result in _results(figures, model=model) if "host_us" in result]:
            peers = [(result["host_us"], result["mode"]) for result in timed if result["runner"] == "litert"]
            rows.append([model, "{:,.0f} ({})".format(*min(peers)) if peers else ""])
            for precision in figures["precisions"]:
                ours = _time(figures, "host_us", model, mode=precision)
                rows[-1] += [_cell(ours), _cell(_speedup(figures, "litert", model, precision), ".2f")]
    header = [title for precision in figures["precisions"] for title in (f"`{precision}`", "Speed-up")]
    return table("Microseconds from host arrays to host arrays", ["Model", "LiteRT's best", *header], rows)


def _throughputs(figures: Figures) -> Iterator[list[str]]:
    cublas = _time(figures, "device_us", PRODUCT, runner="pytorch")
    for result in (result for result in figures["results"] if "device_us" in result):
        time, name = result["device_us"], "cuBLAS" if result["runner"] == "pytorch" else f"`{result['mode']}`"
        if result["model"] == PRODUCT:
            rate = f"{2 * PRODUCT_SIZE**3 / time / 1e6:.1f} TFLOP/s"
            yield [f"Float16 product of {PRODUCT_SIZE} cubed, {name}", _cell(time), rate, _cell(cublas / time, ".0%")]
        elif result["batch"] == MOBILENET_BATCH:
            rate = f"{MOBILENET_BATCH / time * 1e6:,.0f} images a second"
            yield [f"{result['model']} at batch {MOBILENET_BATCH}", _cell(time), rate, ""]


def _answers(figures: Figures) -> Iterator[list[str]]:
    def answer(result: Figures) -> str:
        error = [f"{result['error']:.1e}"] if "error" in result else []
        return ", ".join(error + [f"class {number}" for number in result.get("top_classes", ())])

    for model, batch in dict.fromkeys((r["model"], r["batch"]) for r in _results(figures, runner="tflrun")):
        groups = [_results(figures, model=model, batch=batch, mode=precision) for precision in figures["precisions"]]
        litert = [r for r in _results(figures, model=model, batch=batch) if r["mode"].startswith("xnnpack")][:1]
        if any(cells := ["".join(map(answer, group)) for group in (litert, *groups)]):
            yield [model, str(batch), *cells]


def tables(figures: Figures) -> str:
    means = [
        [measure, f"{x['geometric_mean']:.2f}", f"{x['least']:.2f}", str(len(x["models"])), ", ".join(x["missing"])]
        for measure, x in summary(figures).items()
    ]
    failures = [
        [r["model"], f"{r['runner']} {r['mode']}, batch {r['batch']}", r["failure"].replace("|", "\\|")]
        for r in figures["results"]
        if "failure" in r
    ]
    parts = [
        f"{figures['device']}\n",
        table(
            "Speed-ups on models with float weights", ["Measure", "Geometric mean", "Least", "Models", "Missing"], means
        ),
        _beside_pytorch(figures, 1),
        _beside_pytorch(figures, BATCH),
        _beside_litert(figures),
        table("Throughput without transfers", ["Case", "Microseconds", "Rate", "Of cuBLAS"], _throughputs(figures)),
        table(
            "Error over the output's norm (`exact` against XNNPACK, the others against `exact`), and top class",
            ["Model", "Batch", "XNNPACK", *(f"`{precision}`" for precision in figures["precisions"])],
            _answers(figures),
        ),
        table("Failures", ["Model", "Case", "Reason"], failures),
    ]
    return "".join(parts)


def draw(figures: Figures, path: Path) -> None:
    """A panel for each comparison, with a bar for the speed-up of each model and precision."""
    from matplotlib.figure import Figure

    titles = {
        ("pytorch", 1): "Over PyTorch, batch 1, no transfers",
        ("pytorch", BATCH): f"Over PyTorch, batch {BATCH}, no transfers",
        ("litert", 1): "Over LiteRT's best, host to host",
    }
    panels = {panel: models for panel in titles if (models := _compared(figures, *panel))}
    if not panels:
        raise click.ClickException("there is nothing to draw: no peer was measured")
    precisions, heights = figures["precisions"], [len(models) for models in panels.values()]
    colours, thickness = dict(zip(COUNTERPARTS, ("#b0b7bf", "#7fb0e8", "#1f6fd0"))), 0.8 / len(precisions)
    figure = Figure(figsize=(8, 0.8 + 0.6 * len(panels) + 0.45 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for axes, ((peer, batch), models) in zip(column, panels.items()):
        for i, precision in enumerate(precisions):
            ratios = [_speedup(figures, peer, model, precision, batch) for model in models]
            places = [row - 0.4 + (i + 0.5) * thickness for row in range(len(models))]
            label = f"{precision} (PyTorch: {COUNTERPARTS[precision]})"
            bars = axes.barh(places, ratios, thickness, color=colours[precision], label=label)
            axes.bar_label(bars, [_cell(ratio, ".2f") for ratio in ratios], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(models)), models, fontsize=9)
        axes.set_title(titles[peer, batch], loc="left", fontsize=10)
        axes.set_ylim(len(models) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Speed-up of tflrun on {figures['device']}", fontsize=11)
    figure.legend(*column[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--chart", type=Path, help="Draw the speed-ups in this PNG file.")
def main(path: Path, chart: Path | None) -> None:
    figures = json.loads(path.read_text())
    click.echo(tables(figures))
    if chart:
        draw(figures, chart)


if __name__ == "__main__":
    main()
