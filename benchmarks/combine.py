"""Combining full Sentinel-2 tiles, beside mapping them with mndwi; and the areas, beside an independent sum."""

import shutil
import tempfile
from pathlib import Path

import geopandas
import numpy as np
import pandas
import pyproj
import rasterio
import rasterio.features
import shapely
from harness import MMTOOL, SHARED, measure, print_header, print_machine, print_row
from rasterio.transform import from_origin

SIDE, STEP = 10980, 100_000
NEAR = [
    (epsg, east, 5_800_020 - row * STEP)
    for row in range(3)
    for epsg, east in [(32633, 499_980), (32633, 600_000), (32634, 300_000)]
]
FAR = [(32600 + zone, 499_980, 5_800_020 - zone * 80_000) for zone in range(5, 50, 5)]
EXPOSURE_DEGREES = 1 / 1200


def write_band(path, band, step):
    """The flood chip, mirrored over a whole tile."""
    with rasterio.open(SHARED / "data/scenes/sen1floods11/Spain_7370579_S2Hand.tif") as chip:
        values = np.pad(chip.read(band).astype(np.uint16), (0, SIDE - 512), "symmetric")[::step, ::step]
    profile = {"width": SIDE // step, "height": SIDE // step, "count": 1, "dtype": "uint16", "compress": "deflate"}
    with rasterio.open(path, "w", **profile, tiled=True, transform=from_origin(0, 1, 2, 2)) as file:
        file.write(values, 1)


def write_tiles(folder, places):
    folder.mkdir()
    for number, (epsg, east, north) in enumerate(places):
        for name, metres in ("B03", 10), ("B11", 20):
            path = shutil.copy(folder.parent / f"{name}.tif", folder / f"T{number}_20240131T100031_{name}.tif")
            with rasterio.open(path, "r+") as file:
                file.crs, file.transform = f"EPSG:{epsg}", from_origin(east, north, metres, metres)


def independent_km2(table, zone):
    """The first clear view wins. Each tile's water is summed on its own grid, less what earlier tiles cover."""
    total, left = 0.0, zone
    for row in geopandas.read_parquet(table).sort_values("path").itertuples():
        with rasterio.open(row.mask_path) as mask:
            own = geopandas.GeoSeries([shapely.segmentize(left, 0.01)], crs=4326).to_crs(mask.crs)[0]
            if own.intersects(shapely.box(*mask.bounds)):
                inside = rasterio.features.geometry_mask([own], mask.shape, mask.transform, invert=True)
                scale = pyproj.Proj(mask.crs).get_factors(*(left & row.geometry).centroid.coords[0]).areal_scale
                total += np.count_nonzero(inside & (mask.read(1) == 1)) / 1e4 / scale
        left -= row.geometry
    return total


print_machine()
print_header("Nine tiles", "Work", "Seconds", "Of the mapping", "Peak GB")
with tempfile.TemporaryDirectory() as name:
    root = Path(name)
    write_band(root / "B03.tif", 3, 1), write_band(root / "B11.tif", 12, 2)
    corners = [(lon, lat) for lon in np.arange(14.9, 19.9, 0.25) for lat in np.arange(49.5, 52.5, 0.25)]
    districts = [shapely.segmentize(shapely.box(lon, lat, lon + 0.25, lat + 0.25), 0.002) for lon, lat in corners]
    geopandas.GeoDataFrame(geometry=districts, crs=4326).to_file(root / "zones.gpkg")
    people = np.random.default_rng(0).gamma(0.5, 4, (3600, 6000)).astype(np.float32)
    place = {"crs": "EPSG:4326", "transform": from_origin(14.9, 52.5, EXPOSURE_DEGREES, EXPOSURE_DEGREES)}
    with rasterio.open(root / "people.tif", "w", width=6000, height=3600, count=1, dtype="float32", **place) as file:
        file.write(people, 1)
    for title, places in ("side by side in two UTM zones", NEAR), ("far apart", FAR):
        write_tiles(tiles := root / "tiles", places)
        job = MMTOOL, "segment", tiles, "-m", "mndwi", "-q", "-o", root / "out.parquet", "--masks", root / "masks"
        combine = "--summary", root / "summary.parquet", "--mosaic", root / f"{title}.tif"
        runs = {f"Mapping, {title}": measure(*job, "--overwrite"), "Combining": measure(*job, *combine)}
        if places is NEAR:
            combine = *combine[:2], "--zones", root / "zones.gpkg"
            runs["Combining, with 240 zones"] = measure(*job, *combine)
            runs["The same, with people"] = measure(*job, *combine, "--exposure", f"people={root / 'people.tif'}")
            table = pandas.read_parquet(root / "summary.parquet").query("`class` == 'water'").set_index("zone_index")
            on_seams = [corners.index(corner) for corner in corners if corner[1] == 51.25 and 16 < corner[0] < 18.5]
            errors = [table.area_km2[n] / independent_km2(root / "out.parquet", districts[n]) - 1 for n in on_seams]
        for work, run in runs.items():
            print_row(
                work, f"{run.seconds:.1f}", f"{run.seconds / next(iter(runs.values())).seconds:.2f}x", run.gigabytes
            )
        shutil.rmtree(tiles)
    print(f"\nThe largest error of {len(errors)} zones along the seams: {max(errors, key=abs):+.3%}")
