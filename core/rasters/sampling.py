"""A sample of a scene's values, from which its band order and scale are decided."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtool.core.rasters.grid import Box
from mmtool.core.rasters.scene import Scene

_SAMPLE_SIDE = 96
_SAMPLES_A_SIDE = 6


def sample_of(scene: Scene, box: Box) -> NDArray[Any]:
    """(bands, pixels) of valid values from all over the box. Empty only if the box has no valid pixel."""
    tall, wide = min(box.height, _SAMPLE_SIDE), min(box.width, _SAMPLE_SIDE)
    tops, lefts = (
        np.linspace(start, start + size - side, min(_SAMPLES_A_SIDE, -(-size // side))).astype(int).tolist()
        for start, size, side in ((box.top, box.height, tall), (box.left, box.width, wide))
    )
    sample = np.concatenate(
        [_valid_values(scene, Box(top, left, tall, wide)) for top in tops for left in lefts], axis=1
    )
    for strip in box.strips():  # a sliver of data may lie between the samples
        if sample.size:
            break
        sample = _valid_values(scene, strip)
    return sample


def _valid_values(scene: Scene, box: Box) -> NDArray[Any]:
    pixels = scene.read(*box)
    return pixels.values[:, pixels.valid().all(axis=0)]
