"""`mmtool segment`."""

import os
import sys
from typing import Annotated, Any

import typer

from mmtool.cli.console import count, plain, print_json, say
from mmtool.cli.options import Debug, Output, Quiet, with_flags
from mmtool.cli.outcome import exit_if_errors, summarise
from mmtool.cli.progress import progress
from mmtool.cli.scene_tally import SceneTally
from mmtool.cli.session import command
from mmtool.core.flags.segment import SegmentFlags
from mmtool.core.run.summary import Tally

EXAMPLES = """Examples:

`mmtool segment scenes/ -o floods.parquet --masks masks/`

`mmtool segment samples/scenes -m mndwi --preview`

`mmtool segment product.SAFE.zip --aoi valley.geojson --baseline usual.tif --zones districts.gpkg --report floods.html`
"""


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

    A setting that you leave out is taken from the existing table, unless it names a file.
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
                say(f"Masks: {plain(os.path.join(flags.masks, ''))}" + (f" ({tiles})" if total else ""))
            if summary.settled > summary.failed:
                zones = flags.zones and _zones_path(output)
                _name_outputs({"Zones": zones, "Polygons": flags.polygons, "Report": flags.report})
            if warnings := summary.counts[Tally.WARNINGS]:
                say(f"{count(warnings, 'warning')}; see the `warnings` column.", "yellow")
        exit_if_errors(summary, seen.unit)


def _zones_path(output: str) -> str:
    from mmtool.core.table.layout import layout_of
    from mmtool.core.tasks.segment.zones import zones_output

    return str(zones_output(layout_of(output), in_parts=False).shown)


def _name_outputs(paths: dict[str, object]) -> None:
    for name, path in paths.items():
        if path:
            say(f"{name}: {plain(str(path))}")
