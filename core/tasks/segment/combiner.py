"""From the rows of a segments table to mosaics, and to all that is made from those."""

import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.rasters.dates import first_moment
from mmtool.core.rasters.gdal import gdal_settings, open_raster
from mmtool.core.rasters.geometry import to_lon_lat
from mmtool.core.rasters.grid import Grid
from mmtool.core.run.summary import Summary
from mmtool.core.storage import fs
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Footer, Row
from mmtool.core.tasks.segment.baseline import with_before
from mmtool.core.tasks.segment.columns import class_names_of
from mmtool.core.tasks.segment.combining.mosaic import Mosaic, Rules
from mmtool.core.tasks.segment.combining.overview import overview
from mmtool.core.tasks.segment.combining.settings import SUMMARY_COLUMNS, MosaicFiles
from mmtool.core.tasks.segment.combining.sites import StoredMask, TooWide, sites_of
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

    def run(self, rows: Sequence[Row], dry_rows: Sequence[Row], summary: Summary) -> str:
        """Write what was asked for. Returns the HTML that a report opens with."""
        asked, dry_names = self.settings.combining, {os.path.basename(row["mask_path"]) for row in dry_rows}
        rows = [row for row in rows if os.path.basename(row["mask_path"]) not in dry_names]
        with gdal_settings(), tempfile.TemporaryDirectory(prefix="mmtool-") as scratch:
            if not (masks := self._masks(rows)):
                if asked.asked_by and not summary.failed:
                    raise MmtoolError(f"{asked.asked_by} needs a scene that has a place on the Earth, and none has.")
                return ""
            names = tuple(class_names_of(rows[0]))
            rules = Rules(
                with_before(names) if asked.has_before else names,
                asked.takes_largest,
                self._masks(dry_rows) if asked.has_before else None,
                self.settings.refinements.min_area,
            )
            try:
                mosaics = _mosaics(masks, rules, asked.mosaics or MosaicFiles(Path(scratch, "mosaic.tif")))
            except TooWide:
                if asked.asked_by:
                    raise
                return ""
            totals = Totals(self._zones(masks), rules.class_names, asked.exposures)
            for mosaic in mosaics:
                mosaic.write()
                totals.add(mosaic)
            self._write(mosaics, totals)
            if asked.asked_by:
                summary.totals = [row for day in totals.dates for row in totals.rows(len(totals.outlines) - 1, day)]
                summary.mosaics = [os.fspath(mosaic.path) for mosaic in mosaics if asked.mosaics]
            zones = self.settings.zones
            return overview(mosaics, totals, zones.names if zones else []) if self.wants_overview else ""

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
        return np.append(shapes, _within(shapely.union_all(shapely.make_valid(touched)), None))

    def _write(self, mosaics: Sequence[Mosaic], totals: Totals) -> None:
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
        _warn_of_short_exposures(totals)


def _mosaics(masks: Sequence[StoredMask], rules: Rules, files: MosaicFiles) -> list[Mosaic]:
    """The largest extent of a period has the period's last date."""
    sites, groups = sites_of(masks), defaultdict[tuple[str | None, int], list[StoredMask]](list)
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


def _warn_of_short_exposures(totals: Totals) -> None:
    wholes = list(filter(None, (zones.get(len(totals.outlines) - 1) for zones in totals.by_date.values())))
    mapped = sum(total.km2[1:].sum() for total in wholes)
    for place, exposure in enumerate(totals.exposures):
        if (missed := sum(total.unmeasured_km2[place].sum() for total in wholes)) > _NOTABLE_SHARE * mapped:
            message = "%s does not cover %.0f%% of what was mapped, so `%s` counts nothing there."
            log.warning(message, exposure.path, 100 * missed / mapped, exposure.name)
