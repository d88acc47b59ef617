"""`mmtool segment`."""

import os
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from mmtool.cli.console import console, count, plain, print_json, say
from mmtool.cli.options import Debug, Output, Quiet, with_flags
from mmtool.cli.progress import exit_if_errors, progress, summarise
from mmtool.cli.session import command
from mmtool.core.flags.segment import SegmentFlags
from mmtool.core.run.summary import Tally

SHOWN_SCENES = 5

EXAMPLES = """Examples:

`mmtool segment scenes/ -o floods.parquet --masks masks/`

`mmtool segment samples/scenes -m mndwi --preview`

`mmtool segment flood/ -m mndwi --before dry/ --zones districts.gpkg --summary districts.csv --report flood.html`
"""


class SceneTally:
    """Keeps the first few rows, and totals the scores and cloud cover of all rows."""

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._hits: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()
        self._layers: set[str] = set()
        self._clouds = self._snow = self._pixels = 0
        self.unit, self.masks_folder = "scene", ""

    def add(self, row: dict[str, Any]) -> None:
        self.masks_folder = os.path.dirname(row["mask_path"] or "") or self.masks_folder
        if (row["mask_path"] or "").endswith(".png"):
            self.unit = "photo"
        if row["cloud_layer"]:
            self._layers.add(row["cloud_layer"])
            self._clouds += row["cloud_pixels"]
            self._snow += (snow := row["snow_pixels"] or 0)
            self._pixels += row["cloud_pixels"] + snow + sum(entry["pixels"] for entry in row["classes"])
        if len(self._rows) < SHOWN_SCENES and row["error"] is None:
            self._rows.append(row)
        for score in row["scores"] or []:
            self._hits[score["name"]] += score["true_positives"]
            self._errors[score["name"]] += score["false_positives"] + score["false_negatives"]

    def show(self) -> None:
        from mmtool.core.rasters.clouds import OF_RADAR
        from mmtool.core.tasks.segment.scoring import overlap

        table = Table(box=None, pad_edge=False, show_header=False)
        table.add_column(style="cyan", overflow="fold", max_width=44)
        table.add_column(overflow="fold")
        for row in self._rows:
            table.add_row(Text(plain(row["path"])), Text(plain(_shares(row["classes"]))))
        if self._rows:
            console.print(table)
        if self._pixels:
            layers = plain(", ".join(sorted(self._layers)))
            snow = f", and snow or ice {self._snow / self._pixels:.1%}" if self._snow else ""
            cause = "Layover" if self._layers <= set(OF_RADAR) else "Cloud"
            say(f"{cause} and shadow hid {self._clouds / self._pixels:.1%} of the ground{snow} ({layers}).")
        for name, hits in self._hits.items():
            if (scores := overlap(hits, self._errors[name]))["iou"] is not None:
                say(f"Against the labels, {plain(name)}: IoU {scores['iou']:.3f}, F1 {scores['f1']:.3f}")


def _shares(classes: list[dict[str, Any]]) -> str:
    if not (total := sum(entry["pixels"] for entry in classes)):
        return "no clear ground"
    from mmtool.core.tasks.segment.baseline import has_baseline

    shown = sorted((entry for entry in classes if entry["pixels"]), key=lambda entry: -entry["pixels"])[:3]
    if len(classes) == 2 or has_baseline([entry["name"] for entry in classes]):
        shown = [entry for entry in classes[1:] if entry["pixels"] or entry["id"] == 1]
    return "; ".join(
        f"{entry['name']} {entry['pixels'] / total:.1%}"
        + ("" if entry["area_km2"] is None else f", {entry['area_km2']:,.2f} km2")
        for entry in shown
    )


_ADDING_A_FLAG = "A table has one set of flags. To add one, write those scenes to another -o, or add --overwrite too."


@with_flags(SegmentFlags)
def segment(
    keywords: dict[str, Any],
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="GeoTIFFs, products, photos, folders, globs, or - for stdin."),
    ],
    output: Output = "segments.parquet",
    *,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Map floods, burn scars or other classes in GeoTIFFs of any size. Run it again to finish a job, or to add scenes.

    A setting that you leave out is taken from the existing table. Give input files, such as --before and --zones,
    and further outputs, such as --polygons, each time.
    """
    flags, streams, seen = SegmentFlags.from_keywords(keywords), output == "-", SceneTally()
    with command(quiet=quiet, debug=debug, resumable=not streams):
        from mmtool import core

        with progress("scene", quiet=quiet or (streams and sys.stdout.isatty())) as on_progress:
            on_row = print_json if streams else seen.add
            summary = core.segment(
                sources, None if streams else output, **keywords, on_row=on_row, on_progress=on_progress
            )
        if not quiet:
            seen.show()
            summarise(summary, "Segmented", seen.unit, output, "reused a stored mask")
            if summary.processed:
                empty, total = summary.counts[Tally.EMPTY_TILES], summary.counts[Tally.TILES]
                tiles = count(total, "tile") + (f", {empty:,} with no data" if empty else "")
                say(
                    f"Masks: {plain(os.path.join(seen.masks_folder or flags.masks, ''))}"
                    + (f" ({tiles})" if total else "")
                )
            if summary.settled > summary.failed:
                zones = flags.zones and _zones_path(output)
                mosaics = ", ".join(summary.mosaics[:SHOWN_SCENES]) + ", ..." * (len(summary.mosaics) > SHOWN_SCENES)
                combined = {"Summary": flags.summary, "Mosaic": mosaics} if summary.totals else {"Zones": zones}
                _name_outputs({**combined, "Polygons": flags.polygons, "Report": flags.report})
                _show_totals(summary.totals)
            if warnings := summary.counts[Tally.WARNINGS]:
                say(f"{count(warnings, 'warning')}; see the `warnings` column.", "yellow")
        names_flag = output != "-" and any(" --" in message for _, message in summary.errors)
        exit_if_errors(summary, seen.unit, advice=_ADDING_A_FLAG * names_flag)


def _show_totals(totals: list[dict[str, Any]]) -> None:
    """The whole area on each date, with each place counted once."""
    from mmtool.core.tasks.segment.columns import has_background

    if not totals:
        return
    names = list(dict.fromkeys(row["class"] for row in totals))
    exposures, table = list(totals[0])[4:], Table(box=None, pad_edge=False)
    for number, title in enumerate(["date", "class", "km2", *exposures, "seen"]):
        table.add_column(Text(plain(title)), justify="left" if number < 2 else "right")
    for row in totals:
        if (place := names.index(row["class"])) >= has_background(names) and (place == 1 or row["area_km2"]):
            amounts = [(row["area_km2"], ",.2f"), *((row[name], ",.0f") for name in exposures)]
            cells = ["not known" if value is None else format(value, form) for value, form in amounts]
            table.add_row(row["date"] or "none", Text(plain(row["class"])), *cells, f"{row['seen_share']:.0%}")
    console.print(table)


def _zones_path(output: str) -> str:
    from mmtool.core.table.layout import layout_of
    from mmtool.core.tasks.segment.zones import table_beside

    return str(table_beside(layout_of(output), "zones", in_parts=False).shown)


def _name_outputs(paths: dict[str, object]) -> None:
    for name, path in paths.items():
        if path:
            say(f"{name}: {plain(str(path))}")
