"""The public Python API: one function per command, and the registry's extension points.

Names load on first use, so that importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmtool.core.compute.memory import WeightBytes
    from mmtool.core.compute.runtime import Runtime
    from mmtool.core.errors import ItemError, MmtoolError, UsageError
    from mmtool.core.loading.checkpoint import Checkpoint
    from mmtool.core.media.features import ImageFeatures
    from mmtool.core.media.pieces import Clip, Page
    from mmtool.core.media.video import Video
    from mmtool.core.registry.caption_family import CaptionFamily, KVCache, Prefilled, TextSizes, TunedFamily
    from mmtool.core.registry.inputs import Prompt, Raster, Visual
    from mmtool.core.registry.modalities import DecodeOptions, Modality
    from mmtool.core.registry.presets import Preset
    from mmtool.core.registry.registry import register_family, register_modality
    from mmtool.core.registry.segment_family import SegmentFamily, TileInput
    from mmtool.core.run.summary import Summary
    from mmtool.core.storage.kinds import FileKind
    from mmtool.core.tasks.caption.api import caption
    from mmtool.core.tasks.caption.captioner import Captioner
    from mmtool.core.tasks.edit import Edited, edit
    from mmtool.core.tasks.embed.api import embed
    from mmtool.core.tasks.embed.dedupe import dedupe
    from mmtool.core.tasks.embed.matches import Match
    from mmtool.core.tasks.embed.search import search
    from mmtool.core.tasks.export.api import export
    from mmtool.core.tasks.export.exporter import Exported
    from mmtool.core.tasks.profile.api import profile
    from mmtool.core.tasks.profile.result import Profile
    from mmtool.core.tasks.segment.api import segment
    from mmtool.core.tasks.show import selected_paths, show

__all__ = [
    "CaptionFamily",
    "Captioner",
    "Checkpoint",
    "Clip",
    "DecodeOptions",
    "Edited",
    "Exported",
    "FileKind",
    "ImageFeatures",
    "ItemError",
    "KVCache",
    "Match",
    "MmtoolError",
    "Modality",
    "Page",
    "Prefilled",
    "Preset",
    "Profile",
    "Prompt",
    "Raster",
    "Runtime",
    "SegmentFamily",
    "Summary",
    "TextSizes",
    "TileInput",
    "TunedFamily",
    "UsageError",
    "Video",
    "Visual",
    "WeightBytes",
    "caption",
    "dedupe",
    "edit",
    "embed",
    "export",
    "profile",
    "register_family",
    "register_modality",
    "search",
    "segment",
    "selected_paths",
    "show",
]

_MODULES = {
    "compute.memory": ["WeightBytes"],
    "compute.runtime": ["Runtime"],
    "errors": ["ItemError", "MmtoolError", "UsageError"],
    "loading.checkpoint": ["Checkpoint"],
    "media.features": ["ImageFeatures"],
    "media.pieces": ["Clip", "Page"],
    "media.video": ["Video"],
    "registry.caption_family": ["CaptionFamily", "KVCache", "Prefilled", "TextSizes", "TunedFamily"],
    "registry.inputs": ["Prompt", "Raster", "Visual"],
    "registry.modalities": ["DecodeOptions", "Modality"],
    "registry.presets": ["Preset"],
    "registry.registry": ["register_family", "register_modality"],
    "registry.segment_family": ["SegmentFamily", "TileInput"],
    "run.summary": ["Summary"],
    "storage.kinds": ["FileKind"],
    "tasks.caption.api": ["caption"],
    "tasks.caption.captioner": ["Captioner"],
    "tasks.edit": ["Edited", "edit"],
    "tasks.embed.api": ["embed"],
    "tasks.embed.dedupe": ["dedupe"],
    "tasks.embed.matches": ["Match"],
    "tasks.embed.search": ["search"],
    "tasks.export.api": ["export"],
    "tasks.export.exporter": ["Exported"],
    "tasks.profile.api": ["profile"],
    "tasks.profile.result": ["Profile"],
    "tasks.segment.api": ["segment"],
    "tasks.show": ["selected_paths", "show"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
