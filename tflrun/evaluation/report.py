"""An evaluation from start to end, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from tflrun.errors import InputError
from tflrun.evaluation import noise, scaling
from tflrun.evaluation.candidate import Candidate, Progress
from tflrun.evaluation.dataset import Dataset
from tflrun.evaluation.scores import Scores, fit_labels
from tflrun.model import load

_SAME_INPUT = 20  # dB; eight bits give 40 or more
_SAME_WEIGHTS = 3  # dB; even two bits give more


@dataclass
class Evaluation:
    data: Dataset
    opening: Mapping[str, Any]  # the keywords of `load`
    progress: Progress
    announce: Callable[[str], None]  # shows a note at once
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def candidates(
        self, paths: Sequence[Path], scalings: Sequence[scaling.Scaling], labels: Sequence[str] | None, **choices: Any
    ) -> list[Candidate]:
        """One model, or two twins. `scalings` has one entry for both, or one for each."""
        data, twins = self.data, len(paths) == 2
        hosts = [load(path, self.opening.get("signature"), device="numpy") for path in paths]
        found = self._scores(paths, [Scores.find(host, labels, len(data.subfolders)) for host in hosts])
        if data.loose:
            self._note(f"Files beside the subfolders have no class, and are left out ({data.loose:,}).")
        candidates = []
        for side, (path, host, scores) in enumerate(zip(paths, hosts, found)):
            classes = data.classes(scores.count, scores.labels, self._note) if scores and data.subfolders else None
            numbers, why = scalings[side % len(scalings)], None
            if twins and len(scalings) == 1 and not data.of_arrays:
                numbers, why = scaling.beside(host, hosts[1 - side], numbers)
            candidates.append(Candidate(path, host, data, scores, classes, **numbers, **self.opening, **choices))
            if why:
                self._note(f"{path}: {why}.")
            if not data.of_arrays and (chosen := candidates[-1].predictor.feeder.describe()):
                self._note(f"{f'{path}: pictures' if twins else 'Pictures'} are {chosen}.")
        return candidates

    def run(self, candidates: Sequence[Candidate], workers: int | None, layer_samples: int) -> dict[str, Any]:
        """All figures are of the samples that every model could run."""
        names, twins, classified = self.data.names, len(candidates) == 2, candidates[0].scores is not None
        for candidate in candidates if classified else ():
            candidate.classify(workers, self.progress)
            names = [name for name in names if name in candidate.rankings]
        if not names:
            raise InputError(f"no file suits both models: {next(iter(candidates[1].errors.values()))}")
        report, *others = (self._figures(candidate, names) for candidate in candidates)
        if twins:
            report |= {"against": others[0], "agreement": _agreement(names, *candidates) if classified else None}
            report |= self._layers(candidates, self.data.spread(layer_samples, names))
        errors = candidates[-1].errors | candidates[0].errors
        return report | {
            "folder": str(self.data.folder),
            "inputs": len(self.data.names),
            "failed": len(errors),
            "errors": [{"input": name, "error": errors[name]} for name in sorted(errors)],
            "notes": self.notes,
            "warnings": self.warnings,
        }

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.announce(text)

    def _scores(self, paths: Sequence[Path], found: Sequence[Scores | None]) -> Sequence[Scores | None]:
        """A twin without labels takes the other's. Twins that are no classifiers are compared by their layers."""
        first, last, folder = found[0], found[-1], self.data.folder
        if len(paths) == 1:
            if first is None:
                raise InputError(f"{paths[0]} is no classifier, so it has no accuracy; --against compares its layers")
            if not self.data.subfolders:
                raise InputError(f"{folder} needs a subfolder for each class, named after it")
            return found
        if first is None and last is None:
            self._note("The models are no classifiers, so only their layers are compared.")
            return found
        if first is None or last is None or abs(first.count - last.count) > 1:
            counts = (f"{path} has {f'{x.count} classes' if x else 'no classes'}" for path, x in zip(paths, found))
            raise InputError(f"the models are no twins: {', but '.join(counts)}")
        if not self.data.subfolders:
            self._note(f"{folder} has no subfolders for classes, so there is no accuracy.")
        return [replace(x, labels=x.labels or fit_labels(y.labels, x.count)) for x, y in ((first, last), (last, first))]

    def _figures(self, candidate: Candidate, names: Sequence[str]) -> dict[str, Any]:
        if candidate.scores is None or not self.data.subfolders:
            return {"model": str(candidate.path), "accuracy": None, "top5": None, "classes": []}
        tally = candidate.tally({name: candidate.rankings[name] for name in names})
        if warning := candidate.warning(tally):
            self.warnings.append(f"{candidate.path}: {warning}.")
        return {"model": str(candidate.path), **tally.figures()}

    def _layers(self, candidates: Sequence[Candidate], names: Sequence[str]) -> dict[str, Any]:
        noisy, precise = sorted(candidates, key=lambda candidate: noise.precision(candidate.host))
        report: dict[str, Any] = {"reference": str(precise.path), "layer_samples": 0, "layers": [], "worst_layer": None}
        if not names:
            return report

        def samples() -> Any:
            return (feeds for name in names if None not in (feeds := [noisy.feed(name), precise.feed(name)]))

        if not (probes := list(islice(samples(), noise.PROBES))):
            raise InputError(f"no file suits both models: {(noisy.errors | precise.errors)[names[0]]}")
        with load(noisy.path, **self.opening) as model, load(precise.path, **self.opening) as reference:
            comparison = noise.Comparison(model, reference, probes)
            with closing(self.progress(samples(), len(names), "layers")) as shown:
                for feeds in shown:
                    comparison.add(*feeds)
                    report["layer_samples"] += 1
        layers = comparison.layers()
        if comparison.unpaired:
            total = comparison.unpaired + len(layers)
            self._note(f"{comparison.unpaired} of the {total} layers of {noisy.path} have no match in its twin.")
        if poor := next((x for x in layers if x["index"] is None and x["snr_db"] < _SAME_INPUT), None):
            self.warnings.append(
                f"The twins get different inputs ({poor['snr_db']:.0f} dB): "
                "check --mean and --std, or --against-mean and --against-std."
            )
        lossy = [layer for layer in layers if layer["own_snr_db"] < noise.EXACT]
        if len(lossy) > 1 and median(layer["own_snr_db"] for layer in lossy) < _SAME_WEIGHTS:
            self.warnings.append("Most layers have as much noise as signal: the twins seem to be trained apart.")
        return report | {"layers": layers, "worst_layer": min(lossy, key=lambda x: x["own_snr_db"], default=None)}


def _agreement(names: Sequence[str], first: Candidate, second: Candidate) -> float:
    """The share of samples with the same best class. A twin may have a background class, or another order."""
    assert first.scores is not None and second.scores is not None
    ours: Sequence[Any] = first.scores.labels or ()
    theirs: Sequence[Any] = second.scores.labels or ()
    if not ours or not theirs or ours == theirs or not ({*ours} <= {*theirs} or {*theirs} <= {*ours}):
        ours, theirs = range(-first.scores.count, 0), range(-second.scores.count, 0)  # a background class comes first
    same = ([ours[i] for i in first.rankings[x][:1]] == [theirs[i] for i in second.rankings[x][:1]] for x in names)
    return sum(same) / len(names)
