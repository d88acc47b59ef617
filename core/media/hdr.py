"""Tone mapping HDR to sRGB, after ITU-R BT.2100 for the transfer functions and BT.2408 for the levels."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.float32]

PQ, HLG = HDR_TRANSFERS = (16, 18)
"""Their codes in ITU-T H.273, which FFmpeg and HEIF use."""
_REFERENCE_WHITE, _HLG_PEAK = 203, 1000
"""In cd/m2."""
_KNEE = 0.6
"""In units of reference white. Darker values stay as they are, and brighter ones are compressed into what is left."""
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def tone_mapped(signal: Floats, transfer: int, *, is_bt2020: bool = True) -> Image.Image:
    """`signal` is (height, width, RGB), from 0 to 1."""
    light = (_pq_light if transfer == PQ else _hlg_light)(signal.clip(0, 1)) / _REFERENCE_WHITE
    light = (light @ _TO_BT709.T).clip(0) if is_bt2020 else light
    # Reinhard's curve above a knee, on the largest channel, which keeps the hue.
    peak = light.max(axis=-1, keepdims=True).clip(_KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
    encoded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return Image.fromarray((encoded * 255).round().clip(0, 255).astype(np.uint8))


def _pq_light(signal: Floats) -> Floats:
    root = signal ** (32 / 2523)
    light: Floats = 10_000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return light


def _hlg_light(signal: Floats) -> Floats:
    """The inverse OETF, and then the OOTF with its system gamma of 1.2."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    light: Floats = _HLG_PEAK * scene * (scene @ _LUMINANCE)[..., None] ** 0.2
    return light
