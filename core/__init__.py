"""The public Python API: one function per command, and the registry's extension points.

Names load on first use, so that importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmtool.core.captioning.api import caption
    from mmtool.core.captioning.family import CaptionFamily, Prompt
    from mmtool.core.errors import ItemError, MmtoolError, UsageError
    from mmtool.core.inputs import ImageFeatures, Raster, Visual
    from mmtool.core.modalities import Modality
    from mmtool.core.profiling.api import profile
    from mmtool.core.profiling.result import Profile
    from mmtool.core.registry import register_family, register_modality
    from mmtool.core.run.summary import Summary
    from mmtool.core.segmentation.api import segment
    from mmtool.core.segmentation.family import SegmentFamily, TileInput

__all__ = [
    "CaptionFamily",
    "ImageFeatures",
    "ItemError",
    "MmtoolError",
    "Modality",
    "Profile",
    "Prompt",
    "Raster",
    "SegmentFamily",
    "Summary",
    "TileInput",
    "UsageError",
    "Visual",
    "caption",
    "profile",
    "register_family",
    "register_modality",
    "segment",
]

_HOMES = {
    "captioning.api": ["caption"],
    "captioning.family": ["CaptionFamily", "Prompt"],
    "inputs": ["ImageFeatures", "Raster", "Visual"],
    "errors": ["ItemError", "MmtoolError", "UsageError"],
    "modalities": ["Modality"],
    "profiling.api": ["profile"],
    "profiling.result": ["Profile"],
    "registry": ["register_family", "register_modality"],
    "run.summary": ["Summary"],
    "segmentation.api": ["segment"],
    "segmentation.family": ["SegmentFamily", "TileInput"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
