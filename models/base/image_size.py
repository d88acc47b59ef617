"""`--detail` and `--max-pixels` as options of transformers' image and video processors, whose option names vary."""

import inspect
import logging
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from torch import Tensor

from mmtool.core.media.images import within_area

log = logging.getLogger(__name__)

LOW_DETAIL_PIXELS = 512 * 512
"""The area of the single view at low detail, for a vision tower without a fixed input size."""
_TILING_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches", "slice_mode")
_TILE_COUNTS = ("max_num_tiles", "max_tiles", "max_crops", "max_slice_nums", "pan_and_scan_max_num_crops")
_CELL_COUNTS = ("max_image_tokens", "max_soft_tokens", "max_num_patches")
_GEMMA_BUDGETS = (70, 140, 280, 560, 1120)
"""The only values that Gemma 4 takes for `max_soft_tokens`."""
_LARGE_SIZES = ((2048, 2048), (3072, 768))


@dataclass(frozen=True)
class ImageSize:
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments for the image processor."""
    shrink_to: int | None = None
    """In pixels, for a processor that follows the image's size and has no option to limit it."""
    frame_pixels: int | None = None
    """The most pixels in one video frame."""
    grids: tuple[tuple[int, int], ...] = ()
    """The allowed (height, width) grids, for processors like LLaVA-NeXT's that pick the smallest grid that fits."""

    @classmethod
    def for_detail(cls, processor: Any, detail: str) -> "ImageSize":
        if detail == "high":
            return cls()
        options = {name: False for name in _TILING_SWITCHES if hasattr(processor, name)}
        size = cls(options | _area_options(processor, LOW_DETAIL_PIXELS), frame_pixels=LOW_DETAIL_PIXELS)
        if not size.options and (hasattr(processor, "max_image_tiles") or cls()._capped_if_smaller(processor, 1 << 16)):
            log.warning("This model's tiling cannot be switched off, so --detail low is the same as high.")
        return size

    def capped(self, processor: Any, pixels: int) -> "ImageSize | None":
        """This size limited to `pixels`, or None if the limit changes nothing."""
        if area := _area_options(processor, pixels):
            is_smaller = pixels < self.options.get("size", processor.size)["longest_edge"]
            return ImageSize({**self.options, **area}, None, pixels) if is_smaller else None
        return self._capped_if_smaller(processor, pixels)

    def fitted(self, image: Image.Image) -> Image.Image:
        if self.grids and (factor := max(min(h / image.height, w / image.width) for h, w in self.grids)) < 1:
            return image.resize((max(1, int(image.width * factor)), max(1, int(image.height * factor))))
        return within_area(image, self.shrink_to) if self.shrink_to else image

    def video_options(self, processor: Any, frames: int) -> dict[str, Any]:
        if self.frame_pixels is None:
            return {}
        resize = getattr(sys.modules[type(processor).__module__], "smart_resize", None)
        if resize and "num_frames" in inspect.signature(resize).parameters:  # its limit is for all frames together
            frames += -frames % processor.temporal_patch_size
            return _area_options(processor, self.frame_pixels * frames)
        return _area_options(processor, self.frame_pixels)

    def _capped_if_smaller(self, processor: Any, pixels: int) -> "ImageSize | None":
        limits = _count_options(processor, pixels)
        frame_pixels = min(pixels, self.frame_pixels or pixels)
        capped = ImageSize({**limits, **self.options}, None if limits else pixels, frame_pixels)
        if grids := [(height, width) for height, width in getattr(processor, "image_grid_pinpoints", None) or ()]:
            largest = max(pixels, min(map(math.prod, grids)))
            capped = replace(capped, shrink_to=None, grids=tuple(grid for grid in grids if math.prod(grid) <= largest))
        is_smaller = any(capped._values(processor, size) < self._values(processor, size) for size in _LARGE_SIZES)
        return capped if is_smaller else None

    def _values(self, processor: Any, size: tuple[int, int]) -> int:
        """The number of tensor elements that the processor outputs for an image of this size."""
        outputs = processor([self.fitted(Image.new("RGB", size))], return_tensors="pt", **self.options)
        return sum(value.numel() for value in outputs.values() if isinstance(value, Tensor))


def _area_options(processor: Any, pixels: int) -> dict[str, Any]:
    """Size options for processors like Qwen's, whose `shortest_edge` and `longest_edge` are areas in pixels."""
    size, edges = getattr(processor, "size", None) or {}, ("shortest_edge", "longest_edge")
    counts_pixels = hasattr(processor, "merge_size") and all(size.get(edge) for edge in edges)
    return {"size": {edge: min(size[edge], pixels) for edge in edges}} if counts_pixels else {}


def _count_options(processor: Any, pixels: int) -> dict[str, Any]:
    """Size options for processors that limit the number of tiles, or of cells that each become a token."""
    if isinstance(largest := getattr(processor, "max_image_size", None), Mapping):  # Idefics3 and SmolVLM
        side = math.isqrt(pixels) // largest["longest_edge"] * largest["longest_edge"]
        if side <= largest["longest_edge"]:
            return {"do_image_splitting": False}
        return {"size": {"longest_edge": min(side, processor.size["longest_edge"])}}
    accepted = getattr(getattr(processor, "valid_kwargs", None), "__annotations__", ())
    has_tiles = hasattr(processor, "crop_to_patches") or hasattr(processor, "resize_to_max_canvas")
    options: dict[str, Any] = {}
    for name in (*_TILE_COUNTS, *_CELL_COUNTS, "max_patches"):
        if name in accepted and isinstance(default := getattr(processor, name, None), int):
            counts_tiles = name in _TILE_COUNTS or (name == "max_patches" and has_tiles)
            side = _tile_side(processor) if counts_tiles else _cell_side(processor, is_merged="patches" not in name)
            options[name] = count = min(default, max(1, pixels // side**2))
            if name == "max_soft_tokens":
                options[name] = max(budget for budget in _GEMMA_BUDGETS if budget <= max(count, _GEMMA_BUDGETS[0]))
            if isinstance(least := getattr(processor, min_name := name.replace("max", "min"), None), int):
                options[min_name] = min(least, count)
    return options


def _tile_side(processor: Any) -> int:
    return _number(processor, "tile_size", "scale_resolution") or int(processor.size["height"])


def _cell_side(processor: Any, *, is_merged: bool) -> int:
    patch = _number(processor, "encoder_patch_size", "patch_size") or int(processor.patch_size["height"])
    return patch * (
        _number(processor, "merge_size", "downsample_factor", "pooling_kernel_size") or 1 if is_merged else 1
    )


def _number(processor: Any, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(processor, name, None), int)), 0)
