"""From a scene's draft to its COGs and totals: the threshold, then the specks, then the baseline."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from mmtool.core.rasters.cog import CogWriter
from mmtool.core.rasters.geometry import footprint
from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.regions import Classes, labelled_strips
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.baseline import Baseline, with_baseline
from mmtool.core.tasks.segment.colours import class_colours, has_background
from mmtool.core.tasks.segment.columns import class_totals
from mmtool.core.tasks.segment.mask import MaskWriter
from mmtool.core.tasks.segment.options import NODATA
from mmtool.core.tasks.segment.planning import ScenePlan
from mmtool.core.tasks.segment.reading import View
from mmtool.core.tasks.segment.refinements import Refinements

_MUCH_IS_BRIGHT = 0.2


def publish(
    plan: ScenePlan, draft: MaskWriter, class_names: Sequence[str], refinements: Refinements, paths: Mapping[str, str]
) -> Row:
    grid, box = plan.grid, plan.tiling.box
    level, warnings = _level(draft, box)
    names = with_baseline(class_names) if refinements.baseline else class_names
    water = [n for n, name in enumerate(class_names) if n >= has_background(class_names) and _is_water(name)]
    pixels, areas, view_counts, bright = np.zeros(256, np.int64), np.zeros(256), np.zeros(len(View), np.int64), [0, 0]
    with ExitStack() as stack:
        given = refinements.baseline
        baseline = given and stack.enter_context(closing(Baseline(given.path, grid, refinements.allow_remote)))
        mask, *others = writers = _writers(grid, class_names, names, paths, stack)
        for strip, classes in _without_specks(plan, draft, level, class_names, refinements.min_area):
            views = draft.views.read(strip)
            view_counts += [np.count_nonzero(views == view) for view in View]
            for number in water if plan.visible else ():
                is_water = classes == number
                bright[0] += int(np.count_nonzero(is_water & (views == View.BRIGHT)))
                bright[1] += int(np.count_nonzero(is_water))
            if baseline:
                baseline.compare(strip, classes)
            mask.write(strip.top, strip.left, classes[None])
            pixels += np.bincount(classes.ravel(), minlength=256)
            if grid.is_placed:
                areas += np.bincount(classes.ravel(), grid.areas(*strip).ravel(), 256)
            for writer in others:
                shares = np.stack([plane.read(strip) for plane in draft.probabilities])
                shares[:, views < View.CLEAR] = np.nan
                writer.write(strip.top, strip.left, shares)
        for writer in reversed(writers):
            writer.finish()
        warnings += baseline.doubts() if baseline else []
        if baseline and baseline.class_name and _is_water(baseline.class_name) != _is_water(class_names[1]):
            warnings.append(f"the baseline is a mask of {baseline.class_name}, and the model maps {class_names[1]}")
    if bright[0] > _MUCH_IS_BRIGHT * bright[1] and not view_counts[View.CLOUD]:
        why = "the quality layer shows no cloud" if plan.clouds else "no quality layer was used"
        share = bright[0] / bright[1]
        warnings.append(
            f"{share:.0%} of the water is as bright as cloud or snow, and {why}; name one with --cloud-mask"
        )
    outline = footprint(grid) if grid.is_placed else None
    return {
        **plan.facts,
        "width": grid.width,
        "height": grid.height,
        "crs": grid.crs.to_string() if grid.crs else None,
        "geometry": outline and outline.wkb,
        "classes": class_totals(names, pixels, areas if grid.is_placed else None),
        "nodata_pixels": int(view_counts[View.NO_DATA] + view_counts[View.CLOUD]),
        "cloud_pixels": int(view_counts[View.CLOUD]) if plan.clouds else None,
        "threshold": level,
        "warnings": [*plan.facts["warnings"], *warnings],
    }


def _is_water(name: str) -> bool:
    return re.search("water|flood", name, re.IGNORECASE) is not None


def _level(draft: MaskWriter, box: Box) -> tuple[float | None, list[str]]:
    if draft.cut is None or draft.cut.level is not None:
        return draft.cut.level if draft.cut else None, []
    return draft.cut.by_otsu(draft.values.read(strip)[draft.views.read(strip) >= View.CLEAR] for strip in box.strips())


def _classes(draft: MaskWriter, level: float | None, strip: Box) -> Classes:
    classes = draft.classes.read(strip)
    if draft.cut and level is not None:
        np.putmask(classes, draft.values.read(strip) > np.float32(level), draft.cut.number)
    np.putmask(classes, draft.views.read(strip) < View.CLEAR, NODATA)
    return classes


def _without_specks(
    plan: ScenePlan, draft: MaskWriter, level: float | None, class_names: Sequence[str], min_area: float | None
) -> Iterator[tuple[Box, Classes]]:
    """A speck becomes background. Where there is no such class, it takes that of the nearest pixel that stays."""
    box, read, first = plan.tiling.box, partial(_classes, draft, level), int(has_background(class_names))
    if not min_area:
        yield from ((strip, read(strip)) for strip in box.strips())
        return
    for strip in labelled_strips(box, read, range(first, len(class_names)), lambda own: plan.grid.areas(*own)):
        is_small = strip.sizes * 1e6 < min_area
        is_small[0] = False
        classes, specks = strip.classes, is_small[strip.labels]
        if first:
            classes[specks] = 0
        elif specks.any() and not (unusable := specks | (classes == NODATA)).all():
            rows, columns = ndimage.distance_transform_edt(unusable, return_distances=False, return_indices=True)
            classes[specks] = classes[rows[specks], columns[specks]]
        yield strip.box, classes


def _writers(
    grid: Grid, class_names: Sequence[str], mask_names: Sequence[str], paths: Mapping[str, str], stack: ExitStack
) -> list[CogWriter]:
    colours: dict[int, tuple[int, ...]] = {n: (*colour, 255) for n, colour in enumerate(class_colours(mask_names))}
    writers = [CogWriter(Path(paths["mask_path"]), grid, "uint8", NODATA, ["class"], _tags(mask_names), colours)]
    stack.callback(writers[0].discard)
    if path := paths.get("probabilities_path"):
        writers.append(CogWriter(Path(path), grid, "float32", math.nan, class_names, _tags(class_names)))
        stack.callback(writers[1].discard)
    return writers


def _tags(names: Sequence[str]) -> dict[str, str]:
    numbered = {f"CLASS_{number}": name for number, name in enumerate(names)}
    return numbered | {"CLASS_NAMES": json.dumps(list(names), ensure_ascii=False)}
