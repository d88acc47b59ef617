"""An image's layout of light and dark. Two photos of one subject have near embeddings, but seldom a like layout."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 8
LEAST_CORRELATION = 0.5
"""A copy that is cropped by a tenth nearly always has this much. Of unrelated photos, one pair in fourteen does."""


def layout_of(image: Image.Image) -> bytes:
    return image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3).convert("L").tobytes()


def are_alike(layout: NDArray[np.uint8], others: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """For each row of `others`. Images of one even shade are alike."""
    centred = np.vstack([layout, others]).astype(np.float32)
    centred -= centred.mean(1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1)
    is_even = lengths < SIDE
    correlates = centred[1:] @ centred[0] >= LEAST_CORRELATION * lengths[1:] * lengths[0]
    return np.asarray(np.where(is_even[0] | is_even[1:], is_even[0] & is_even[1:], correlates))
