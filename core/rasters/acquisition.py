"""The files that hold one date of a scene."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Catalogued:
    """A band's metadata from a catalogue. It overrides the file's metadata, and is checked against the values too."""

    scale: float | None = None
    offset: float | None = None
    nodata: float | None = None
    tags: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Acquisition:
    name: str
    """The path that best identifies the product. For one file per band, * replaces the band's name."""
    rasters: tuple[str, ...]
    """The paths that GDAL opens. A path may lead into an archive."""
    labels: tuple[str, ...] = ()
    """The bands' names, where the files' names give them: one for each file, or for each band of a VRT."""
    clouds: str | None = None
    """The product's quality layer."""
    allow_remote: bool = False
    """Whether a VRT may name more than local files."""
    catalogued: tuple[Catalogued, ...] = ()
    """One for each band, if the scene comes from a catalogue."""
    clouds_kind: str | None = None
    """The kind of quality layer, for when its file name does not show it."""
