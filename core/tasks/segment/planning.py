"""All that is decided about a scene, once and before its first tile: bands, scale, clouds and the tiles to run."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.acquisition import Acquisition
from mmtool.core.rasters.band_names import VISIBLE
from mmtool.core.rasters.bands import BandMatch, BandNeeds, match_bands
from mmtool.core.rasters.clouds import CloudLayer, Clouds, given_layer, kind_named
from mmtool.core.rasters.dates import dates_of
from mmtool.core.rasters.evidence import Evidence
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.placing import box_around
from mmtool.core.rasters.reflectance import UNKNOWN_SCALE, Scaling, to_reflectance
from mmtool.core.rasters.sampling import sample_of
from mmtool.core.rasters.scene import Scene
from mmtool.core.rasters.tiling import Tiling
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.sources.items import Item
from mmtool.core.sources.scenes import acquisitions_of
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.baseline import Baseline
from mmtool.core.tasks.segment.options import SegmentOptions
from mmtool.core.tasks.segment.refinements import Refinements

FAR_DEVIATIONS = 5


@dataclass(frozen=True)
class ScenePlan:
    item: Item
    grid: Grid
    tiling: Tiling
    indexes: list[int]
    """Of the model's bands among the scene's, date by date."""
    scaling: Scaling
    dates: list[tuple[int, int]] | None
    located: bool
    """Whether the model gets each tile's latitude and longitude."""
    clouds: list[CloudLayer]
    area: Any
    """The area of interest in pixel coordinates, or None for all of the scene."""
    visible: list[int]
    """Which of the chosen bands show whether a pixel is too bright for water."""
    facts: Row
    """The columns that record these decisions."""


@dataclass(frozen=True)
class _DatePlan:
    band_count: int
    bands: BandMatch
    names: list[str]
    scaling: Scaling
    sample: NDArray[np.float32]
    dates: list[tuple[int, int]] | None
    clouds: CloudLayer | None


def needs_of(family: SegmentFamily) -> BandNeeds:
    return BandNeeds(family.bands, family.frames, family.layout, family.band_major)


def bands_of(scene: Scene, name: str, needs: BandNeeds, given: Sequence[str], box: Box | None = None) -> BandMatch:
    """With `box`, a guess is checked against the values there."""

    def sample(indexes: Sequence[int]) -> NDArray[Any]:
        scene.choose(indexes)
        return sample_of(scene, box or scene.grid.box)

    return match_bands([band.description for band in scene.bands], name, needs, given, sample if box else None)


def area_on(grid: Grid, refinements: Refinements) -> Any:
    """The area of interest in pixel coordinates. None if the scene misses it."""
    assert refinements.aoi
    if not grid.is_placed:
        raise ItemError("the scene has no place on the Earth, so --aoi cannot apply")
    parts = shapely.get_parts([shape for _, shape in refinements.aoi.placer.on(grid)])
    area = shapely.union_all(shapely.make_valid(parts, method="structure", keep_collapsed=False))
    return area if box_around(area, grid) else None


def plan_scene(item: Item, family: SegmentFamily, options: SegmentOptions, refinements: Refinements) -> ScenePlan:
    acquisitions = acquisitions_of(item)
    needs = needs_of(family) if len(acquisitions) == 1 else replace(needs_of(family), frames=1)
    with gdal_settings():
        grid = _grid_of(item, needs, options)
        area = area_on(grid, refinements) if refinements.aoi else None
        if refinements.aoi and area is None:
            raise ItemError("the bands that the model reads miss --aoi")
        overlap = options.overlap if options.overlap is not None else 0 if family.per_pixel else options.tile // 8
        tiling = Tiling(grid.height, grid.width, options.tile, overlap, area and box_around(area, grid))
        plans = [_plan_date(own, needs, family, options, grid, tiling.box) for own in acquisitions]
        clouds, warnings = _cloud_layers(plans, grid, tiling.box, refinements)
        _check_refinements(grid, refinements)
    starts = np.cumsum([0, *(plan.band_count for plan in plans)]).tolist()
    indexes = [start + index for start, plan in zip(starts, plans, strict=False) for index in plan.bands.indexes]
    scales, offsets = (
        [value for plan in plans for value in getattr(plan.scaling, name)] for name in ("scale", "offset")
    )
    scaling = Scaling(scales, offsets, " | ".join(dict.fromkeys(plan.scaling.how for plan in plans)))
    warnings += [
        text for plan in plans for text in (*plan.bands.warnings, *plan.scaling.warnings, *_far(plan.sample, family))
    ]
    coords = family.trained_with_coords if options.coords is None else options.coords
    dates = [date for plan in plans for date in plan.dates or ()] if coords else []
    if coords and len(dates) < family.frames:
        warnings.append("no date is in the name or the tags, so the model gets none")
    if not grid.is_placed:
        warnings.append("the scene has no place on the Earth, so it has no footprint, areas or location")
    if 0 < len(clouds) < len(plans) and not refinements.cloud_mask:
        warnings.append("only some of the dates have a quality layer")
    facts = {
        "bands": [name for plan in plans for name in plan.names],
        "bands_from": " | ".join(dict.fromkeys(plan.bands.how for plan in plans)),
        "scale": scaling.scale,
        "offset": scaling.offset,
        "scale_from": scaling.how,
        "cloud_layer": ", ".join(dict.fromkeys(layer.name for layer in clouds)) or None,
        "warnings": list(dict.fromkeys(warnings)),
    }
    is_reflectance = family.raw_scale is None and UNKNOWN_SCALE not in scaling.how
    visible = [n for n, name in enumerate(family.bands) if name in VISIBLE and is_reflectance]
    known_dates, located = dates if len(dates) == family.frames else None, coords and grid.is_placed
    return ScenePlan(item, grid, tiling, indexes, scaling, known_dates, located, clouds, area, visible, facts)


