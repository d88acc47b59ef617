"""Bit depth, colour profiles, transparency and HDR tone mapping."""

import io
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFilter

_WHITE, _GREY, _BLACK = (255, 255, 255), (128, 128, 128), (0, 0, 0)

Floats = NDArray[np.float32]

PQ, HLG = HDR_TRANSFERS = (16, 18)
"""The transfer functions' codes in ITU-T H.273, which FFmpeg and HEIF use."""
_REFERENCE_WHITE, _HLG_PEAK = 203, 1000
"""In cd/m2."""
_KNEE = 0.6
"""In units of reference white. Darker values stay as they are, and brighter ones are compressed into what is left."""
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Convert to 8-bit mode L, LA, RGB, RGBA or CMYK."""
    if image.mode.startswith(("I", "F")):
        return stretched(np.array(image, dtype=np.float32), image.mode == "F")
    if image.mode in ("L", "LA", "La", "1"):
        mode = "LA" if image.has_transparency_data else "L"
    elif image.mode == "CMYK":
        mode = "CMYK"
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert to opaque sRGB. A profile that is broken or does not fit the pixels is ignored, as viewers do."""
    alpha = None
    if image.mode in ("LA", "RGBA"):
        alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
    if profile and (transform := _transform(profile, image.mode)):
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None or alpha.getextrema() == (255, 255):
        return image
    return Image.composite(image, Image.new("RGB", image.size, _background_colour(image, alpha)), alpha)


def stretched(values: NDArray[np.float32], is_float: bool) -> Image.Image:
    """16-bit and float data seldom fill their type's range, so they are stretched from minimum to maximum."""
    valid = np.abs(values) < 1e38  # leaves out NaN, infinity and the usual float "no data" marks
    low, high = float(values.min(where=valid, initial=np.inf)), float(values.max(where=valid, initial=-np.inf))
    if not low < high:
        low, high = 0.0, (1.0 if is_float else 65535.0)
    values[~valid] = low
    values -= low
    values *= 255 / (high - low)
    return Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Without its one-pixel cache, a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, TypeError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":
        # The many copies of sRGB differ only by rounding. Leaving their pixels alone keeps float32 exact.
        levels = np.arange(0, 256, 15, dtype=np.uint8)
        probe = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
        if np.abs(np.asarray(transform.apply(Image.fromarray(probe)), dtype=np.int16) - probe).mean() < 0.5:
            return None
    return transform


def _background_colour(image: Image.Image, alpha: Image.Image) -> tuple[int, int, int]:
    """White, unless the outlines of the content are white too and would vanish."""
    size = (min(image.width, 512), min(image.height, 512))
    light = np.asarray(image.resize(size, Image.Resampling.NEAREST).convert("L"))
    alpha = alpha.resize(size, Image.Resampling.NEAREST)
    cover = np.asarray(alpha, dtype=np.float32)
    clear_nearby = np.asarray(alpha.filter(ImageFilter.MinFilter(3))) < 32
    outline = cover * clear_nearby
    if (cover < 32).mean() < 0.05 or outline[light > 220].sum() <= 0.3 * outline.sum():
        return _WHITE
    return _GREY if outline[light < 50].sum() > 0.15 * outline.sum() else _BLACK


def tone_mapped(signal: Floats, transfer: int, *, is_bt2020: bool = True) -> Image.Image:
    """Tone-map HDR to sRGB, with the transfer functions of ITU-R BT.2100 and the levels of BT.2408.

    `signal` is (height, width, RGB), from 0 to 1.
    """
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


@lru_cache(16)
def keeps_colours(mode: str, profile: bytes | None) -> bool:
    """Whether `to_srgb` moves no value by more than one, as with the many variants of sRGB's own profile."""
    levels = np.linspace(0, 255, 16, dtype=np.uint8)
    colours = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(64, 64, 3)).convert(mode)
    return bool(np.abs(np.asarray(to_srgb(colours, profile), int) - np.asarray(colours.convert("RGB"))).max() <= 1)
