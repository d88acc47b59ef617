"""`--baseline`: telling new water from what is usually there."""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.overlay import Overlay

NEW, USUAL, UNKNOWN = 1, 2, 3
_UNKNOWN_NAME = "baseline unknown"


def with_baseline(class_names: Sequence[str]) -> tuple[str, ...]:
    return class_names[0], f"new {class_names[1]}", f"usual {class_names[1]}", _UNKNOWN_NAME


def has_baseline(class_names: Sequence[str]) -> bool:
    return len(class_names) == 4 and class_names[UNKNOWN] == _UNKNOWN_NAME


class Baseline:
    """A mask of 0 and 1, or of 0 and 255, or one that mmtool wrote."""

    def __init__(self, path: str, grid: Grid, allow_remote: bool) -> None:
        self._overlay = overlay = Overlay(path, grid, "the baseline", allow_remote=allow_remote)
        self.warnings: list[str] = []
        self.class_name: str | None = None
        """What it is a mask of, where it says."""
        self._compared = self._unknown = 0
        try:
            if overlay.dataset.count > 1:
                raise overlay.failure(f"it has {overlay.dataset.count} bands, and a mask has one")
            self._wet = self._wet_values()
            self._check(np.array(sorted(overlay.values), np.float32))
        except BaseException:
            overlay.close()
            raise
        if overlay.marks_with_255:
            self.warnings.append("the baseline holds only 0 and 255, so 255 is read as water")

    def compare(self, box: Box, classes: NDArray[np.uint8]) -> None:
        """Class 1 is divided in place."""
        if not (found := classes == 1).any():
            return
        values = self._overlay.read(box)[found]
        is_wet, is_dry = self._check(values)
        classes[found] = np.where(is_wet, USUAL, np.where(is_dry, NEW, UNKNOWN))
        self._compared += len(values)
        self._unknown += len(values) - int(is_wet.sum() + is_dry.sum())

    def doubts(self) -> list[str]:
        if self._unknown <= self._compared / 2:
            return self.warnings
        why = "; it declares 0 as no data" if self._overlay.nodata == 0 else ""
        return [
            *self.warnings,
            f"the baseline has no data under {self._unknown / self._compared:.0%} of the water{why}",
        ]

    def close(self) -> None:
        self._overlay.close()

    def _wet_values(self) -> list[int]:
        with suppress(LookupError, ValueError, TypeError):
            names = json.loads(self._overlay.dataset.tags()["CLASS_NAMES"])
            self.class_name = str(names[1])
            if has_baseline(names):
                return [NEW, USUAL, UNKNOWN]
            if len(names) > 2:
                raise self._overlay.failure(f"it has the classes {', '.join(names)[:200]}, and not two")
        return [255] if self._overlay.marks_with_255 else [1]

    def _check(self, values: NDArray[np.float32]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which are wet, and which dry."""
        is_known = ~self._overlay.is_nodata(values)
        is_wet, is_dry = is_known & np.isin(values, self._wet), is_known & (values == 0)
        if (strange := values[is_known & ~is_wet & ~is_dry & (values >= 0) & (values != 255)]).size:
            largest = max(float(strange.max()), *(self._overlay.values - {self._overlay.nodata, 255}))
            rule = (
                "'A>0.5'"
                if largest <= 1
                else "'A>50'"
                if largest > 50
                else "'A==N', with the class of usual water for N"
            )
            advice = f"Make it 1 for usual water and 0 for land, as with gdal_calc --calc {rule}"
            raise self._overlay.failure(f"it holds the value {strange.max():g}. {advice}")
        return is_wet, is_dry
