"""One model under evaluation: how it is fed, what it answers for a data set, and why that may be poor."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tflrun.bulk import pool
from tflrun.errors import InputError
from tflrun.evaluation import scaling
from tflrun.evaluation.accuracy import Rankings, Tally
from tflrun.evaluation.dataset import Classes, Dataset
from tflrun.evaluation.scores import Scores
from tflrun.model import Model
from tflrun.predictor import Predictor
from tflrun.predictor.runner import Arrays
from tflrun.tasks.feeding import Sample

Progress = Callable[[Iterable[Any], int, str], Any]  # gives a generator of the items, and shows how far it is

_TRIAL = 100  # samples on which other scalings are tried


class Candidate:
    """`host` is the model on NumPy, and only describes it. `classes` are None if accuracy cannot be had."""

    def __init__(
        self, path: Path, host: Model, data: Dataset, scores: Scores | None, classes: Classes | None, **choices: Any
    ) -> None:
        self.path, self.host, self.scores, self._data, self._classes = path, host, scores, data, classes
        self.predictor = Predictor(path, **choices, **scores.choices if scores else {"task": "raw"})
        self.predictor.feeder.inputs = [scaling.QuantisingSpec(**vars(spec)) for spec in self.predictor.feeder.inputs]
        self.rankings: dict[str, Sequence[int]] = {}
        self.errors: dict[str, str] = {}

    def feed(self, name: str) -> Arrays | None:
        sample = self.predictor.feeder.sample(self._data.folder / name)
        if isinstance(sample, Sample):
            return self.predictor.feeder.complete(sample)
        self.errors[name] = sample
        return None

    def classify(self, workers: int | None, progress: Progress) -> None:
        assert self.scores is not None
        names = self._data.names
        results = pool.results(self.predictor, self._data.folder, names, len(names), workers)
        with closing(results), closing(progress(results, len(names), self.path.name)) as shown:
            for name, result in shown:
                if "outputs" in result:
                    self.rankings[name] = self.scores.ranking(result)
                else:
                    self.errors[name] = result["error"]
        if not self.rankings:
            raise InputError(f"{self.path} could run on no file; the first failure: {self.errors[names[0]]}")

    def tally(self, rankings: Rankings) -> Tally:
        assert self.scores is not None and self._classes is not None
        return Tally(rankings, self._classes, self.scores.count, self.scores.labels)

    def warning(self, tally: Tally) -> str | None:
        """The likely cause of an accuracy that no trained model has."""
        if tally.is_shuffled:
            return "it tells the subfolders apart, but by other classes than theirs: check their order with --labels"
        if not tally.is_near_chance:
            return None
        finding = f"its accuracy is near chance ({tally.chance:.1%})"
        if self._data.of_arrays or scaling.picture_input(self.host) is None:
            return f"{finding}: check the order of the classes with --labels, and how the inputs were prepared"
        names = self._data.spread(_TRIAL, list(self.rankings))
        trials = [(trial, usual) for usual in scaling.USUAL if (trial := self._trial(usual, names))]
        best, usual = max(trials, key=lambda pair: pair[0].balanced, default=(tally, {}))
        if best.is_near_chance or best.balanced < tally.balanced + 0.2:
            return f"{finding}: --mean and --std may be wrong, though no usual pair helps; or check --labels and --bgr"
        return (
            f"{finding}, so --mean and --std seem wrong. With {scaling.as_options(usual)} "
            f"it is {best.figures()['accuracy']:.0%} on {len(names)} of the files"
        )

    def _trial(self, usual: scaling.Scaling, names: Sequence[str]) -> Tally | None:
        assert self.scores is not None
        try:
            feeder = self.predictor.with_choices(**usual).feeder
        except InputError:  # three means for one channel
            return None
        results = zip(names, self.predictor.results(feeder.sample(self._data.folder / name) for name in names))
        rankings = {name: self.scores.ranking(result) for name, result in results if "outputs" in result}
        return self.tally(rankings) if rankings else None
