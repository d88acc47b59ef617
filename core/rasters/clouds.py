"""Cloud and cloud shadow, from a product's quality layer."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.overlay import Overlay

Flags = NDArray[np.bool_]

CLOUD, FILL = 1, 2
"""What `Clouds.read` says of a pixel that is not clear. Under fill, the bands' values are not sound either."""
_QA60 = {0, 1024, 2048, 3072}
_BINARY, _CLASSIC_FMASK = "binary", "Fmask classes"


class _Rule(NamedTuple):
    is_cloud: Callable[[NDArray[np.uint16]], Flags]
    is_fill: Callable[[NDArray[np.uint16]], Flags]
    largest: int


_RULES = {
    # 3 is shadow, 8 and 9 are cloud, and 10 is thin cirrus. 0 is no data, and 1 a defective pixel.
    "SCL": _Rule(lambda codes: (codes == 3) | ((codes >= 8) & (codes <= 10)), lambda codes: codes < 2, 11),
    "Fmask": _Rule(lambda codes: codes & 0b1010 > 0, lambda codes: codes == 255, 255),  # bit 1 is cloud, and 3 shadow
    "QA_PIXEL": _Rule(
        lambda codes: codes & 0b11000 > 0, lambda codes: codes == 1, 65535
    ),  # bit 3 is cloud, and 4 shadow
    "MSK_CLASSI": _Rule(lambda codes: codes == 1, lambda codes: codes > 1, 255),  # its first band is opaque cloud
    _CLASSIC_FMASK: _Rule(lambda codes: (codes == 2) | (codes == 4), lambda codes: codes == 255, 255),
    _BINARY: _Rule(lambda codes: codes > 0, lambda codes: np.zeros(codes.shape, bool), 65535),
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
    kinds = (kind for kind in _RULES if kind not in (_BINARY, _CLASSIC_FMASK))
    return next((kind for kind in kinds if re.search(rf"(?<![a-z]){kind}(?![a-z])", text, re.IGNORECASE)), None)


def given_layer(path: str, grid: Grid, allow_remote: bool) -> CloudLayer:
    """For --cloud-mask: a quality layer under any name, or a mask of 0 and 1."""
    with closing(Overlay(path, grid, "the cloud mask", allow_remote=allow_remote)) as overlay:
        values = overlay.values - {overlay.nodata}
        kind = kind_named(overlay.dataset.descriptions[0] or "") or kind_named(os.path.basename(path))
        if overlay.dataset.count > 1 and kind != "MSK_CLASSI":
            raise overlay.failure(f"it has {overlay.dataset.count} bands, and not one")
        is_binary = values <= {0, 1, 255} and (values - {0} or not kind) and kind != "MSK_CLASSI"
        if is_binary or (not kind and values <= _QA60):
            kind = _BINARY
        elif (
            kind == "Fmask" and 4 in values and values <= {*range(5), 255}
        ):  # the program's own output, and not HLS's bits
            kind = _CLASSIC_FMASK
        elif not kind and values <= set(range(12)) and max(values) > 4:
            kind = "SCL"
        elif (
            not kind
            and overlay.dataset.dtypes[0] == "uint16"
            and all(int(v) & 0xFF00 and int(v) & 0xFF for v in values - {0, 1})
        ):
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

    def read(self, box: Box) -> NDArray[np.uint8]:
        """0 where it is clear, and else `CLOUD` or `FILL`."""
        found = np.zeros((box.height, box.width), np.uint8)
        for strip in box.strips() if self._layers else ():
            own = found[strip.top - box.top :][: strip.height]
            for kind, overlay in self._layers:
                np.maximum(own, _flags(kind, overlay, overlay.read(strip)), out=own)
        return found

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


def _flags(kind: str, overlay: Overlay, values: NDArray[np.float32]) -> NDArray[np.uint8]:
    rule, is_missing = _RULES[kind], overlay.is_nodata(values)
    if kind == _BINARY and not overlay.marks_with_255:
        is_missing |= values == 255
    is_declared_fill = is_missing & (values == 0 if kind == "SCL" else values > 0) & (kind != _BINARY)
    values[is_missing] = 0
    codes = values.clip(0, rule.largest).astype(np.uint16)
    if (wrong := values[codes != values]).size:
        raise overlay.failure(
            f"it holds {wrong[0]:g}, which is no code of {kind}; it may have been scaled with the bands. "
            "Name the original with --cloud-mask, or add --no-cloud-mask"
        )
    is_fill = is_declared_fill | (rule.is_fill(codes) & ~is_missing)
    return np.maximum(rule.is_cloud(codes) * np.uint8(CLOUD), is_fill * np.uint8(FILL))
