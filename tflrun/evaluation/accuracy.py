"""The figures of a classifier, from its rankings of a data set's samples."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from tflrun.evaluation.dataset import Classes, subfolder

Rankings = Mapping[str, Sequence[int]]  # for each sample that could be read, the best classes


class Tally:
    def __init__(self, rankings: Rankings, classes: Classes, count: int, labels: Sequence[str] | None) -> None:
        self._classes, self._count, self._labels = classes, count, labels
        self._owners = {index: name for name, indices in classes.items() for index in indices}
        self._rankings = defaultdict[str, list[Sequence[int]]](list)
        for name, ranking in rankings.items():
            self._rankings[subfolder(name)].append(ranking)

    def figures(self) -> dict[str, Any]:
        rows = [self._class(name) for name in sorted(self._rankings, key=self._classes.__getitem__)]
        total = sum(row["count"] for row in rows)
        return {
            "accuracy": sum(row["correct"] for row in rows) / total,
            "top5": sum(self._right(name, 5) for name in self._rankings) / total,
            "balanced_accuracy": self.balanced,
            "chance": self.chance,
            "classes": rows,
        }

    @property
    def balanced(self) -> float:
        return fmean(self._right(name, 1) / len(rankings) for name, rankings in self._rankings.items())

    @property
    def chance(self) -> float:
        """The balanced accuracy of a guess, or of this model's own answers if they were dealt out at random."""
        if len(self._rankings) == 1:
            return 1 / self._count
        inside = (fmean(bool(x) and x[0] in self._owners for x in rankings) for rankings in self._rankings.values())
        return max(fmean(inside) / len(self._rankings), 1 / self._count)

    @property
    def is_near_chance(self) -> bool:
        chance = self.chance
        return self.balanced <= min(chance + 0.15 * (1 - chance), 3 * chance + 0.02)

    @property
    def is_shuffled(self) -> bool:
        """Whether the model tells the subfolders apart, but by other classes than theirs."""
        votes = {name: Counter(x[0] if x else -1 for x in rankings) for name, rankings in self._rankings.items()}
        favourites = {name: counts.most_common(1)[0] for name, counts in votes.items()}
        share = fmean(count / votes[name].total() for name, (_, count) in favourites.items())
        distinct = len({index for index, _ in favourites.values()})
        several = sum(counts.total() for counts in votes.values()) >= 2 * len(votes)
        return several and distinct >= max(0.8 * len(votes), 2) and share > max(0.6, self.balanced + 0.3)

    def _right(self, name: str, places: int) -> int:
        return sum(any(i in self._classes[name] for i in ranking[:places]) for ranking in self._rankings[name])

    def _class(self, name: str) -> dict[str, Any]:
        rankings, own, correct = self._rankings[name], self._classes[name], self._right(name, 1)
        answers = Counter(name if x and x[0] in own else self._name(x) for x in rankings)
        return {
            "name": name,
            "index": own[0],
            "count": len(rankings),
            "correct": correct,
            "accuracy": correct / len(rankings),
            "answers": dict(answers.most_common()),
        }

    def _name(self, ranking: Sequence[int]) -> str:
        if not ranking:
            return "NaN"
        label = self._labels[ranking[0]] if self._labels else ""
        return self._owners.get(ranking[0]) or label or f"class {ranking[0]}"
