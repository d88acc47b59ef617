"""Bringing a scene's values to the scale that its model was trained on, or refusing the scene."""

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.evidence import Evidence
from mmtool.core.rasters.reflectance import Scaling, to_reflectance
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.tasks.segment.options import SegmentOptions
from mmtool.core.tasks.segment.threshold import Threshold

_FAR_DEVIATIONS = 5
_REMEDY = "Give --scale and --offset so that value x scale + offset is on that scale"


def scaling_for(
    evidence: Evidence, family: SegmentFamily, options: SegmentOptions, threshold: Threshold | None
) -> Scaling:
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
    if not ratios_only and evidence.sample.size:
        _check_against_training(scaling.apply(evidence.sample), family, is_given=options.scale is not None)
    return scaling


def far_from_training(sample: NDArray[np.float32], family: SegmentFamily) -> list[str]:
    """A warning if the scene is far from the training data, as a desert or a glacier may be."""
    if family.means is None or family.stds is None or sample.size == 0:
        return []
    means, stds = _statistics(family, len(sample))
    deviations = (np.median(sample, axis=1) - means) / stds
    if abs(deviations[worst := int(np.abs(deviations).argmax())]) <= _FAR_DEVIATIONS:
        return []
    name = family.bands[worst % len(family.bands)]
    return [f"{name} is {deviations[worst]:+.0f} standard deviations from what the model was trained on"]


def _check_against_training(sample: NDArray[np.float32], family: SegmentFamily, *, is_given: bool) -> None:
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


def _statistics(family: SegmentFamily, count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The training means and standard deviations, repeated over dates to cover `count` bands."""
    return np.resize(np.array(family.means), count), np.resize(np.array(family.stds), count)
