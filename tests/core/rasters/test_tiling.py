import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mmtool.core.rasters.tiling import Blender, Tiling

sizes = st.integers(1, 60)
tiles = st.integers(1, 30).flatmap(lambda tile: st.tuples(st.just(tile), st.integers(0, tile - 1)))


def blended(tiling, shape, scores_of):
    blender, whole, writes = Blender(tiling, shape[0]), np.zeros(shape), np.zeros(shape[1:])
    for tile in tiling:
        part = blender.add(tile, scores_of(tile))
        place = np.s_[..., tile.top : tile.top + part.shape[1], tile.left : tile.left + part.shape[2]]
        whole[place] = part
        writes[place] += 1
    assert (writes == 1).all()
    return whole


@settings(max_examples=200)
@given(sizes, sizes, tiles)
def test_a_per_pixel_model_gives_the_untiled_result(height, width, tile_and_overlap):
    scores = np.random.default_rng(0).normal(size=(3, height, width)).astype(np.float32)
    tiling = Tiling(height, width, *tile_and_overlap)
    result = blended(tiling, scores.shape, lambda t: scores[:, t.top : t.top + t.height, t.left : t.left + t.width])
    np.testing.assert_allclose(result, scores, atol=1e-5)
    assert (len(tiling) == 1) == (max(height, width) <= tile_and_overlap[0])
    assert all(np.diff(tiling.columns.starts) <= tile_and_overlap[0] - tile_and_overlap[1])


def test_tiles_that_disagree_leave_no_seam():
    tiling = Tiling(1408, 1408, 512, 64)
    result = blended(tiling, (1, 1408, 1408), lambda t: np.full((1, 512, 512), (t.row + t.column) % 2, np.float32))
    assert np.ptp(result) > 0.999
    assert max(np.abs(np.diff(result, axis=axis)).max() for axis in (1, 2)) < 0.04
