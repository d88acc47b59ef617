"""From the rows of a segments table to mosaics, and to all that is made from those."""

import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from mmtool.core.errors import ItemError, MmtoolError, require
from mmtool.core.rasters.dates import first_moment
from mmtool.core.rasters.gdal import gdal_settings, open_raster
from mmtool.core.rasters.geometry import to_lon_lat
from mmtool.core.rasters.grid import Grid
from mmtool.core.run.summary import Summary
from mmtool.core.storage import fs
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Footer, Row
from mmtool.core.tasks.segment.baseline import unknown_class, with_before
from mmtool.core.tasks.segment.columns import class_names_of
from mmtool.core.tasks.segment.combining.mosaic import Mosaic, Rules
from mmtool.core.tasks.segment.combining.overview import overview
from mmtool.core.tasks.segment.combining.settings import SUMMARY_COLUMNS, MosaicFiles
from mmtool.core.tasks.segment.combining.sites import Site, StoredMask, TooWide, sites_of
from mmtool.core.tasks.segment.combining.totals import Totals
from mmtool.core.tasks.segment.polygons import write_polygons
from mmtool.core.tasks.segment.settings import SegmentSettings

log = logging.getLogger(__name__)

_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Combiner:
    settings: SegmentSettings
    footer: Footer
    wants_overview: bool
    notes: list[str]
    """What whoever reads the report must know. It grows as the work goes on."""

    def run(self, rows: Sequence[Row], dry_rows: Sequence[Row], summary: Summary) -> str:
        """Write what was asked for. Returns the HTML that a report opens with."""
        asked, dry_names = self.settings.combining, {os.path.basename(row["mask_path"]) for row in dry_rows}
        wet_rows = [row for row in rows if os.path.basename(row["mask_path"]) not in dry_names]
        require(wet_rows or not rows, "--before names every scene. Give it the dry ones alone.")
        if summary.failed:
            self.notes.append(f"{summary.failed:,} of the scenes could not be mapped, and so count as not seen.")
        with gdal_settings(), tempfile.TemporaryDirectory(prefix="mmtool-") as scratch:
            if not (masks := self._masks(wet_rows)):
                if asked.asked_by and not summary.failed:
                    raise MmtoolError(f"{asked.asked_by} needs a scene that has a place on the Earth, and none has.")
                return ""
            try:
                sites = sites_of(masks)
            except TooWide:
                if asked.asked_by:
                    raise
                return ""
            names, before = tuple(class_names_of(wet_rows[0])), None
            if asked.has_before:
                self._check_before(before := self._masks(dry_rows), masks, has_failures=bool(summary.failed))
                names = with_before(names)
            rules, zones = (
                Rules(names, asked.takes_largest, before, self.settings.refinements.min_area),
                self._zones(masks),
            )
            combined = self._combined(sites, rules, zones, asked.mosaics or MosaicFiles(Path(scratch, "asked.tif")))
            self._write(*combined, summary)
            if not self.wants_overview:
                return ""
            period, daily = combined, combined[1]
            has_extent = len(names) == 2 or unknown_class(names)
            if has_extent and len({site.day_of(mask) for site in sites for mask in site.masks}) > 1:
                other_rules = replace(rules, takes_largest=not rules.takes_largest)
                other = self._combined(sites, other_rules, zones, MosaicFiles(Path(scratch, "other.tif")))
                period, daily = (combined, other[1]) if rules.takes_largest else (other, combined[1])
            self.notes.extend(f"The {own.name} are from {os.path.basename(own.path)}." for own in asked.exposures)
            return overview(*period, daily, self.settings.zones.names if self.settings.zones else [], self.notes)

    def _combined(
        self, sites: Sequence[Site], rules: Rules, zones: Any, files: MosaicFiles
    ) -> tuple[list[Mosaic], Totals]:
        mosaics = _mosaics(sites, rules, files)
        totals = Totals(zones, rules.class_names, self.settings.combining.exposures)
        for mosaic in mosaics:
            mosaic.write()
            totals.add(mosaic)
        return mosaics, totals

    def _warn(self, message: str) -> None:
        log.warning("%s", message)
        self.notes.append(message)

    def _check_before(self, before: Sequence[StoredMask], masks: Sequence[StoredMask], *, has_failures: bool) -> None:
        covered = shapely.union_all([mask.outline for mask in masks])
        if not any(covered.intersects(mask.outline) for mask in before) and not has_failures:
            raise MmtoolError("No scene of --before overlaps the others, so no water could be told as new.")
        dry, wet = (sorted(mask.acquired.date() for mask in own if mask.acquired) for own in (before, masks))
        if dry and wet and dry[-1] >= wet[0]:
            self._warn(
                f"A scene of --before is from {dry[-1]}, and one of the others from {wet[0]}. Is it the dry one?"
            )
        elif dry:
            self.notes.append(f"The usual water is that of {' to '.join(map(str, sorted({dry[0], dry[-1]})))}.")

    def _masks(self, rows: Iterable[Row]) -> list[StoredMask]:
        aoi, masks = self.settings.refinements.aoi, []
        area = aoi and shapely.union_all(shapely.make_valid(to_lon_lat(aoi.features.shapes, aoi.features.crs)))
        for row in sorted(rows, key=lambda row: os.path.basename(row["mask_path"])):
            if not row["geometry"]:
                if self.settings.combining.asked_by:
                    log.warning("%s has no place on the Earth, so it is left out of the totals.", row["path"])
            elif (outline := _within(shapely.from_wkb(row["geometry"]), area)).area:
                path = self.settings.outputs.found(row["mask_path"])
                try:
                    with open_raster(path or row["mask_path"]) as file:
                        grid = Grid.of(file)
                except ItemError as error:
                    raise MmtoolError(
                        f"Cannot combine {row['mask_path']}: {error}.\nRemove it if it is there, and run again with "
                        f"{row['path']} among the sources. If that scene is gone, add --overwrite."
                    ) from error
                acquired = row.get("acquired") or first_moment([os.path.basename(row["path"])])
                masks.append(StoredMask(path or row["mask_path"], grid, outline, acquired))
        return masks

    def _zones(self, masks: Sequence[StoredMask]) -> Any:
        """The user's zones, and last the whole area: those of them that any scene touches, or else the scenes."""
        whole = shapely.union_all([mask.outline for mask in masks])
        if not self.settings.zones:
            return np.array([whole])
        shapes = self.settings.zones.shapes
        touched = shapes[shapely.STRtree(shapes).query(whole, "intersects")]
        if missed := len(shapes) - len(touched):
            self.notes.append(
                f"No image shows {missed:,} of the {len(shapes):,} zones, which are no part of that area."
            )
        return np.append(shapes, _within(shapely.union_all(shapely.make_valid(touched)), None))

    def _write(self, mosaics: Sequence[Mosaic], totals: Totals, summary: Summary) -> None:
        asked, zones = self.settings.combining, self.settings.zones
        footer = {**self.footer, "combine": "max" if asked.takes_largest else "day"}
        if asked.summary:
            names = [exposure.name for exposure in asked.exposures]
            attributes = zones.attributes_beside([*SUMMARY_COLUMNS, "fid", *names]) if zones else pa.table({})
            columns = {"zone_index": pa.int64(), **dict(zip(attributes.schema.names, attributes.schema.types))}  # noqa: B905
            columns |= dict.fromkeys(["date", "class"], pa.string())
            columns |= dict.fromkeys(["area_km2", "seen_share", *names], pa.float64())
            asked.summary.write(columns, _summary_rows(totals, attributes, bool(zones)), footer)
        if self.settings.polygon_file and asked.asked_by:
            sources = [({"date": mosaic.day}, os.fspath(mosaic.path), mosaic.rules.class_names) for mosaic in mosaics]
            made_of = digest(*(mosaic.made_of + str(mosaic.day) for mosaic in mosaics))
            write_polygons(self.settings.polygon_file, "date", sources, footer, made_of)
        for stale in set(asked.mosaics.existing() if asked.mosaics else ()) - {mosaic.path for mosaic in mosaics}:
            fs.remove(stale)
        for warning in _exposure_warnings(totals):
            self._warn(warning)
        if asked.asked_by:
            summary.totals = [row for day in totals.dates for row in totals.rows(len(totals.outlines) - 1, day)]
            summary.mosaics = [os.fspath(mosaic.path) for mosaic in mosaics if asked.mosaics]


