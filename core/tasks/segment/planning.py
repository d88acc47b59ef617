"""Planning a scene before its first tile: bands, scale, clouds and the tiles to run."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.band_names import VISIBLE
from mmtool.core.rasters.bands import BandMatch, BandNeeds, match_bands
from mmtool.core.rasters.clouds import CloudLayer, Clouds, layer_in, own_layers
from mmtool.core.rasters.dates import dates_of
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.placing import box_around
from mmtool.core.rasters.radar import read_decibels, refuse_raw, to_decibels
from mmtool.core.rasters.reflectance import UNKNOWN_SCALE, Evidence, Scaling, to_reflectance
from mmtool.core.rasters.scene import ALPHA, Acquisition, Scene, sample_of
from mmtool.core.rasters.tiling import Tiling
from mmtool.core.registry.segment_family import PixelRule, SceneFilter, SceneReader
from mmtool.core.sources.items import Item
from mmtool.core.sources.scenes import acquisitions_of
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.baseline import Baseline
from mmtool.core.tasks.segment.options import SegmentOptions
from mmtool.core.tasks.segment.refinements import Cut, Refinements, Threshold

_CLOUD_LEVELS = {VISIBLE: 0.35, (*VISIBLE, "SWIR_1"): 0.2}
"""Reflectances that even muddy water stays below: cloud and snow exceed the first, and thin cloud the second."""
_TIMES_DRY_GROUND = 3, 1.25
"""Where the scale is unknown: how much brighter than dry ground water can be, in visible light and in the infrared."""
_BRIGHT_COUNT = 150
"""The visible level for 8-bit counts that show no dry ground."""
_MOST_DISPUTED = 0.25
"""The share of a scene that two thresholds may map differently. Wet fields alone can make it an eighth."""
_FAR_DEVIATIONS = 5
_SURVEY_SIDE, _SURVEY_TILES_A_SIDE = 64, 48
_REMEDY = "Give --scale and --offset so that value x scale + offset is on that scale"


@dataclass(frozen=True)
class ScenePlan:
    item: Item
    grid: Grid
    tiling: Tiling
    indexes: list[int]
    """The indexes of the model's bands among the scene's, date by date."""
    scaling: Scaling
    dates: list[tuple[int, int]] | None
    located: bool
    """Whether the model gets each tile's latitude and longitude."""
    clouds: list[CloudLayer]
    area: Any
    """The area of interest in pixel coordinates, or None for all of the scene."""
    cloud_levels: list[tuple[list[int], float]]
    """Groups of the chosen bands, each with a level. A pixel above it in all of a group is too bright for water."""
    facts: Row
    """The columns that record these decisions."""
    filter: SceneFilter | None = None


@dataclass(frozen=True)
class _DatePlan:
    band_count: int
    bands: BandMatch
    names: list[str]
    scaling: Scaling
    sample: NDArray[np.float32]
    dates: list[tuple[int, int]] | None
    clouds: list[CloudLayer]


def needs_of(family: SceneReader) -> BandNeeds:
    return BandNeeds(family.bands, family.frames, family.layout, family.band_major)


def bands_of(
    scene: Scene, name: str, needs: BandNeeds, band_option: Sequence[str], box: Box | None = None
) -> BandMatch:
    """Match the model's bands to the scene's. With `box`, a guessed order is checked against the values there."""

    def sample(indexes: Sequence[int]) -> NDArray[Any]:
        scene.choose(indexes)
        return sample_of(scene, box or scene.grid.box)

    return match_bands([band.description for band in scene.bands], name, needs, band_option, sample if box else None)


def area_on(grid: Grid, refinements: Refinements) -> Any:
    """The area of interest in pixel coordinates. None if the scene misses it."""
    assert refinements.aoi
    if not grid.is_placed:
        raise ItemError("the scene has no place on the Earth, so --aoi cannot apply")
    parts = shapely.get_parts([shape for _, shape in refinements.aoi.placer.on(grid)])
    area = shapely.union_all(shapely.make_valid(parts, method="structure", keep_collapsed=False))
    return area if box_around(area, grid) else None


