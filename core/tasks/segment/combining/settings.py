"""The flags for combining, parsed and checked."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from mmtool.core.errors import flag_of, require
from mmtool.core.flags.segment import CombiningFlags, SegmentFlags
from mmtool.core.storage import fs
from mmtool.core.tasks.segment.combining.exposure import Exposure
from mmtool.core.tasks.segment.combining.mosaic import mark_of
from mmtool.core.tasks.segment.table_file import TableFile

SUMMARY_COLUMNS = ("zone_index", "date", "class", "area_km2", "seen_share", "geometry")


@dataclass(frozen=True)
class MosaicFiles:
    """`flood.tif` itself or, for several, `flood.DATE.tif`, `flood.site2.tif` and `flood.DATE.site2.tif`."""

    named: Path

    def check(self) -> None:
        require(self.named.suffix.lower() in (".tif", ".tiff"), f"--mosaic must end in .tif, unlike {self.named}.")
        nearest = fs.nearest_existing(self.named.absolute().parent)
        require(fs.is_folder(nearest) and fs.is_writable(nearest), f"Cannot write the mosaic in {nearest}.")
        for path in self.existing():
            require(mark_of(path), f"{path} is no mosaic of mmtool's. Choose another --mosaic, or remove it.")

    def path(self, *words: str) -> Path:
        return self.named.with_name(".".join([self.named.stem, *words]) + self.named.suffix)

    def includes(self, path: str) -> bool:
        stem, suffix = re.escape(self.named.stem), re.escape(self.named.suffix)
        folder, name = os.path.split(path)
        is_named = re.fullmatch(rf"{stem}(\.\d{{4}}-\d\d-\d\d|\.undated)?(\.site\d+)?{suffix}", name)
        return bool(is_named) and fs.file_id(folder or ".") == fs.file_id(self.named.parent)

    def existing(self) -> list[Path]:
        return [path for path in fs.matching(self.named.parent, "*") if self.includes(os.fspath(path))]


@dataclass(frozen=True)
class Combining:
    asked_by: str | None = None
    """The first of its flags that is given. Without one, scenes are combined only for a report."""
    takes_largest: bool = False
    has_before: bool = False
    mosaics: MosaicFiles | None = None
    summary: TableFile | None = None
    exposures: tuple[Exposure, ...] = ()

    @classmethod
    def of(cls, flags: SegmentFlags) -> "Combining":
        CombiningFlags.within(flags).check_values()
        given = [name for name in CombiningFlags.declared() if getattr(flags, name)]
        for name in given if flags.shard else ():
            require(name == "before", f"{flag_of(name)} covers a whole job. Add it to a last run without --shard.")
        require(not (flags.before and flags.baseline), "--before and --baseline do the same job. Give one of them.")
        require("://" not in os.fspath(flags.mosaic or ""), "--mosaic must be on a mounted file system.")
        if mosaics := None if flags.mosaic is None else MosaicFiles(Path(flags.mosaic).expanduser()):
            mosaics.check()
        exposures = tuple(Exposure.parse(text, flags.allow_remote_vrt) for text in flags.exposure)
        names = [name.casefold() for name in (*SUMMARY_COLUMNS, "fid", *(exposure.name for exposure in exposures))]
        require(len(set(names)) == len(names), "Each --exposure needs a name that no other column of the summary has.")
        summary = None
        if flags.summary is not None:
            summary = TableFile(flags.summary, "summary", (".csv", ".parquet", ".gpkg"), flags.overwrite)
        asked_by = flag_of(given[0]) if given and not flags.shard else None
        return cls(asked_by, flags.combine == "max", bool(flags.before), mosaics, summary, exposures)
