"""The files that hold one date of a scene."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Acquisition:
    name: str
    """The path that says most about the product. For band files, it has * in the band's place."""
    rasters: tuple[str, ...]
    """What GDAL opens. A path may lead into an archive."""
    labels: tuple[str, ...] = ()
    """The bands' names, where the files' names give them: one for each file, or for each band of a VRT."""
    clouds: str | None = None
    """The product's quality layer."""
    allow_remote: bool = False
    """Whether a VRT may name more than local files."""
