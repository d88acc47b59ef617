"""`--min-area`: removing small regions, of all water and of new water alike."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.regions import Classes, labelled_strips
from mmtool.core.tasks.segment.baseline import NEW, Baseline
from mmtool.core.tasks.segment.colours import has_background
from mmtool.core.tasks.segment.options import NODATA

Reader = Callable[[Box], Classes]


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
    new_specks = _specks(box, read_divided, [NEW], grid, min_area)
    for strip, classes, specks in _specks(box, read, range(first, len(class_names)), grid, min_area):
        if baseline:
            _, classes, slivers = next(new_specks)
            specks |= slivers
        if first:
            classes[specks] = 0
        elif specks.any() and not (unusable := specks | (classes == NODATA)).all():
            rows, columns = ndimage.distance_transform_edt(unusable, return_distances=False, return_indices=True)
            classes[specks] = classes[rows[specks], columns[specks]]
        yield strip, classes


def _specks(
    box: Box, read: Reader, wanted: Collection[int], grid: Grid, min_area: float
) -> Iterator[tuple[Box, Classes, NDArray[np.bool_]]]:
    for strip in labelled_strips(box, read, wanted, lambda strip_box: grid.areas(*strip_box)):
        is_small = strip.sizes * 1e6 < min_area
        is_small[0] = False
        yield strip.box, strip.classes, is_small[strip.labels]
