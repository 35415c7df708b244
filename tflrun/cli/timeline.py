"""`tflrun MODEL RECORDING`: a progress bar, the file that is asked for, and then a timeline or JSON."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import click
import numpy as np

from tflrun.cli.common import note, printable, say
from tflrun.core.files import to_json
from tflrun.core.progress import reserved
from tflrun.model import distinct
from tflrun.predictor import Predictor
from tflrun.predictor.timeline import Timeline, clock
from tflrun.tasks.feeding import Sample
from tflrun.tasks.sinks import Moment, Sink, arrays, lines

_BAR = 10  # characters for a score of 1


def follow(
    predictor: Predictor, sample: Sample, output: Path | None, heading: dict[str, Any], as_json: bool
) -> dict[str, Any]:
    """Gives the answer for the whole. What is printed waits on disk, so that memory does not grow with it."""
    suffix, whole = output.suffix.lower() if output else "", dict[str, np.ndarray]()
    timeline, start, notes = predictor.timeline(sample, suffix == ".npz"), time.perf_counter(), list[str]()
    names = distinct(predictor.reader.names, "output")
    with TemporaryFile("w+", encoding="utf-8") as spool:
        with ExitStack() as stack:
            sinks = [stack.enter_context(_progress(timeline))] if sys.stderr.isatty() else []
            if output and suffix == ".npz":
                stacked = [f"{timeline.key}/{name}" for name in distinct(["start", *names], "output")]
                sinks.append(stack.enter_context(arrays.writing(output, stacked, whole)))
            elif output and suffix == ".mp4":
                from tflrun.tasks.sinks import video

                sinks.append(stack.enter_context(video.writing(output, timeline.recording, notes)))
            elif output:
                sinks.append(stack.enter_context(lines.writing(output)))
            if as_json:
                sinks.append(lambda x: spool.write(f"{',' * (timeline.count > 1)}\n    {to_json(x.entry)}"))
            elif not output:
                sinks.append(stack.enter_context(_spans(spool)))
            for moment in stack.enter_context(closing(timeline.moments())):
                for sink in sinks:
                    sink(moment)
            answer, outputs = timeline.whole()
            whole.update(zip(names, outputs))
        notes = list(dict.fromkeys(filter(None, [predictor.reader.remark, *answer.notes, *notes])))
        for text in notes:
            note(text)
        if as_json:
            head = to_json(heading | {"notes": sample.notes + notes, **answer.result}, indent=2).removesuffix("\n}")
            click.echo(f'{head},\n  "{timeline.key}": [', nl=False)
        else:
            say(f"{Path(heading['model']).name} on {heading['device']}")
        spool.seek(0)
        while text := spool.read(1 << 20):
            click.echo(text, nl=False)
    if as_json:
        click.echo("\n  ]\n}")
    elif output:
        say(f"{output}: {timeline.count:,} {timeline.key} in {time.perf_counter() - start:.1f} s")
    return answer.result


@contextmanager
def _progress(timeline: Timeline) -> Iterator[Sink]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = BarColumn(), TaskProgressColumn(), "{task.completed:,.0f} s", TimeRemainingColumn()
    with reserved(), Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        task = progress.add_task("", total=None)
        yield lambda moment: progress.update(task, completed=moment.end, total=timeline.duration)


@contextmanager
def _spans(file: IO[str]) -> Iterator[Sink]:
    """A row for each stretch of time with one caption, and with the mean of its scores over time."""
    caption, start, end, total, seconds = "", 0.0, 0.0, 0.0, 0.0

    def write() -> None:
        score = total / seconds
        bar = "#" * round(_BAR * score) if 0 <= score <= 1 else ""
        shown = "" if np.isnan(score) else f"{score:6.2f} {bar:{_BAR}}"
        file.write(f"{clock(start):>10} - {clock(end):10} {shown:{7 + _BAR}} {printable(caption)}\n")

    def add(moment: Moment) -> None:
        nonlocal caption, start, end, total, seconds
        text, score = _caption(moment.entry)
        if seconds and text != caption:
            write()
            total = seconds = 0.0
        if not seconds:
            caption, start = text, moment.start
        end, length = moment.end, moment.end - moment.start
        total, seconds = total + score * length, seconds + length

    yield add
    write()


def _caption(entry: dict[str, Any]) -> tuple[str, float]:
    """An answer in a few words, and its best score or NaN."""

    def name(item: dict[str, Any]) -> str:
        return item["label"] or f"class {item['index']}"

    if "error" in entry:
        return entry["error"], np.nan
    if "segments" in entry:
        return ", ".join(map(name, sorted(entry["segments"][:3], key=lambda item: item["index"]))), np.nan
    if (items := entry.get("detections", entry.get("poses"))) is not None:
        counts = Counter(name(item) if "label" in item else "pose" for item in items)
        text = ", ".join(f"{count} {label}" for label, count in sorted(counts.items()))
        return text or "nothing", max((item.get("score", np.nan) for item in items), default=np.nan)
    if tops := [output["top"] for output in entry["outputs"] if "top" in output]:
        best = [top[0] for top in tops if top]
        return ", ".join(map(name, best)) or "nothing", best[0]["score"] if best else np.nan
    values = (value for output in entry["outputs"] for value in output.get("values", ()))
    text = " ".join(format(value, ".2g") if isinstance(value, float) else repr(value) for value in values)
    return text or "no scores: --labels or --task reads the outputs, and --output FILE.npz saves them", np.nan
