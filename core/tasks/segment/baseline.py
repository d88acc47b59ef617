"""`--baseline`: telling new water from what is usually there."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.overlay import Overlay

NEW, USUAL, UNKNOWN = 1, 2, 3
RECEDED, NOT_SEEN_BEFORE = 3, 4
"""The last two classes with `--before`, which also knows where water has gone."""
_UNKNOWN_NAME = "baseline unknown"


def with_baseline(class_names: Sequence[str]) -> tuple[str, ...]:
    return class_names[0], f"new {class_names[1]}", f"usual {class_names[1]}", _UNKNOWN_NAME


def with_before(class_names: Sequence[str]) -> tuple[str, ...]:
    return *with_baseline(class_names)[:UNKNOWN], "receded", "unknown"


def unknown_class(class_names: Sequence[str]) -> int | None:
    """The class of water that may be new or usual. None unless the classes tell those apart."""
    if tuple(class_names[RECEDED:]) == ("receded", "unknown"):
        return NOT_SEEN_BEFORE
    return UNKNOWN if has_baseline(class_names) else None


def has_baseline(class_names: Sequence[str]) -> bool:
    return len(class_names) == 4 and class_names[UNKNOWN] == _UNKNOWN_NAME


class Baseline:
    """The baseline masks. Water counts as usual where any of them shows water."""

    def __init__(self, paths: Sequence[str], grid: Grid, allow_remote: bool) -> None:
        with ExitStack() as stack:
            overlays = (Overlay(path, grid, "the baseline", allow_remote=allow_remote) for path in paths)
            self._masks = [_Mask(stack.enter_context(closing(overlay))) for overlay in overlays]
            self._open = stack.pop_all()
        self.class_names = sorted({mask.class_name for mask in self._masks if mask.class_name})
        """The classes that the masks show, for masks whose tags name one."""

    def check_cover(self, box: Box) -> None:
        if not any(mask.overlay.covered_share(box) for mask in self._masks):
            raise ItemError("the baseline lies elsewhere, so no water could be told as new. Add another --baseline")

    def divided(self, box: Box, classes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The classes, with class 1 split into new, usual and unknown."""
        if not (is_water := classes == 1).any():
            return classes
        is_wet, is_dry = np.any([mask.wet_and_dry(mask.overlay.read(box)[is_water]) for mask in self._masks], axis=0)
        divided = classes.copy()
        divided[is_water] = np.where(is_wet, USUAL, np.where(is_dry, NEW, UNKNOWN))
        return divided

    def close(self) -> None:
        self._open.close()


class _Mask:
    """One baseline mask: 0 and 1, 0 and 255, or a mask that mmtool wrote."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        self.class_name: str | None = None
        if overlay.dataset.count > 1:
            raise overlay.failure(f"it has {overlay.dataset.count} bands, and a mask has one")
        self._wet = self._wet_values()
        self.wet_and_dry(np.array(sorted(overlay.values), np.float32))

    def _wet_values(self) -> list[int]:
        with suppress(LookupError, ValueError, TypeError):
            names = json.loads(self.overlay.dataset.tags()["CLASS_NAMES"])
            self.class_name = str(names[1])
            if has_baseline(names):
                return [NEW, USUAL, UNKNOWN]
            if len(names) > 2:
                raise self.overlay.failure(f"it has the classes {', '.join(names)[:200]}, and not two")
        return [255] if self.overlay.marks_with_255 else [1]

    def wet_and_dry(self, values: NDArray[np.float32]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which values are water and which are land.

        0 is land even if declared nodata: no other value can mean land.
        """
        has_data = ~self.overlay.is_nodata(values)
        is_wet, is_dry = has_data & np.isin(values, self._wet), values == 0
        if (unexpected := values[has_data & ~is_wet & ~is_dry & (values >= 0) & (values != 255)]).size:
            largest = max(float(unexpected.max()), *(self.overlay.values - {self.overlay.nodata, 255}))
            rule = (
                "'A>0.5'"
                if largest <= 1
                else "'A>50'"
                if largest > 50
                else "'A==N', with the class of usual water for N"
            )
            advice = f"Make it 1 for usual water and 0 for land, as with gdal_calc --calc {rule}"
            raise self.overlay.failure(f"it holds the value {unexpected.max():g}. {advice}")
        return is_wet, is_dry
