"""What a report opens with: the finding, a map of the whole area, the zones ranked, and the area by date."""

from __future__ import annotations

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import rasterio.warp
import shapely
from affine import Affine

from mmtool.core.rasters.grid import Grid
from mmtool.core.rasters.regions import Classes
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.baseline import NEW, USUAL, unknown_class
from mmtool.core.tasks.segment.columns import class_colours, has_background
from mmtool.core.tasks.segment.combining.mosaic import Mosaic
from mmtool.core.tasks.segment.combining.sites import Site
from mmtool.core.tasks.segment.combining.totals import Totals
from mmtool.core.tasks.segment.options import NODATA

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAP_SIDE = 1200
_MOST_MAPS, _MOST_ZONES, _MOST_NUMBERED = 4, 100, 20
_UNSEEN = (150, 150, 150)
_PARTLY_SEEN = 0.9


def overview(
    mosaics: Sequence[Mosaic], totals: Totals, daily: Totals, zone_names: Sequence[str], notes: Sequence[str]
) -> str:
    """`mosaics` and `totals` are of the period's largest extent, where the classes have one. `notes` are plain text."""
    names, whole = totals.class_names, len(totals.outlines) - 1
    by_date = [list(daily.rows(whole, day)) for day in daily.dates]
    # The page is about one class: the water or the new water, and else the largest.
    areas = np.sum([[row["area_km2"] or 0 for row in rows] for rows in by_date], axis=0)
    first = int(has_background(names))
    subject = NEW if unknown_class(names) else first + int(areas[first:].argmax())
    peaks = {zone: _peak(totals, zone, subject) for zone in range(len(zone_names))}
    ranked = sorted(peaks, key=lambda zone: _extent(peaks[zone][subject]), reverse=True)
    by_site: dict[Site, list[Mosaic]] = defaultdict(list)
    for mosaic in mosaics:
        by_site[mosaic.site].append(mosaic)
    sites = sorted(by_site.values(), key=lambda own: -sum(len(mosaic.masks) for mosaic in own))
    flooded = [zone for zone in ranked[:_MOST_NUMBERED] if peaks[zone][subject]["area_km2"]]
    maps = "".join(_map(own, totals, subject, flooded) for own in sites[:_MOST_MAPS])
    caption = ["Each place shows the most that any date found."] * (len(by_date) > 1)
    caption += ["The numbers are the ranks in the table."] * bool(flooded)
    caption += [f"These are {_MOST_MAPS} of {len(sites)} separate sites."] * (len(sites) > _MOST_MAPS)
    ranking = _ranking([(zone, zone_names[zone], peaks[zone]) for zone in ranked], totals, daily, subject)
    listed = "".join(f"<li>{escape(note)}</li>" for note in notes)
    return (
        f'<section id="overview">{_finding(totals, daily, subject)}{f"<ul>{listed}</ul>" * bool(notes)}<div>'
        f"<figure>{maps}<figcaption>{_legend(names)}<br>{' '.join(caption)}</figcaption></figure>"
        f"<div>{ranking}<h2>By date</h2>{_chart([rows[subject] for rows in by_date], names, subject)}</div>"
        "</div></section>"
    )


def _extent(row: Row) -> tuple[float, float]:
    return -1 if row["area_km2"] is None else row["area_km2"], row["seen_share"]


def _peak(totals: Totals, zone: int, subject: int) -> list[Row]:
    """The zone's rows, by class, on the date with most of the subject."""
    return max((list(totals.rows(zone, day)) for day in totals.dates), key=lambda rows: _extent(rows[subject]))


def _percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"


def _number(value: float | None, decimals: int = 2) -> str:
    if value is None:
        return "not known"
    return f"under {10**-decimals:g}" if 0 < value < 10**-decimals / 2 else f"{value:,.{decimals}f}"


