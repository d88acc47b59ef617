"""Cloud and cloud shadow, from a product's quality layer."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.overlay import Overlay

Flags = NDArray[np.bool_]

_BINARY = "binary"
_RULES: Mapping[str, Callable[[NDArray[np.uint16]], Flags]] = {
    "SCL": lambda codes: (codes == 3) | ((codes >= 8) & (codes <= 10)),  # shadow; cloud, likely or sure; thin cirrus
    "Fmask": lambda codes: (codes & 0b1010 > 0) & (codes != 255),  # bit 1 is cloud, and bit 3 shadow
    "QA_PIXEL": lambda codes: codes & 0b11000 > 0,  # bit 3 is cloud, and bit 4 shadow
    "MSK_CLASSI": lambda codes: codes == 1,  # its first band is opaque cloud
    _BINARY: lambda codes: codes > 0,
}


@dataclass(frozen=True)
class CloudLayer:
    path: str
    kind: str
    band: int = 1
    allow_remote: bool = False

    @property
    def name(self) -> str:
        return os.path.basename(self.path) if self.kind == _BINARY else self.kind


def kind_named(text: str) -> str | None:
    kinds = (kind for kind in _RULES if kind != _BINARY)
    return next((kind for kind in kinds if re.search(rf"(?<![a-z]){kind}(?![a-z])", text, re.IGNORECASE)), None)


def given_layer(path: str, grid: Grid, allow_remote: bool) -> CloudLayer:
    """For --cloud-mask: a quality layer under any name, or a mask of 0 and 1."""
    with closing(Overlay(path, grid, "the cloud mask", allow_remote=allow_remote)) as overlay:
        values = overlay.values - {overlay.nodata}
        kind = kind_named(overlay.dataset.descriptions[0] or "") or kind_named(os.path.basename(path))
        if overlay.dataset.count > 1 and kind != "MSK_CLASSI":
            raise overlay.failure(f"it has {overlay.dataset.count} bands, and not one")
        if values <= {0, 1, 255} and (values - {0} or not kind) and kind != "MSK_CLASSI":
            kind = _BINARY
        elif not kind and values <= set(range(12)) and max(values) > 4:
            kind = "SCL"
        elif not kind and overlay.dataset.dtypes[0] == "uint16" and all(int(v) & 0xFF00 for v in values - {0, 1}):
            kind = "QA_PIXEL"
        if kind is None:
            raise overlay.failure(
                f"it holds values from {min(values):g} to {max(values):g}. "
                "Give a mask of 0 for clear and 1 for cloud, or put SCL, Fmask or QA_PIXEL in its name"
            )
        return CloudLayer(path, kind, 1, allow_remote)


class Clouds:
    """With several dates, a pixel is hidden if it is on any."""

    def __init__(self, layers: Sequence[CloudLayer], grid: Grid) -> None:
        with ExitStack() as stack:
            self._layers = []
            for own in layers:
                overlay = Overlay(own.path, grid, "the quality layer", band=own.band, allow_remote=own.allow_remote)
                self._layers.append((own.kind, stack.enter_context(closing(overlay))))
            self._open = stack.pop_all()

    def read(self, box: Box) -> Flags:
        hidden = np.zeros((box.height, box.width), bool)
        for strip in box.strips() if self._layers else ():
            for kind, overlay in self._layers:
                values = overlay.read(strip)
                is_fill = overlay.is_nodata(values)
                if kind == _BINARY and not overlay.marks_with_255:
                    is_fill |= values == 255
                values[is_fill] = 0
                hidden[strip.top - box.top :][: strip.height] |= _RULES[kind](values.astype(np.uint16))
        return hidden

    def check_cover(self, box: Box) -> list[str]:
        """Where a layer does not reach, clouds would pass unseen. Returns a warning for each that leaves much out."""
        warnings = []
        for _, overlay in self._layers:
            if (share := overlay.covered_share(box)) == 0:
                raise overlay.failure("it lies elsewhere. Name another with --cloud-mask, or add --no-cloud-mask")
            if share < 0.95:
                warnings.append(f"the quality layer covers only {share:.0%} of the scene")
        return warnings

    def close(self) -> None:
        self._open.close()
