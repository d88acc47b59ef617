"""The flags of `mmtool embed`."""

from dataclasses import dataclass

from mmtool.core.flags.common import HardwareFlags, InputFlags, ModelFlags, Path, RunFlags
from mmtool.core.flags.declaration import flag
from mmtool.core.flags.segment import SceneFlags

DEFAULT_EMBED_MODEL = "google/siglip2-base-patch16-224"


@dataclass(frozen=True, kw_only=True)
class ImageFlags(InputFlags):
    """For a model of images, and no other."""

    frames: int = flag(
        8, "Input", "Frames taken from a video.", "N", valid=(lambda count: count >= 1, "at least 1"), recorded=True
    )
    score: str | None = flag(
        None, "Common", "Add each image's cosine with this column's text.", "COLUMN", recorded=True
    )


@dataclass(frozen=True, kw_only=True)
class TileFlags(SceneFlags):
    """For a model of scenes, and no other."""

    tile: int = flag(224, "Scenes", "A tile's side in pixels.", "N", recorded=True)
    overlap: int | None = flag(0, "Scenes", "Pixels that tiles share.", "N", recorded=True)


@dataclass(frozen=True, kw_only=True)
class EmbedFlags(RunFlags, HardwareFlags, TileFlags, ImageFlags, ModelFlags):
    model: Path = flag(
        DEFAULT_EMBED_MODEL, "Common", "SigLIP, CLIP, DINOv2, Prithvi or the like.", "NAME", alias="-m", recorded=True
    )