def _finding(totals: Totals, daily: Totals, subject: int) -> str:
    whole, days = len(totals.outlines) - 1, list(filter(None, daily.dates))
    rows, worst_day = _peak(totals, whole, subject), _peak(daily, whole, subject)[subject]
    peak, is_period = rows[subject], totals is not daily

    def exposed(row: Row) -> list[str]:
        return [
            f"{own.label[0].upper()}{own.label[1:]} in it: {_number(row[own.name], 0)}." for own in totals.exposures
        ]

    when = f" on {peak['date']}" if peak["date"] else ""
    if is_period:
        when = f" at some time from {days[0]} to {days[-1]}" if len(days) > 1 else " at some time"
    seen = f"Of the area's {totals.zone_km2[-1]:,.1f} km², {_percent(peak['seen_share'])} was seen"
    paragraphs = [[*exposed(peak), seen + (" at least once." if is_period else ".")]]
    if is_period and worst_day["area_km2"]:
        most = (
            f"The most on one day was {_number(worst_day['area_km2'])} km², on {worst_day['date'] or 'no known date'}"
        )
        paragraphs[0].append(f"{most}, when {_percent(worst_day['seen_share'])} was seen.")
    paragraphs[0] += ["There may have been more where it was not."] * (worst_day["seen_share"] < 0.995)
    if (unknown := unknown_class(totals.class_names)) and (area := rows[unknown]["area_km2"]):
        doubt = f"Another {_number(area)} km² of water may be new too: that ground was not seen before."
        paragraphs.append([doubt, *exposed(rows[unknown])])
    area = "not known" if peak["area_km2"] is None else f"{_number(peak['area_km2'])} km²"
    title = escape(f"{peak['class'].capitalize()}: {area}{when}")
    return f"<h1>{title}</h1>" + "".join(f"<p>{escape(' '.join(lines))}</p>" for lines in paragraphs)


def _legend(names: Sequence[str]) -> str:
    meanings = {unknown_class(names): " (not seen before)"}
    entries = [(name + meanings.get(n, ""), class_colours(names)[n]) for n, name in enumerate(names)]
    keys = (
        f'<span><i style="background:rgb{colour}"></i>{escape(name)}</span>'
        for name, colour in [*entries, ("not seen (cloud, or no image)", _UNSEEN)]
    )
    return " ".join(keys)


def _ranking(zones: Sequence[tuple[int, str, list[Row]]], totals: Totals, daily: Totals, subject: int) -> str:
    """Each zone comes with its name and its rows."""
    if not zones:
        return ""
    has_dates, unknown, lines = len(daily.dates) > 1, unknown_class(totals.class_names), []
    unknown = unknown if unknown and any(rows[unknown]["area_km2"] for *_, rows in zones) else None
    heads = ["", "Zone", f"{totals.class_names[subject].capitalize()}, km²", "Of the zone"]
    heads += [*(own.label for own in totals.exposures), *["Unknown, km²"] * bool(unknown)]
    heads += [*["Worst date"] * has_dates, "Seen"]
    for rank, (zone, name, rows) in enumerate(zones[:_MOST_ZONES], 1):
        area = (row := rows[subject])["area_km2"]
        cells = [str(rank) if area else "", name, _number(area), f"{area / totals.zone_km2[zone]:.1%}" if area else ""]
        cells += ["" if area is None else _number(row[own.name], 0) for own in totals.exposures]
        if unknown:
            cells.append(_number(rows[unknown]["area_km2"]) if rows[unknown]["area_km2"] else "")
        cells += [(_peak(daily, zone, subject)[subject]["date"] or "no date") if area else ""] * has_dates
        cells.append(_percent(row["seen_share"]))
        kind = ' class="partly"' * (row["seen_share"] < _PARTLY_SEEN)
        lines.append(f"<tr{kind}>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>")
    more = f"<p>{len(zones) - _MOST_ZONES:,} more zones are in --summary.</p>" * (len(zones) > _MOST_ZONES)
    head = "".join(f"<th>{escape(text)}</th>" for text in heads)
    return f'<h2>Zones, worst first</h2><div class="ranking"><table><tr>{head}</tr>{"".join(lines)}</table></div>{more}'


