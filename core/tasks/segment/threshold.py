"""`--threshold`: where an index or a class's probability is cut."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import UsageError, require
from mmtool.core.rasters.tiling import Floats

OTSU = "otsu"
_BINS = 2000
_LEAST_SEPARATION = 0.7
"""The least ratio of between-class to total variance. A single bell curve, cut in two, gives 0.64."""


@dataclass(frozen=True)
class Threshold:
    level: float | None
    """None means that Otsu's method picks the level for each scene."""
    class_name: str = ""

    @classmethod
    def parse(cls, value: str | float) -> "Threshold":
        name, _, text = str(value).rpartition("=")
        try:
            level = None if text.strip().lower() == OTSU else float(text)
        except ValueError:
            raise UsageError(f"--threshold takes a number, otsu, or CLASS=NUMBER, and not {value!r}.") from None
        require(level is None or -1 < level < 1, "--threshold must be below 1, and above -1 for an index or else 0.")
        return cls(level, name.strip())

    @property
    def setting(self) -> str | float:
        level = OTSU if self.level is None else self.level
        return f"{self.class_name}={level}" if self.class_name else level

    def bound(self, class_names: Sequence[str], is_index: bool) -> "Cut":
        numbers = {name.casefold(): n for n, class_name in enumerate(class_names) for name in (str(n), class_name)}
        number = numbers.get(self.class_name.casefold() or ("1" if len(class_names) == 2 else ""))
        if number is None or (is_index and number != 1):
            listed = ", ".join(class_names[is_index:][:20])
            raise UsageError(f"--threshold needs one of the classes {listed}, as in '{class_names[-1]}=0.3'.")
        require(is_index or self.level is None or self.level > 0, "--threshold is a probability: above 0, and below 1.")
        return Cut(number, self.level, is_index)


@dataclass(frozen=True)
class Cut:
    """A pixel is of class `number` where its value is above the level, and else of the likeliest other class."""

    number: int
    level: float | None
    is_index: bool

    def split(self, scores: Floats) -> tuple[Floats, NDArray[np.uint8]]:
        """Each pixel's value to compare with the level, and its likeliest class other than `number`."""
        others = scores.copy()
        others[self.number] = -np.inf
        return (scores[1] if self.is_index else softmax(scores)[self.number]), first_largest(others)

    def by_otsu(self, batches: Iterable[Floats]) -> tuple[float, list[str]]:
        """Otsu's threshold for these values. If they form only one group, the default level and a warning."""
        lowest, default_level = (-1.0, 0.0) if self.is_index else (0.0, 0.5)
        unimodal_warning = [f"the ground is of one kind, so the threshold is {default_level:g} and not Otsu's"]
        counts = sum(
            (np.histogram(values.clip(lowest, 1), _BINS, (lowest, 1))[0] for values in batches), np.zeros(_BINS)
        )
        edges = np.linspace(lowest, 1, _BINS + 1)
        if np.count_nonzero(counts) < 2:
            return default_level, unimodal_warning if counts.any() else []
        shares, centres = counts / counts.sum(), (edges[:-1] + edges[1:]) / 2
        mean, below, moment = shares @ centres, shares.cumsum()[:-1], (shares * centres).cumsum()[:-1]
        is_split = (counts.cumsum()[:-1] > 0) & (counts.cumsum()[:-1] < counts.sum())
        between = np.divide((mean * below - moment) ** 2, below * (1 - below), np.zeros(_BINS - 1), where=is_split)
        best = np.flatnonzero(np.isclose(between, between.max(), rtol=1e-12, atol=0))
        best_bin = int(best[len(best) // 2])  # the middle of a gap between the groups
        level = round(float(edges[best_bin + 1]), 6)
        lower, upper = moment[best_bin] / below[best_bin], (mean - moment[best_bin]) / (1 - below[best_bin])
        is_one_group = between[best_bin] < _LEAST_SEPARATION * (shares @ (centres - mean) ** 2)
        return (default_level, unimodal_warning) if is_one_group or not lower < default_level < upper else (level, [])


def softmax(scores: Floats) -> Floats:
    odds = np.exp(scores - scores.max(axis=0))
    return np.asarray(odds / odds.sum(axis=0))


def first_largest(scores: Floats) -> NDArray[np.uint8]:
    """argmax over the first axis, where numpy's own is several times slower."""
    best, classes = scores[0], np.zeros(scores.shape[1:], np.uint8)
    for number in range(1, len(scores)):
        np.putmask(classes, scores[number] > best, number)
        best = np.maximum(best, scores[number])
    return classes