def _grid_of(item: Item, needs: BandNeeds, options: SegmentOptions) -> Grid:
    """The finest among the bands that the model reads. Bands without names share one, whatever their order."""
    grids = []
    for acquisition in acquisitions_of(item):
        with closing(Scene([acquisition])) as scene:
            scene.choose(bands_of(scene, acquisition.name, needs, options.bands).indexes)
            grids.append(scene.grid)
    return min(grids, key=lambda grid: abs(grid.transform.determinant))


def _plan_date(
    acquisition: Acquisition, needs: BandNeeds, family: SegmentFamily, options: SegmentOptions, grid: Grid, box: Box
) -> _DatePlan:
    with closing(Scene([acquisition], grid)) as scene:
        bands, cirrus = bands_of(scene, acquisition.name, needs, options.bands, box), None
        if "CIRRUS" in bands.names and needs.frames == 1 and len(acquisition.rasters) == 1:
            scene.choose([bands.names.index("CIRRUS")])
            cirrus = sample_of(scene, box)
        scene.choose(bands.indexes)
        evidence = Evidence(scene, acquisition.name, needs.names * needs.frames, sample_of(scene, box), cirrus)
        scaling = _scaling(evidence, family, options)
        names = [band.description or str(index + 1) for band, index in zip(scene.chosen, bands.indexes, strict=True)]
        dates, sample = dates_of(scene, acquisition.name, needs.frames), scaling.apply(evidence.sample)
        return _DatePlan(len(scene.bands), bands, names, scaling, sample, dates, _own_layer(acquisition, scene))


def _scaling(evidence: Evidence, family: SegmentFamily, options: SegmentOptions) -> Scaling:
    if family.raw_scale is None:
        return to_reflectance(evidence, options.scale, options.offset, ratios_only=family.means is None)
    count, how = len(evidence.scene.chosen), "--scale" if options.scale else "the model's config"
    return Scaling([options.scale or family.raw_scale] * count, [options.offset or 0.0] * count, how)


def _own_layer(acquisition: Acquisition, scene: Scene) -> CloudLayer | None:
    """A band of the stack, as Earth Engine exports it, or a file beside the bands."""
    for band in scene.bands if len(acquisition.rasters) == 1 else ():
        if (kind := kind_named(band.description)) and kind != "MSK_CLASSI":
            return CloudLayer(acquisition.rasters[0], kind, band.index, acquisition.allow_remote)
    kind = acquisition.clouds_kind or (acquisition.clouds and kind_named(acquisition.clouds.rpartition("/")[2]))
    return CloudLayer(acquisition.clouds, kind) if acquisition.clouds and kind else None


def _cloud_layers(
    plans: list[_DatePlan], grid: Grid, box: Box, refinements: Refinements
) -> tuple[list[CloudLayer], list[str]]:
    if given := refinements.cloud_mask:
        layers = [given_layer(given.path, grid, refinements.allow_remote)]
    else:
        layers = [plan.clouds for plan in plans if plan.clouds and refinements.masks_clouds]
    with closing(Clouds(layers, grid)) as clouds:
        return layers, clouds.check_cover(box)


def _check_refinements(grid: Grid, refinements: Refinements) -> None:
    """What would fail after the last tile fails before the first."""
    if refinements.min_area and not grid.is_placed:
        raise ItemError("the scene has no place on the Earth, so --min-area cannot apply")
    if refinements.baseline:
        Baseline(refinements.baseline.path, grid, refinements.allow_remote).close()


def _far(sample: NDArray[np.float32], family: SegmentFamily) -> list[str]:
    """A warning for values that are far from those of training."""
    if family.means is None or family.stds is None or sample.size == 0:
        return []
    means, stds = (np.tile(values, len(sample) // len(family.bands)) for values in (family.means, family.stds))
    deviations = (np.median(sample, axis=1) - means) / stds
    worst = int(np.abs(deviations).argmax())
    advice = "check --bands, --scale and --offset"
    if abs(deviations[worst]) > FAR_DEVIATIONS:
        name = family.bands[worst % len(family.bands)]
        return [f"{name} is {deviations[worst]:+.0f} standard deviations from what the model was trained on; {advice}"]
    # Values that are far too small end up only two deviations away, all in one spot.
    if (np.abs(sample).max(axis=1) / stds).max() < 0.1:
        return [f"the values are far smaller than what the model was trained on; {advice}"]
    return []