def _mosaics(sites: Sequence[Site], rules: Rules, files: MosaicFiles) -> list[Mosaic]:
    """The largest extent of a period has the period's last date."""
    groups = defaultdict[tuple[str | None, int], list[StoredMask]](list)
    last_day = max(filter(None, (site.day_of(mask) for site in sites for mask in site.masks)), default=None)
    for number, site in enumerate(sites):
        for mask in site.masks:
            groups[last_day if rules.takes_largest else site.day_of(mask), number].append(mask)
    has_days, mosaics = len({day for day, _ in groups}) > 1, []
    for day, number in sorted(groups, key=str):
        words = [day or "undated"] * has_days + [f"site{number + 1}"] * (len(sites) > 1)
        mosaics.append(Mosaic(sites[number], day, groups[day, number], rules, files.path(*words)))
    return mosaics


def _within(shape: Any, area: Any) -> Any:
    """The shape's polygons within the area, if there is one."""
    parts = shapely.get_parts(shapely.get_parts(shape if area is None else shape & area))
    return shapely.MultiPolygon([part for part in parts if part.area])


def _summary_rows(totals: Totals, attributes: pa.Table, has_zones: bool) -> Iterator[Row]:
    described = attributes.to_pylist() or [{}] * (len(totals.outlines) - has_zones)
    for zone, own in enumerate(described):
        outline = None if totals.outlines[zone].is_empty else totals.outlines[zone].wkb
        for day in totals.dates:
            yield from ({"zone_index": zone, **own, **row, "geometry": outline} for row in totals.rows(zone, day))


def _exposure_warnings(totals: Totals) -> Iterator[str]:
    wholes = list(filter(None, (zones.get(len(totals.outlines) - 1) for zones in totals.by_date.values())))
    mapped = sum(total.km2[1:].sum() for total in wholes)
    for place, exposure in enumerate(totals.exposures if mapped else ()):
        name, missed = os.path.basename(exposure.path), sum(total.unmeasured_km2[place].sum() for total in wholes)
        if missed > _NOTABLE_SHARE * mapped:
            yield f"{name} does not cover {missed / mapped:.0%} of what was mapped, so no {exposure.name} count there."
        elif sum(total.exposed[place].sum() for total in wholes) < 1e-9:
            yield f"{name} has no {exposure.name} anywhere in what was mapped."
