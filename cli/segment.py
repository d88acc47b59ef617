"""`mmtool segment`."""

import sys
from typing import Annotated

import typer

from mmtool.cli import options as shared
from mmtool.cli.console import count, plain, print_json, say
from mmtool.cli.options import flag
from mmtool.cli.outcome import exit_if_errors, summarise
from mmtool.cli.progress import progress
from mmtool.cli.scene_tally import SceneTally
from mmtool.cli.session import command
from mmtool.core.errors import require
from mmtool.core.registry.defaults import DEFAULT_SEGMENT_MODEL, DEFAULT_TILE
from mmtool.core.run.summary import Tally

EXAMPLES = """Examples:

`mmtool segment scenes/ -o floods.parquet --masks masks/`

`mmtool segment samples/scenes -m mndwi --preview`

`mmtool segment product.SAFE.zip --aoi valley.geojson --baseline usual.tif --zones districts.gpkg --report floods.html`
"""


def segment(
    context: typer.Context,
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="GeoTIFFs, products, photos, folders, globs, or - for stdin."),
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
    aoi: shared.Aoi = None,
    allow_remote_vrt: shared.AllowRemoteVrt = False,
    allow_private_urls: shared.AllowPrivateUrls = False,
    cloud_mask: Annotated[
        str | None, flag("--cloud-mask", panel="Mask", metavar="FILE", help="A quality layer. Default: the product's.")
    ] = None,
    no_cloud_mask: Annotated[bool, flag("--no-cloud-mask", panel="Mask", help="Classify clouds and snow too.")] = False,
    threshold: Annotated[
        str | None,
        flag("--threshold", panel="Mask", metavar="X|otsu", help="For an index or a probability; or CLASS=X."),
    ] = None,
    min_area: Annotated[
        float | None, flag("--min-area", panel="Mask", metavar="M2", help="Remove regions under this many m2.")
    ] = None,
    baseline: Annotated[
        list[str] | None,
        flag("--baseline", panel="Mask", metavar="RASTER", help="Usual water, to tell new water by. Repeatable."),
    ] = None,
    labels: Annotated[
        str | None, flag("--labels", panel="Input", metavar="PATH", help="Reference masks, for IoU and F1.")
    ] = None,
    masks: Annotated[str, flag("--masks", panel="Output", metavar="FOLDER", help="Where the masks go.")] = "masks/",
    probabilities: Annotated[
        bool, flag("--probabilities", panel="Output", help="Also write each class's probability.")
    ] = False,
    polygons: Annotated[
        str | None,
        flag("--polygons", panel="Output", metavar="FILE", help="The regions, as .parquet, .gpkg or .geojson."),
    ] = None,
    zones: Annotated[
        str | None, flag("--zones", panel="Output", metavar="FILE", help="Polygons to give each class's area for.")
    ] = None,
    report: Annotated[
        str | None,
        flag("--report", panel="Output", metavar="FILE", help="An HTML page of previews, areas and warnings."),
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
    seen = SceneTally()
    with command(quiet=quiet, debug=debug, resumable=not streams):
        from mmtool import core

        require(not (cloud_mask and no_cloud_mask), "Give --cloud-mask or --no-cloud-mask, not both.")
        with progress("scene", quiet=quiet or (streams and sys.stdout.isatty())) as on_progress:
            flags = shared.typed_flags(context, "sources", "output", "no_cloud_mask")
            flags["masks"] = masks
            flags |= {"cloud_mask": False} if no_cloud_mask else {}
            on_row = print_json if streams else seen.add
            summary = core.segment(
                sources, None if streams else output, **flags, on_row=on_row, on_progress=on_progress
            )
        if not quiet:
            seen.show()
            summarise(summary, "Segmented", seen.unit, output, "reused a stored mask")
            if summary.processed:
                empty, total = summary.counts[Tally.EMPTY_TILES], summary.counts[Tally.TILES]
                tiles = count(total, "tile") + (f", {empty:,} with no data" if empty else "")
                say(f"Masks: {plain(masks)}" + (f" ({tiles})" if total else ""))
            if summary.settled > summary.failed:
                _name_outputs({"Zones": zones and _zones_path(output), "Polygons": polygons, "Report": report})
            if warnings := summary.counts[Tally.WARNINGS]:
                say(f"{count(warnings, 'warning')}; see the `warnings` column.", "yellow")
        exit_if_errors(summary, seen.unit)


def _zones_path(output: str) -> str:
    from mmtool.core.table.layout import layout_of
    from mmtool.core.tasks.segment.zones import zones_output

    return str(zones_output(layout_of(output), in_parts=False).shown)


def _name_outputs(paths: dict[str, str | None]) -> None:
    for name, path in paths.items():
        if path:
            say(f"{name}: {plain(path)}")
