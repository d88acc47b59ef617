"""Connected-component labelling of a raster of classes, a strip at a time.

A first pass joins the pieces that meet at the strips' borders. Only those are remembered, so memory does not grow with
the number of regions. Pixels are connected through their sides.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmtool.core.rasters.grid import Box, Doubles

Classes = NDArray[np.uint8]
Labels = NDArray[np.int32]
Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Strip:
    box: Box
    classes: Classes
    labels: Labels
    """The label of each pixel's piece (a connected component within this strip), from 1. 0 for unwanted classes."""
    regions: Numbers
    """By piece: the region that it is part of, or -1 if it lies within this strip."""
    sizes: Doubles
    """By piece: the size of its whole region."""
    ends_here: NDArray[np.bool_]
    """By piece: whether no later strip holds any of its region."""


def labelled_strips(
    box: Box, read: Callable[[Box], Classes], wanted: Collection[int], weigh: Callable[[Box], Doubles] | None = None
) -> Iterator[Strip]:
    """A region's size is the sum of its pixels' weights, or else their number."""

    def pieces(strip: Box) -> tuple[Classes, Labels, Numbers, Doubles]:
        labels, count = _labelled(classes := read(strip), wanted)
        sizes = np.bincount(labels.ravel(), weigh(strip).ravel() if weigh else None, count + 1).astype(float)
        return classes, labels, np.setdiff1d(labels[[0, -1]], [0]).astype(np.int64), sizes

    joins, node_sizes, starts = [np.empty((2, 0), np.int64)], [], [0]
    above: tuple[Classes, Numbers] | None = None
    for strip in box.strips():
        classes, labels, at_border, sizes = pieces(strip)
        first, last = starts[-1] + np.searchsorted(at_border, labels[[0, -1]])
        if above:
            meet = (above[0] == classes[0]) & (labels[0] > 0)
            joins.append(np.unique([above[1][meet], first[meet]], axis=1))
        above = classes[-1].copy(), last
        node_sizes.append(sizes[at_border])
        starts.append(starts[-1] + len(at_border))
    uppers, lowers = np.concatenate(joins, axis=1)
    graph = coo_array((np.ones(len(uppers), bool), (uppers, lowers)), shape=(starts[-1] + 1,) * 2)
    region_of = connected_components(graph, directed=False)[1][:-1]
    totals = np.bincount(region_of, np.concatenate(node_sizes))
    last_node = np.zeros(len(totals), np.int64)
    np.maximum.at(last_node, region_of, np.arange(len(region_of)))
    for strip, start, stop in zip(box.strips(), starts, starts[1:], strict=False):
        classes, labels, at_border, sizes = pieces(strip)
        regions, ends_here, border_regions = np.full(len(sizes), -1), np.ones(len(sizes), bool), region_of[start:stop]
        regions[at_border], sizes[at_border], ends_here[at_border] = (
            border_regions,
            totals[border_regions],
            last_node[border_regions] < stop,
        )
        yield Strip(strip, classes, labels, regions, sizes, ends_here)


def _labelled(classes: Classes, wanted: Collection[int]) -> tuple[Labels, int]:
    labels, total = np.zeros(classes.shape, np.int32), 0
    for number in wanted:
        if (inside := classes == number).any():
            class_labels, count = ndimage.label(inside)
            np.add(class_labels, total, out=labels, where=inside)
            total += count
    return labels, total
