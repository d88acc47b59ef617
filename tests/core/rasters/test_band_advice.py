"""What a scene's error row advises when its bands have no names."""

import pytest

from mmtool.core.errors import ItemError
from mmtool.core.rasters.bands import BandNeeds, match_bands


def test_two_unnamed_bands_may_be_radar_so_bands_is_not_the_first_advice():
    needs = BandNeeds(("GREEN", "SWIR_1"))
    with pytest.raises(ItemError, match=r"use -m sar\. Only if the bands are the optical GREEN"):
        match_bands(["", ""], "a.tif", needs)
    assert match_bands(["", ""], "a.tif", needs, ["2", "1"]).indexes == [1, 0]


def test_a_model_for_radar_takes_two_unnamed_bands_in_its_own_order():
    assert match_bands(["", ""], "a.tif", BandNeeds(("VV", "VH"), layout=("VV", "VH"))).indexes == [0, 1]
