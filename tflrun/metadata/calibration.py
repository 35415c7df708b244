"""Score calibration: a sigmoid for each class, from the model's metadata, that makes the classes' scores comparable."""

import csv
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tflrun.errors import Invalid, require


def _log(x: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(x, 1e-16))  # the floor of the TFLite Task Library


_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda x: x,
    "log": _log,
    "inverse logistic": lambda x: _log(x) - _log(1 - x),
}


class Calibration:
    """From one output's metadata and the model's packed files. Raises `Invalid` if they are damaged.

    The file has a line for each class: `scale,slope,offset[,min_score]`, or nothing for the default score.
    """

    def __init__(self, metadata: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        options = metadata["calibration"]
        names = [file["name"] for file in metadata["files"] if file["kind"] == "score calibration"]
        require(names and names[0] in files, "its file is missing")
        require(options["transform"] in _TRANSFORMS, "its transform is unknown")
        self._transform, self._default = _TRANSFORMS[options["transform"]], options["default_score"]
        try:
            rows = list(csv.reader(files[names[0]].decode("utf-8-sig").splitlines()))
            self._sigmoids = {i: [*map(float, row), -np.inf][:4] for i, row in enumerate(rows) if row}
        except (ValueError, csv.Error) as error:
            raise Invalid(f"{names[0]!r} is damaged: {error}") from None
        require(rows and {*map(len, rows)} <= {0, 3, 4}, f"{names[0]!r} needs 3 or 4 numbers on a line")
        self.lines = len(rows)

    def __call__(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """`scores[i]` belongs to the class `classes[i]`."""
        rows = [self._sigmoids.get(i, (0, 0, 0, np.inf)) for i in classes.tolist()]
        scale, slope, offset, least = np.array(rows, np.float32).T
        with np.errstate(over="ignore", invalid="ignore"):
            calibrated = scale / (1 + np.exp(-(slope * self._transform(scores.astype(float)) + offset)))
        return np.where(scores < least, self._default, calibrated)
