"""The flags of `mmtool segment`."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmtool.core.flags.common import DEFAULT_SEGMENT_MODEL, HardwareFlags, ModelFlags, Path, PrivateUrlFlags, RunFlags
from mmtool.core.flags.declaration import Flags, flag

DEFAULT_TILE = 512


@dataclass(frozen=True, kw_only=True)
class ReadingFlags(Flags):
    """How a scene becomes a model's input. Each reaches the planning as a field of `SegmentOptions`."""

    bands: Sequence[str] = flag((), "Input", "Numbers from 1 in the model's order, or names.", "LIST", recorded=True)
    scale: float | None = flag(None, "Input", "Reflectance is value x scale + offset.", recorded=True)
    offset: float | None = flag(None, "Input", "Such as -0.1, or -1000 in the file's units.", recorded=True)
    tile: int = flag(DEFAULT_TILE, "Input", "A tile's side in pixels.", "N", recorded=True)
    overlap: int | None = flag(None, "Input", "Pixels that tiles share. Default: an eighth.", "N", recorded=True)
    coords: bool | None = flag(
        None, "Model", "Pass date and location. Default: as in training.", negatable=True, recorded=True
    )
    terratorch_version: str | None = flag(
        None, "Model", "Compute as the version that trained it did.", "X.Y.Z", recorded=True
    )


@dataclass(frozen=True, kw_only=True)
class SceneFlags(PrivateUrlFlags, ReadingFlags):
    """All that decides which pixels a model sees. `embed` has these too."""

    config: Path | None = flag(None, "Model", "The config of a .pt or .ckpt.", "FILE")
    aoi: Path | Sequence[float] | None = flag(
        None,
        "Common",
        "Map only this area: polygons, or degrees.",
        "FILE|W,S,E,N",
        recorded=True,
        from_footer=lambda stored: stored if isinstance(stored, list) else None,
    )
    cloud_mask: Path | bool | None = flag(
        None,
        "Mask",
        "A quality layer. Default: the product's.",
        "FILE",
        negatable=True,
        recorded=True,
        from_footer={"none": False}.get,
    )
    allow_remote_vrt: bool = flag(False, "Input", "Let a VRT name more than local files.")


@dataclass(frozen=True, kw_only=True)
class MappingFlags(SceneFlags):
    """All that decides a mask, besides the model. `profile` has these too. A footer holds only a digest of a file."""

    baseline: tuple[Path, ...] = flag(
        (), "Common", "A mask of usual water, to tell new water by. Repeat it for several.", "RASTER", repeats=True
    )
    threshold: str | float | None = flag(
        None, "Mask", "For an index or a probability; or CLASS=X.", "X|otsu", recorded=True
    )
    min_area: float | None = flag(None, "Mask", "Remove regions under this many m2.", "M2", recorded=True)


@dataclass(frozen=True, kw_only=True)
class CombiningFlags(Flags):
    """What is made from the masks of all scenes together."""

    summary: Path | None = flag(None, "Combining", "Areas by zone and date, as .csv, .parquet or .gpkg.", "FILE")
    mosaic: Path | None = flag(None, "Combining", "The scenes as one COG for each date.", "FILE")
    before: tuple[Path, ...] = flag((), "Combining", "Dry scenes, to tell new water by.", "SOURCE", repeats=True)
    exposure: tuple[str, ...] = flag(
        (), "Combining", "Count a raster, or its class, under the water.", "NAME=RASTER[:CLASS]", repeats=True
    )
    combine: str | None = flag(
        None,
        "Combining",
        "A clear view on each day (the default), or the largest extent.",
        "day|max",
        valid=(("day", "max").__contains__, "day or max"),
    )


@dataclass(frozen=True, kw_only=True)
class SegmentFlags(RunFlags, HardwareFlags, CombiningFlags, MappingFlags, ModelFlags):
    model: Path = flag(
        DEFAULT_SEGMENT_MODEL,
        "Common",
        "A hub id, folder or file; burn-scars, mndwi, ndwi, sar.",
        "NAME",
        alias="-m",
        recorded=True,
    )
    zones: Path | None = flag(None, "Common", "Polygons to give each class's area for.", "FILE")
    labels: Path | None = flag(None, "Input", "Reference masks, for IoU and F1.", "PATH")
    masks: Path = flag("masks", "Output", "Where the masks go.", "FOLDER")
    probabilities: bool = flag(False, "Output", "Also write each class's probability.")
    polygons: Path | None = flag(None, "Output", "The regions, as .parquet, .gpkg or .geojson.", "FILE")
    preview: bool = flag(False, "Output", "Also write the mask over true colour.")
