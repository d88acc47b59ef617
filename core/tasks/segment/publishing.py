"""From a scene's draft to its COGs and totals."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from mmtool.core.errors import ItemError
from mmtool.core.rasters.clouds import KINDS
from mmtool.core.rasters.cog import CogWriter
from mmtool.core.rasters.geometry import footprint
from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.regions import Classes, labelled_strips
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.baseline import NEW, UNKNOWN, USUAL, Baseline, with_baseline
from mmtool.core.tasks.segment.columns import class_colours, class_totals, has_background
from mmtool.core.tasks.segment.mask import MaskWriter
from mmtool.core.tasks.segment.options import NODATA
from mmtool.core.tasks.segment.planning import ScenePlan
from mmtool.core.tasks.segment.reading import View
from mmtool.core.tasks.segment.refinements import Refinements

_MUCH_IS_BRIGHT = 0.05
"""The fraction of water pixels that may be as bright as cloud before it is reported."""
_A_FEW_ROOFS = 0.002
"""The fraction of all classified pixels below which bright water is ignored."""

Reader = Callable[[Box], Classes]


def publish(
    plan: ScenePlan, draft: MaskWriter, class_names: Sequence[str], refinements: Refinements, paths: Mapping[str, str]
) -> Row:
    grid, box = plan.grid, plan.tiling.box
    level, warnings = _level(draft, box)
    names = with_baseline(class_names) if refinements.baseline else class_names
    water = [n for n, name in enumerate(class_names) if n >= has_background(class_names) and _is_water(name)]
    pixels, areas, view_counts = np.zeros(256, np.int64), np.zeros(256), np.zeros(len(View), np.int64)
    bright = np.zeros(256, np.int64)
    with ExitStack() as stack:
        baseline, baseline_paths = None, [baseline_file.path for baseline_file in refinements.baseline]
        if baseline_paths:
            baseline = stack.enter_context(closing(Baseline(baseline_paths, grid, refinements.allow_remote)))
        mask, *probability_writers = writers = _writers(grid, class_names, names, paths, stack)
        # With a quality layer for both cloud and snow, "water" as bright as those is cloud or snow that it missed.
        has_full_layer = any(KINDS[layer.kind].knows_snow for layer in plan.clouds)
        read = partial(_classes, draft, level, water if has_full_layer else [])
        for strip, classes in refined(box, read, grid, class_names, refinements.min_area, baseline):
            views = draft.views.read(strip)
            view_counts += [np.count_nonzero(views == view) for view in View]
            if plan.cloud_levels:
                bright += np.bincount(classes[views == View.BRIGHT], minlength=256)
            mask.write(strip.top, strip.left, classes[None])
            pixels += np.bincount(classes.ravel(), minlength=256)
            if grid.is_placed:
                areas += np.bincount(classes.ravel(), grid.areas(*strip).ravel(), 256)
            for writer in probability_writers:
                probabilities = np.stack([plane.read(strip) for plane in draft.probabilities])
                probabilities[:, views < View.CLEAR] = np.nan
                writer.write(strip.top, strip.left, probabilities)
        water = [NEW, USUAL, UNKNOWN] if baseline and water else water
        is_too_bright = bright[water].sum() > max(
            _MUCH_IS_BRIGHT * pixels[water].sum(), _A_FEW_ROOFS * pixels[:NODATA].sum()
        )
        if is_too_bright:
            warnings += _too_bright(refinements, bright[water].sum() / pixels[water].sum())
        for writer in reversed(writers):
            writer.finish()
    if baseline:
        warnings += _about_baseline(baseline, class_names[1], pixels)
    view_counts[View.CLOUD] += bright[NODATA]
    outline = footprint(grid) if grid.is_placed else None
    return {
        **plan.facts,
        "width": grid.width,
        "height": grid.height,
        "crs": grid.crs.to_string() if grid.crs else None,
        "geometry": outline and outline.wkb,
        "classes": class_totals(names, pixels, areas if grid.is_placed else None),
        "nodata_pixels": int(view_counts[View.NO_DATA : View.CLEAR].sum()),
        "cloud_pixels": int(view_counts[View.CLOUD]) if plan.clouds else None,
        "snow_pixels": int(view_counts[View.SNOW]) if plan.clouds else None,
        "threshold": plan.facts.get("threshold", level),
        "warnings": [*plan.facts["warnings"], *warnings],
    }


def _too_bright(refinements: Refinements, share: float) -> list[str]:
    finding = f"{share:.0%} of the water is as bright as cloud or snow"
    if refinements.uses_own_layers or refinements.cloud_mask:
        raise ItemError(f"{finding}. Name a layer that shows both with --cloud-mask, or add --no-cloud-mask")
    return [finding]


def _about_baseline(baseline: Baseline, mapped: str, pixels: NDArray[np.int64]) -> list[str]:
    mismatched = [name for name in baseline.class_names if _is_water(name) != _is_water(mapped)]
    warnings = [f"the baseline is a mask of {name}, and the model maps {mapped}" for name in mismatched]
    if (unknown := pixels[UNKNOWN] / max(1, pixels[[NEW, USUAL, UNKNOWN]].sum())) >= 0.01:
        warnings.append(f"the baseline has no data under {unknown:.0%} of the {mapped}, which may be new too")
    return warnings


def _is_water(name: str) -> bool:
    return re.search("water|flood", name, re.IGNORECASE) is not None


def _level(draft: MaskWriter, box: Box) -> tuple[float | None, list[str]]:
    if draft.cut is None or draft.cut.level is not None:
        return draft.cut.level if draft.cut else None, []
    return draft.cut.by_otsu(draft.values.read(strip)[draft.views.read(strip) >= View.CLEAR] for strip in box.strips())


def _classes(draft: MaskWriter, level: float | None, never_bright: list[int], strip: Box) -> Classes:
    classes, views = draft.classes.read(strip), draft.views.read(strip)
    if draft.cut and level is not None:
        np.putmask(classes, draft.values.read(strip) > np.float32(level), draft.cut.number)
    np.putmask(classes, views < View.CLEAR, NODATA)
    for number in never_bright:
        np.putmask(classes, (classes == number) & (views == View.BRIGHT), NODATA)
    return classes


def _writers(
    grid: Grid, class_names: Sequence[str], mask_names: Sequence[str], paths: Mapping[str, str], stack: ExitStack
) -> list[CogWriter]:
    writers = [mask_writer(Path(paths["mask_path"]), grid, mask_names, {})]
    stack.callback(writers[0].discard)
    if path := paths.get("probabilities_path"):
        writers.append(CogWriter(Path(path), grid, "float32", math.nan, class_names, _tags(class_names)))
        stack.callback(writers[1].discard)
    return writers


def mask_writer(path: Path, grid: Grid, names: Sequence[str], tags: Mapping[str, str]) -> CogWriter:
    colours: dict[int, tuple[int, ...]] = {n: (*colour, 255) for n, colour in enumerate(class_colours(names))}
    return CogWriter(path, grid, "uint8", NODATA, ["class"], {**_tags(names), **tags}, colours)


def _tags(names: Sequence[str]) -> dict[str, str]:
    numbered = {f"CLASS_{number}": name for number, name in enumerate(names)}
    return numbered | {"CLASS_NAMES": json.dumps(list(names), ensure_ascii=False)}


def refined(
    box: Box, read: Reader, grid: Grid, class_names: Sequence[str], min_area: float | None, baseline: Baseline | None
) -> Iterator[tuple[Box, Classes]]:
    """The mask's strips, without specks and divided by any baseline.

    A speck becomes background. If there is no background class, it takes the class of the nearest remaining pixel.
    """

    def read_divided(strip: Box) -> Classes:
        return baseline.divided(strip, read(strip)) if baseline else read(strip)

    if not min_area:
        yield from ((strip, read_divided(strip)) for strip in box.strips())
        return
    first = int(has_background(class_names))
    new_specks = specks_in(box, read_divided, [NEW], grid, min_area)
    for strip, classes, specks in specks_in(box, read, range(first, len(class_names)), grid, min_area):
        if baseline:
            _, classes, slivers = next(new_specks)
            specks |= slivers
        if first:
            classes[specks] = 0
        elif specks.any() and not (unusable := specks | (classes == NODATA)).all():
            rows, columns = ndimage.distance_transform_edt(unusable, return_distances=False, return_indices=True)
            classes[specks] = classes[rows[specks], columns[specks]]
        yield strip, classes


def specks_in(
    box: Box, read: Reader, wanted: Collection[int], grid: Grid, min_area: float
) -> Iterator[tuple[Box, Classes, NDArray[np.bool_]]]:
    for strip in labelled_strips(box, read, wanted, lambda strip_box: grid.areas(*strip_box)):
        is_small = strip.sizes * 1e6 < min_area
        is_small[0] = False
        yield strip.box, strip.classes, is_small[strip.labels]