def _map(mosaics: Sequence[Mosaic], totals: Totals, subject: int, numbered: Sequence[int]) -> str:
    site = mosaics[0].site
    full = site.grid_around(site.masks)
    step = max(1, max(full.shape) / _MAP_SIDE)
    height, width = (max(1, round(side / step)) for side in full.shape)
    grid = Grid(width, height, full.crs, full.transform @ Affine.scale(step))
    palette = np.full((256, 3), _UNSEEN, np.uint8)
    palette[: len(totals.class_names)] = class_colours(totals.class_names)
    width_km, height_km = grid.width * grid.transform.a / 1000, grid.height * -grid.transform.e / 1000
    figure = _figure(7, min(8, max(2.5, 7 * height_km / width_km)))
    axes, aspect = figure.subplots(), -grid.transform.e / grid.transform.a
    axes.imshow(palette[_worst(mosaics, grid, subject)], extent=(0, grid.width, grid.height, 0), aspect=aspect)
    axes.set(xticks=[], yticks=[], xlim=(0, grid.width), ylim=(grid.height, 0))
    for zone, shape in totals.placed_on(grid).items():
        for ring in (
            shapely.get_rings(shapely.get_parts(shape.simplify(0.3))) if zone < len(totals.outlines) - 1 else ()
        ):
            axes.plot(*shapely.get_coordinates(ring).T, color="#222", linewidth=0.6)
        if zone in numbered and (shown := shapely.clip_by_rect(shape, 0, 0, grid.width, grid.height)).area:
            badge = {"boxstyle": "circle", "facecolor": "white", "alpha": 0.9}
            x, y = shapely.get_coordinates(shown.point_on_surface())[0]
            axes.text(x, y, str(numbered.index(zone) + 1), ha="center", va="center", bbox=badge)
    lon, lat = grid.centre
    centre = f"{abs(lat):.2f}° {'NS'[lat < 0]}, {abs(lon):.2f}° {'EW'[lon < 0]}"
    axes.set_xlabel(f"{_number(width_km, 1)} km across, around {centre}. North is up.")
    return _image(figure, "A map of the whole area")


def _worst(mosaics: Sequence[Mosaic], grid: Grid, subject: int) -> Classes:
    """Each pixel's most telling class over all dates."""
    names = mosaics[0].rules.class_names
    order = np.array([NODATA, *sorted(range(len(names)), key=lambda n: (n == subject, n == USUAL, n))], np.uint8)
    ranks, best = np.zeros(256, np.uint8), np.zeros(grid.shape, np.uint8)
    ranks[order] = range(len(order))
    for mosaic in mosaics:
        step = grid.transform.a / mosaic.grid.transform.a
        height, width = (max(1, round(side / step)) for side in mosaic.grid.shape)
        thinned = mosaic.grid.transform @ Affine.scale(mosaic.grid.width / width, mosaic.grid.height / height)
        placed = np.zeros(grid.shape, np.uint8)
        places = {"src_crs": grid.crs, "dst_crs": grid.crs, "src_transform": thinned, "dst_transform": grid.transform}
        rasterio.warp.reproject(ranks[mosaic.read(mosaic.grid.box, (height, width))], placed, **places)
        np.maximum(best, placed, out=best)
    return order[best]


def _chart(rows: Sequence[Row], names: Sequence[str], subject: int) -> str:
    figure = _figure(7, 3.6)
    above, below = figure.subplots(2, sharex=True, height_ratios=[5, 2])
    places, colour = np.arange(len(rows)), np.divide(class_colours(names)[subject], 255)
    areas = above.bar(places, [row["area_km2"] or 0 for row in rows], 0.6, color=colour)
    shares = below.bar(places, [100 * row["seen_share"] for row in rows], 0.6, color="#888")
    if len(rows) <= 12:
        above.bar_label(areas, [_number(row["area_km2"]) for row in rows])
        below.bar_label(shares, fmt="%.0f%%")
    above.set_ylabel(f"{names[subject]}, km²", parse_math=False)
    above.margins(y=0.15)
    spare = max(0.6, (5 - len(rows)) / 2)
    below.set(ylabel="seen, %", ylim=(0, 135), yticks=[0, 100], xlim=(-spare, len(rows) - 1 + spare))
    every = -(-len(rows) // 12)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len(rows) > 6 else {}
    below.set_xticks(places[::every], [row["date"] or "no date" for row in rows[::every]], **slant)
    for axes in above, below:
        axes.spines[["top", "right"]].set_visible(False)
    said = (f"{row['date'] or 'no date'}: {_number(row['area_km2'])} km², {row['seen_share']:.0%} seen" for row in rows)
    return _image(figure, "; ".join(said))


def _figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _image(figure: Figure, description: str) -> str:
    figure.savefig(data := io.BytesIO(), format="png", dpi=160, bbox_inches="tight", metadata={"Software": None})
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'
