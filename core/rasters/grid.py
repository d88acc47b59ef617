"""Where a raster's pixels lie on the Earth."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyproj
from affine import Affine
from numpy.typing import NDArray
from rasterio.transform import GCPTransformer
from rasterio.windows import Window

Doubles = NDArray[np.float64]

_NODE_METRES = 10_000
_MAX_NODES = 721
STRIP_PIXELS = 1 << 20


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def window(self) -> Window:
        return Window(self.left, self.top, self.width, self.height)

    def grown(self, margin: int) -> "Box":
        return Box(self.top - margin, self.left - margin, self.height + 2 * margin, self.width + 2 * margin)

    def within(self, other: "Box") -> "Box":
        """The part that lies in the other box. It may have no height or no width."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom = min(self.top + self.height, other.top + other.height)
        right = min(self.left + self.width, other.left + other.width)
        return Box(top, left, max(0, bottom - top), max(0, right - left))

    def slices_in(self, outer: "Box") -> tuple[slice, slice]:
        """Where the box lies in an array of the outer box."""
        top, left = self.top - outer.top, self.left - outer.left
        return slice(top, top + self.height), slice(left, left + self.width)

    def blocks(self, side: int) -> Iterator["Box"]:
        for top in range(self.top, self.top + self.height, side):
            for left in range(self.left, self.left + self.width, side):
                yield Box(top, left, side, side).within(self)

    def strips(self, multiple: int = 1) -> Iterator["Box"]:
        """Split the box into full-width strips of about STRIP_PIXELS pixels, in steps of `multiple` rows."""
        rows, bottom = multiple * max(1, STRIP_PIXELS // self.width // multiple), self.top + self.height
        return (Box(top, self.left, min(rows, bottom - top), self.width) for top in range(self.top, bottom, rows))


@dataclass(frozen=True, eq=False)
class Grid:
    width: int
    height: int
    crs: Any
    transform: Any
    gcps: Sequence[Any] = ()
    """Ground control points, for a raster that has them instead of a transform."""
    rpcs: Any = None

    @classmethod
    def of(cls, dataset: Any) -> "Grid":
        points, points_crs = dataset.gcps
        if points and dataset.transform.is_identity:
            return cls(dataset.width, dataset.height, points_crs, dataset.transform, points)
        return cls(dataset.width, dataset.height, dataset.crs, dataset.transform, rpcs=dataset.rpcs)

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def box(self) -> Box:
        return Box(0, 0, self.height, self.width)

    def cropped(self, box: Box) -> "Grid":
        """The grid of a box within this one. It needs a transform, not ground control points."""
        return Grid(box.width, box.height, self.crs, self.transform @ Affine.translation(box.left, box.top))

    def matches(self, other: "Grid") -> bool:
        """Whether the two grids are the same, to a hundredth of a pixel."""
        if (self.width, self.height, self.crs) != (other.width, other.height, other.crs):
            return False
        between = ~self.transform @ other.transform
        return all(math.dist(between @ corner, corner) < 0.01 for corner in [(0, 0), (self.width, self.height)])

    @property
    def profile(self) -> dict[str, Any]:
        """What rasterio needs to write another raster on this grid."""
        place = (
            {"gcps": self.gcps} if self.gcps else {} if self.transform.is_identity else {"transform": self.transform}
        )
        return {"width": self.width, "height": self.height, "crs": self.crs, "rpcs": self.rpcs, **place}

    @cached_property
    def is_placed(self) -> bool:
        """Whether the grid is georeferenced, so that its pixels have longitudes and latitudes."""
        if not self.crs or (self.transform.is_identity and not self.gcps):
            return False
        try:
            longitude, latitude = self.centre
        except pyproj.exceptions.ProjError:  # a local or another planet's system
            return False
        return math.isfinite(longitude) and abs(latitude) <= 90

    @cached_property
    def centre(self) -> tuple[float, float]:
        longitudes, latitudes = self.lon_lat(np.array([self.width / 2]), np.array([self.height / 2]))
        return float(longitudes[0]), float(latitudes[0])

    def lon_lat(self, columns: Doubles, rows: Doubles) -> tuple[Doubles, Doubles]:
        """(0, 0) is the outer corner of the first pixel."""
        if self.gcps:
            with GCPTransformer(self.gcps) as points:
                x, y = (
                    np.reshape(values, rows.shape) for values in points.xy(rows.ravel(), columns.ravel(), offset="ul")
                )
        else:
            x, y = self.transform @ (columns, rows)
        longitudes, latitudes = self._to_wgs84.transform(x, y)
        return longitudes, latitudes

    def pixels_at(self, x: Doubles, y: Doubles) -> tuple[Doubles, Doubles]:
        """Columns and rows, from coordinates in the grid's own system."""
        if self.gcps:
            with GCPTransformer(self.gcps) as points:
                rows, columns = points.rowcol(x, y, op=float)
            return np.asarray(columns, float), np.asarray(rows, float)
        columns, rows = ~self.transform @ (x, y)
        return columns, rows

    @cached_property
    def system(self) -> pyproj.CRS:
        return pyproj.CRS(self.crs.to_wkt(version="WKT2_2019"))

    @cached_property
    def node_step(self) -> float:
        """The distance in pixels over which the Earth's curvature is negligible."""
        size = math.sqrt(self._areas_at(np.array([self.width / 2]), np.array([self.height / 2]))[0]) * 1000
        return max(1.0, _NODE_METRES / max(size, 1e-9), max(self.width, self.height) / _MAX_NODES)

    def areas(self, top: int, left: int, height: int, width: int) -> Doubles:
        """Each pixel's true area on the WGS 84 ellipsoid, in km2."""
        nodes = self._area_nodes
        by_row = _between(nodes, np.arange(top, top + height) / max(1, self.height - 1))
        return _between(by_row.T, np.arange(left, left + width) / max(1, self.width - 1)).T

    @cached_property
    def _to_wgs84(self) -> pyproj.Transformer:
        return pyproj.Transformer.from_crs(self.system, 4326, always_xy=True)

    @cached_property
    def _area_nodes(self) -> Doubles:
        axes = (
            np.linspace(0.5, size - 0.5, math.ceil(size / self.node_step) + 1) for size in (self.width, self.height)
        )
        columns, rows = np.meshgrid(*axes)
        return self._areas_at(columns, rows)

    def _areas_at(self, columns: Doubles, rows: Doubles) -> Doubles:
        """Pixel areas in km2, from Earth-centred 3D coordinates, so the antimeridian and poles need no special case."""
        with np.errstate(invalid="ignore"):  # a pixel may lie off the Earth
            across = self._in_space(columns + 0.5, rows) - self._in_space(columns - 0.5, rows)
            down = self._in_space(columns, rows + 0.5) - self._in_space(columns, rows - 0.5)
            areas: Doubles = np.nan_to_num(np.linalg.norm(np.cross(across, down), axis=-1), posinf=0) / 1e6
        return areas

    def _in_space(self, columns: Doubles, rows: Doubles) -> Doubles:
        earth = pyproj.Geod(ellps="WGS84")
        lon, lat = map(np.radians, self.lon_lat(columns, rows))
        radius = earth.a / np.sqrt(1 - earth.es * np.sin(lat) ** 2)
        unit = [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), (1 - earth.es) * np.sin(lat)]
        return np.stack([radius * part for part in unit], axis=-1)


def _between(nodes: Doubles, positions: NDArray[np.floating]) -> Doubles:
    """Interpolate along the first axis, where 0 is the first node and 1 the last."""
    places = positions * (len(nodes) - 1)
    lower = np.minimum(places.astype(int), len(nodes) - 2)
    fraction = (places - lower)[:, None]
    values: Doubles = nodes[lower] * (1 - fraction) + nodes[lower + 1] * fraction
    return values