def plan_scene(item: Item, family: SceneReader, options: SegmentOptions, refinements: Refinements) -> ScenePlan:
    acquisitions = acquisitions_of(item)
    needs = needs_of(family) if len(acquisitions) == 1 else replace(needs_of(family), frames=1)
    if family.reads_decibels:
        refuse_raw(acquisitions[0].name)
    with gdal_settings():
        grid = _grid_of(item, needs, options)
        area = area_on(grid, refinements) if refinements.aoi else None
        if refinements.aoi and area is None:
            raise ItemError("the bands that the model reads miss --aoi")
        overlap = options.overlap if options.overlap is not None else 0 if family.per_pixel else options.tile // 8
        tiling = Tiling(grid.height, grid.width, options.tile, overlap, area and box_around(area, grid))
        plans = [
            _plan_date(acquisition, needs, family, options, refinements, grid, tiling.box)
            for acquisition in acquisitions
        ]
        clouds = _cloud_layers(plans, grid, tiling.box, refinements)
        _check_refinements(grid, tiling.box, refinements)
    starts = np.cumsum([0, *(plan.band_count for plan in plans)]).tolist()
    indexes = [start + index for start, plan in zip(starts, plans, strict=False) for index in plan.bands.indexes]
    scales, offsets = (
        [value for plan in plans for value in getattr(plan.scaling, name)] for name in ("scale", "offset")
    )
    scaling = Scaling(scales, offsets, " | ".join(dict.fromkeys(plan.scaling.how for plan in plans)))
    scaling.is_power = plans[0].scaling.is_power
    warnings = [text for plan in plans for text in far_from_training(plan.sample, family)]
    coords = family.trained_with_coords if options.coords is None else options.coords
    dates = [date for plan in plans for date in plan.dates or ()] if coords else []
    if coords and options.coords is None and (len(dates) < family.frames or not grid.is_placed):
        missing = "a date in its name, as in field_20240131.tif" if grid.is_placed else "a place on the Earth"
        raise ItemError(
            f"the model was trained with dates and places, and the scene lacks {missing}. "
            "Add --coords to pass what is known, or --no-coords"
        )
    if coords and len(dates) < family.frames:
        warnings.append("no date is in the name or the tags, so the model gets none")
    if not grid.is_placed:
        warnings.append("the scene has no place on the Earth, so it has no footprint, areas or location")
    facts: Row = {
        "bands": [name for plan in plans for name in plan.names],
        "bands_from": " | ".join(dict.fromkeys(plan.bands.how for plan in plans)),
        "scale": scaling.scale,
        "offset": scaling.offset,
        "scale_from": scaling.how,
        "cloud_layer": ", ".join(dict.fromkeys(layer.name for layer in clouds)) or None,
        "warnings": list(dict.fromkeys(warnings)),
    }
    levels = _cloud_levels(family, plans[0]) if family.raw_scale is None else []
    known_dates, located = dates if len(dates) == family.frames else None, coords and grid.is_placed
    plan = ScenePlan(item, grid, tiling, indexes, scaling, known_dates, located, clouds, area, levels, facts)
    if not family.reads_decibels:
        return plan
    with gdal_settings():
        fitted = family.filter_for(_survey(plan), refinements.threshold.level if refinements.threshold else None)
    facts |= {"threshold": fitted.level, "warnings": [*warnings, *fitted.warnings]}
    return replace(plan, filter=fitted)


