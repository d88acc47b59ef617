"""`mmtool segment`."""

import sys
from collections import Counter
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from mmtool.cli import options as shared
from mmtool.cli.console import console, count, plain, print_json, say
from mmtool.cli.options import flag
from mmtool.cli.outcome import exit_if_errors, summarise
from mmtool.cli.progress import progress
from mmtool.cli.session import command
from mmtool.core.registry.defaults import DEFAULT_SEGMENT_MODEL, DEFAULT_TILE
from mmtool.core.run.summary import Tally

EXAMPLES = """Examples:

`mmtool segment scenes/ -o floods.parquet --masks masks/`

`mmtool segment samples/scenes -m mndwi --preview`
"""
SHOWN_SCENES = 5


def segment(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="GeoTIFFs, folders, globs, or - for stdin.")
    ],
    output: shared.Output = "segments.parquet",
    model: Annotated[
        str,
        flag("-m", "--model", panel="Model", metavar="NAME", help="A hub id, folder or file; burn-scars, mndwi, ndwi."),
    ] = DEFAULT_SEGMENT_MODEL,
    revision: shared.Revision = None,
    config: shared.Config = None,
    terratorch_version: shared.TerratorchVersion = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    coords: Annotated[
        bool | None,
        flag("--coords/--no-coords", panel="Model", help="Pass date and location. Default: as in training."),
    ] = None,
    bands: shared.Bands = None,
    scale: shared.Scale = None,
    offset: shared.Offset = None,
    tile: shared.Tile = DEFAULT_TILE,
    overlap: shared.Overlap = None,
    labels: Annotated[
        str | None, flag("--labels", panel="Input", metavar="PATH", help="Reference masks, for IoU and F1.")
    ] = None,
    masks: Annotated[str, flag("--masks", panel="Output", metavar="FOLDER", help="Where the masks go.")] = "masks/",
    probabilities: Annotated[
        bool, flag("--probabilities", panel="Output", help="Also write each class's probability.")
    ] = False,
    polygons: Annotated[
        str | None, flag("--polygons", panel="Output", metavar="FILE", help="Also write the regions as GeoParquet.")
    ] = None,
    preview: Annotated[bool, flag("--preview", panel="Output", help="Also write the mask over true colour.")] = False,
    shard: shared.Shard = None,
    ray: shared.Ray = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    batch_size: shared.BatchSize = "auto",
    memory: shared.Memory = None,
    null: shared.Null = False,
    limit: shared.Limit = None,
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Map floods, burn scars or other classes in GeoTIFFs of any size. Run it again to finish an interrupted job."""
    streams = output == "-"
    seen = _Seen()
    with command(quiet=quiet, debug=debug, resumable=not streams):
        from mmtool import core

        with progress("scene", quiet=quiet or (streams and sys.stdout.isatty())) as on_progress:
            summary = core.segment(
                sources,
                None if streams else output,
                model=model,
                revision=revision,
                config=config,
                terratorch_version=terratorch_version,
                trust_remote_code=trust_remote_code,
                masks=masks,
                bands=bands,
                scale=scale,
                offset=offset,
                tile=tile,
                overlap=overlap,
                coords=coords,
                probabilities=probabilities,
                polygons=polygons,
                preview=preview,
                labels=labels,
                shard=shard,
                ray=ray,
                device=device,
                precision=precision,
                batch_size=batch_size,
                memory=memory,
                null=null,
                limit=limit,
                overwrite=overwrite,
                on_row=print_json if streams else seen.add,
                on_progress=on_progress,
            )
        if not quiet:
            seen.show()
            summarise(summary, "Segmented", "scene", output)
            if summary.processed:
                empty = summary.counts[Tally.EMPTY_TILES]
                tiles = count(summary.counts[Tally.TILES], "tile") + (f", {empty:,} with no data" if empty else "")
                say(f"Masks: {plain(masks)} ({tiles})")
            if warnings := summary.counts[Tally.WARNINGS]:
                say(f"{count(warnings, 'warning')}; see the `warnings` column.", "yellow")
        exit_if_errors(summary, "scene")


class _Seen:
    """The first few rows, and the scores of all."""

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._hits: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()

    def add(self, row: dict[str, Any]) -> None:
        if len(self._rows) < SHOWN_SCENES and row["error"] is None:
            self._rows.append(row)
        for own in row["scores"] or []:
            self._hits[own["name"]] += own["true_positives"]
            self._errors[own["name"]] += own["false_positives"] + own["false_negatives"]

    def show(self) -> None:
        from mmtool.core.tasks.segment.labels import overlap

        table = Table(box=None, pad_edge=False, show_header=False)
        table.add_column(style="cyan", overflow="fold", max_width=44)
        table.add_column(overflow="fold")
        for row in self._rows:
            table.add_row(Text(plain(row["path"])), Text(plain(_shares(row["classes"]))))
        if self._rows:
            console.print(table)
        for name, hits in self._hits.items():
            if (scores := overlap(hits, self._errors[name]))["iou"] is not None:
                say(f"Against the labels, {plain(name)}: IoU {scores['iou']:.3f}, F1 {scores['f1']:.3f}")


def _shares(classes: list[dict[str, Any]]) -> str:
    if not (total := sum(own["pixels"] for own in classes)):
        return "no data"
    shown = classes[1:] if len(classes) == 2 else sorted(classes, key=lambda own: -own["pixels"])[:3]
    return "; ".join(
        f"{own['name']} {own['pixels'] / total:.1%}"
        + ("" if own["area_km2"] is None else f", {own['area_km2']:,.2f} km2")
        for own in shown
    )
