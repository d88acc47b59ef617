"""The public Python API: one function per command, and the registry's extension points.

Names load on first use, so that importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmtool.core.errors import ItemError, MmtoolError, UsageError
    from mmtool.core.registry.caption_family import CaptionFamily, Prompt
    from mmtool.core.registry.inputs import ImageFeatures, Raster, Visual
    from mmtool.core.registry.modalities import Modality
    from mmtool.core.registry.registry import register_family, register_modality
    from mmtool.core.registry.segment_family import SegmentFamily, TileInput
    from mmtool.core.run.summary import Summary
    from mmtool.core.tasks.caption.api import caption
    from mmtool.core.tasks.profile.api import profile
    from mmtool.core.tasks.profile.result import Profile
    from mmtool.core.tasks.segment.api import segment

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
    "tasks.caption.api": ["caption"],
    "registry.caption_family": ["CaptionFamily", "Prompt"],
    "registry.inputs": ["ImageFeatures", "Raster", "Visual"],
    "errors": ["ItemError", "MmtoolError", "UsageError"],
    "registry.modalities": ["Modality"],
    "tasks.profile.api": ["profile"],
    "tasks.profile.result": ["Profile"],
    "registry.registry": ["register_family", "register_modality"],
    "run.summary": ["Summary"],
    "tasks.segment.api": ["segment"],
    "registry.segment_family": ["SegmentFamily", "TileInput"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
