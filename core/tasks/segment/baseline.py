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
_UNKNOWN_NAME = "baseline unknown"


def with_baseline(class_names: Sequence[str]) -> tuple[str, ...]:
    return class_names[0], f"new {class_names[1]}", f"usual {class_names[1]}", _UNKNOWN_NAME


def has_baseline(class_names: Sequence[str]) -> bool:
    return len(class_names) == 4 and class_names[UNKNOWN] == _UNKNOWN_NAME


class Baseline:
    """Water is usual where any of its masks has some."""

    def __init__(self, paths: Sequence[str], grid: Grid, allow_remote: bool) -> None:
        with ExitStack() as stack:
            overlays = (Overlay(path, grid, "the baseline", allow_remote=allow_remote) for path in paths)
            self._masks = [_Mask(stack.enter_context(closing(overlay))) for overlay in overlays]
            self._open = stack.pop_all()
        self.class_names = sorted({mask.class_name for mask in self._masks if mask.class_name})
        """What they are masks of, where they say."""

    def check_cover(self, box: Box) -> None:
        if not any(mask.overlay.covered_share(box) for mask in self._masks):
            raise ItemError("the baseline lies elsewhere, so no water could be told as new. Add another --baseline")

    def divided(self, box: Box, classes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """With class 1 as new, usual or unknown."""
        if not (found := classes == 1).any():
            return classes
        is_wet, is_dry = np.any([mask.wet_and_dry(mask.overlay.read(box)[found]) for mask in self._masks], axis=0)
        divided = classes.copy()
        divided[found] = np.where(is_wet, USUAL, np.where(is_dry, NEW, UNKNOWN))
        return divided

    def close(self) -> None:
        self._open.close()


class _Mask:
    """Of 0 and 1, or of 0 and 255, or one that mmtool wrote."""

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
        """0 is land even where it is declared as no data: such a mask has no other value for land."""
        is_known = ~self.overlay.is_nodata(values)
        is_wet, is_dry = is_known & np.isin(values, self._wet), values == 0
        if (strange := values[is_known & ~is_wet & ~is_dry & (values >= 0) & (values != 255)]).size:
            largest = max(float(strange.max()), *(self.overlay.values - {self.overlay.nodata, 255}))
            rule = (
                "'A>0.5'"
                if largest <= 1
                else "'A>50'"
                if largest > 50
                else "'A==N', with the class of usual water for N"
            )
            advice = f"Make it 1 for usual water and 0 for land, as with gdal_calc --calc {rule}"
            raise self.overlay.failure(f"it holds the value {strange.max():g}. {advice}")
        return is_wet, is_dry