def _survey(plan: ScenePlan) -> Iterator[NDArray[np.float32]]:
    """Small tiles of decibels, spread evenly over all that is mapped."""
    top, left, height, width = box = plan.tiling.box
    down, across = (max(_SURVEY_SIDE, side // _SURVEY_TILES_A_SIDE) for side in (height, width))
    with closing(Scene(acquisitions_of(plan.item), plan.grid)) as scene:
        scene.choose(plan.indexes)
        with closing(Clouds(plan.clouds, plan.grid)) as masks:
            for row, column in product(range(top, top + height, down), range(left, left + width, across)):
                yield read_decibels(scene, masks, plan.scaling, Box(row, column, *[_SURVEY_SIDE] * 2).within(box))


def _cloud_levels(family: SceneReader, plan: _DatePlan) -> list[tuple[list[int], float]]:
    if not (visible := [n for n, name in enumerate(family.bands) if name in VISIBLE]):
        return []
    if UNKNOWN_SCALE not in plan.scaling.how:
        offset = 0.1 * bool(plan.scaling.offset_doubt)
        return [
            ([n for n, name in enumerate(family.bands) if name in names], level + offset)
            for names, level in _CLOUD_LEVELS.items()
            if set(names) - set(VISIBLE) <= set(family.bands)
        ]
    groups = visible, [n for n in range(len(family.bands)) if n not in visible]
    dry = plan.sample[:, plan.sample[groups[0]].max(axis=0) <= plan.sample[groups[1]].max(axis=0, initial=0)]
    if dry.size <= 0.01 * plan.sample.size:
        return [(visible, _BRIGHT_COUNT)] if plan.sample.max(initial=0) <= 255 else []
    return [
        (bands, times * float(np.median(dry[bands]))) for bands, times in zip(groups, _TIMES_DRY_GROUND, strict=True)
    ]


def _check_zero_level(rule: PixelRule, sample: NDArray[np.float32]) -> None:
    """Uncalibrated bands have gains of their own, so an index of them need not divide water from land at 0."""
    index = rule.logits(sample[:, None])[1]
    at_zero, at_gap = ((index > level).mean() for level in (0, Cut(1, None, True).by_otsu([index])[0]))
    if abs(at_zero - at_gap) > _MOST_DISPUTED:
        raise ItemError(
            f"the values are not reflectance, and give {at_zero:.0%} water at the index's usual threshold but "
            f"{at_gap:.0%} where they divide. Add --threshold otsu, or --threshold 0"
        )


def _grid_of(item: Item, needs: BandNeeds, options: SegmentOptions) -> Grid:
    """The finest grid among the bands that the model reads.

    Unnamed bands share a grid, so their order is irrelevant.
    """
    grids = []
    for acquisition in acquisitions_of(item):
        with closing(Scene([acquisition])) as scene:
            scene.choose(bands_of(scene, acquisition.name, needs, options.bands).indexes)
            grids.append(scene.grid)
    return min(grids, key=lambda grid: abs(grid.transform.determinant))


def _plan_date(
    acquisition: Acquisition,
    needs: BandNeeds,
    family: SceneReader,
    options: SegmentOptions,
    refinements: Refinements,
    grid: Grid,
    box: Box,
) -> _DatePlan:
    with closing(Scene([acquisition], grid)) as scene:
        bands = bands_of(scene, acquisition.name, needs, options.bands, box)

        def cirrus() -> NDArray[Any] | None:
            if "CIRRUS" not in bands.names or needs.frames > 1:
                return None
            with closing(Scene([acquisition], grid)) as other:
                other.choose([bands.names.index("CIRRUS")])
                return sample_of(other, box)

        scene.choose(bands.indexes)
        evidence = Evidence(scene, acquisition.name, needs.names * needs.frames, sample_of(scene, box), cirrus)
        scaling = scaling_for(evidence, family, options, refinements.threshold)
        names = [
            str(index + 1) if band.description in ("", ALPHA) else band.description
            for band, index in zip(scene.chosen, bands.indexes, strict=True)
        ]
        dates, sample = dates_of(scene, acquisition.name, needs.frames), scaling.apply(evidence.sample)
        clouds = own_layers(acquisition, scene, grid, options.bands) if refinements.uses_own_layers else []
        return _DatePlan(len(scene.bands), bands, names, scaling, sample, dates, clouds)


def _cloud_layers(plans: list[_DatePlan], grid: Grid, box: Box, refinements: Refinements) -> list[CloudLayer]:
    layers = [layer for plan in plans for layer in plan.clouds]
    if layers and not all(plan.clouds for plan in plans):
        raise ItemError(
            "only some of the dates have a quality layer. Name one for all with --cloud-mask, or add --no-cloud-mask"
        )
    if cloud_mask := refinements.cloud_mask:
        layers = [layer_in(cloud_mask.path, grid, refinements.allow_remote)]
    with closing(Clouds(layers, grid)) as clouds:
        clouds.check_cover(box)
    return layers


def _check_refinements(grid: Grid, box: Box, refinements: Refinements) -> None:
    """Check before the first tile for errors that would otherwise appear only after the last."""
    if refinements.min_area and not grid.is_placed:
        raise ItemError("the scene has no place on the Earth, so --min-area cannot apply")
    if refinements.baseline:
        with closing(
            Baseline([mask.path for mask in refinements.baseline], grid, refinements.allow_remote)
        ) as baseline:
            baseline.check_cover(box)


def scaling_for(
    evidence: Evidence, family: SceneReader, options: SegmentOptions, threshold: Threshold | None
) -> Scaling:
    if family.reads_decibels:
        return to_decibels(evidence, options.scale, options.offset)
    ratios_only = family.means is None
    if family.raw_scale is None:
        scaling = to_reflectance(evidence, options.scale, options.offset, ratios_only=ratios_only)
    else:
        count, how = len(evidence.scene.chosen), "--scale" if options.scale else "the model's config"
        scaling = Scaling([options.scale or family.raw_scale] * count, [options.offset or 0.0] * count, how)
    # A normalised difference index does not depend on the scale, and its sign does not depend on the offset.
    sign_only = family.is_index and (threshold is None or threshold.level == 0)
    if doubt := (not ratios_only and scaling.scale_doubt) or (not sign_only and scaling.offset_doubt):
        raise ItemError(doubt)
    is_uncalibrated = UNKNOWN_SCALE in scaling.how and evidence.sample.size
    if is_uncalibrated and isinstance(family, PixelRule) and family.is_index and threshold is None:
        _check_zero_level(family, scaling.apply(evidence.sample))
    if not ratios_only and evidence.sample.size:
        _check_against_training(scaling.apply(evidence.sample), family, is_given=options.scale is not None)
    return scaling


def far_from_training(sample: NDArray[np.float32], family: SceneReader) -> list[str]:
    """A warning if the scene is far from the training data, as a desert or a glacier may be."""
    if family.means is None or family.stds is None or sample.size == 0:
        return []
    means, stds = _statistics(family, len(sample))
    deviations = (np.median(sample, axis=1) - means) / stds
    if abs(deviations[worst := int(np.abs(deviations).argmax())]) <= _FAR_DEVIATIONS:
        return []
    name = family.bands[worst % len(family.bands)]
    return [f"{name} is {deviations[worst]:+.0f} standard deviations from what the model was trained on"]


def _check_against_training(sample: NDArray[np.float32], family: SceneReader, *, is_given: bool) -> None:
    (means, stds), medians = _statistics(family, len(sample)), np.median(sample, axis=1)
    in_decibels = means < -2
    if (in_decibels & (medians >= 0)).any():
        raise ItemError(
            "the model was trained on decibels, and the scene is linear. Convert power with 10 x log10, "
            "or amplitude with 20 x log10"
        )
    if is_given:
        return
    # Values that are far too small all normalise to about two deviations below the mean, so need a separate check.
    is_too_small = (np.abs(sample).max(axis=1) / stds).max() < 0.1
    is_far = family.raw_scale is not None and np.median(np.abs(medians - means) / stds) > _FAR_DEVIATIONS
    if is_too_small or is_far or (medians < family.least_value).any():
        raise ItemError(
            f"the scene's values are around {np.median(medians):.3g}, and the model was trained on values around "
            f"{np.median(means):.3g}. {_REMEDY}"
        )


def _statistics(family: SceneReader, count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The training means and standard deviations, repeated over dates to cover `count` bands."""
    return np.resize(np.array(family.means), count), np.resize(np.array(family.stds), count)
