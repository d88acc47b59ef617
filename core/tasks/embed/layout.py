"""An image's layout of light and dark. Two photos of one subject have near embeddings, but seldom a like layout."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 8
LIKE, SAME = 0.5, 0.995
"""Correlations. A copy that is cropped by a tenth nearly always has the first, as one pair of unrelated photos in
fourteen does. A copy that is only resized or recompressed has the second."""


def layout_of(image: Image.Image) -> bytes:
    return image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3).convert("L").tobytes()


def correlations(layout: NDArray[np.uint8], others: NDArray[np.uint8]) -> NDArray[np.float32]:
    """With each row of `others`. Images of one even shade count as `LIKE` each other, and unlike all else."""
    centred = np.vstack([layout, others]).astype(np.float32)
    centred -= centred.mean(1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1)
    is_even = lengths < SIDE
    values = centred[1:] @ centred[0] / np.maximum(lengths[1:] * lengths[0], 1)
    return np.asarray(np.where(is_even[0] | is_even[1:], LIKE * (is_even[0] & is_even[1:]), values), np.float32)
