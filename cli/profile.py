"""`mmtool profile`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table

from mmtool.cli import options as shared
from mmtool.cli.console import console, count, plain, print_json, say
from mmtool.cli.deployment import show_deployment
from mmtool.cli.options import flag
from mmtool.cli.progress import duration
from mmtool.cli.session import command
from mmtool.core.compute.memory import size_text
from mmtool.core.registry.defaults import DEFAULT_CAPTION_MODEL, DEFAULT_MAX_NEW_TOKENS, DEFAULT_TILE

if TYPE_CHECKING:
    from mmtool.core import Profile

EXAMPLES = """Examples:

`mmtool profile photos/ --memory 8GiB`

`mmtool profile --estimate -m omni-research/Tarsier-7b --frames 6 --device cuda --memory 24GiB`

`mmtool profile --estimate -m Qwen/Qwen3-8B --context 8192 --concurrency 32 --device cuda --memory 80GiB`
"""
_PARTS = {
    "process": "Before the model",
    "weights": "Weights",
    "loading": "Peak while loading",
    "vision": "Vision peak",
    "prefill": "Prefill peak",
    "cache": "KV cache",
    "activations": "Activations",
}


def profile(
    invocation: typer.Context,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE...]", help="The job's sources. Default: worst-case dummy input."),
    ] = None,
    output: shared.Output = "profile.parquet",
    estimate: Annotated[
        bool, flag("--estimate", panel="Output", help="From the config alone: no weights, no run.")
    ] = False,
    trace: Annotated[str | None, flag("--trace", panel="Output", metavar="FILE", help="Write a Chrome trace.")] = None,
    model: Annotated[
        str, flag("-m", "--model", panel="Model", metavar="NAME", help="A captioner, a segmenter or a language model.")
    ] = DEFAULT_CAPTION_MODEL,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    config: shared.Config = None,
    terratorch_version: shared.TerratorchVersion = None,
    prompt: shared.Prompt = None,
    system: shared.System = None,
    max_new_tokens: shared.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    think: shared.Think = False,
    detail: shared.Detail = "low",
    max_pixels: shared.MaxPixels = None,
    temperature: shared.Temperature = 0.0,
    top_p: shared.TopP = 1.0,
    seed: shared.Seed = 0,
    repetition_penalty: shared.RepetitionPenalty = None,
    schema: shared.Schema = None,
    whole_sentences: shared.WholeSentences = False,
    stop_on_loop: shared.StopOnLoop = None,
    choices: shared.Choices = None,
    context: Annotated[
        int | None,
        flag("--context", panel="Deployment", metavar="N", help="Tokens in a sequence. Default: up to 4096."),
    ] = None,
    concurrency: Annotated[
        int | None, flag("--concurrency", panel="Deployment", metavar="N", help="Sequences at once. Default: 1.")
    ] = None,
    tensor_parallel: Annotated[
        int | None, flag("--tensor-parallel", panel="Deployment", metavar="N", help="GPUs, each of --memory.")
    ] = None,
    kv_cache: Annotated[
        str | None,
        flag("--kv-cache", panel="Deployment", metavar="FOLDER|FORMAT", help="A calibration; fp8, int8, int4."),
    ] = None,
    frames: Annotated[
        int | None, flag("--frames", panel="Input", metavar="N", help="Of a video. With no source, profile one.")
    ] = None,
    pad: shared.Pad = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    min_size: shared.MinSize = None,
    clip_seconds: shared.ClipSeconds = None,
    split: shared.Split = None,
    subset: shared.Subset = None,
    image_column: shared.ImageColumn = None,
    keep: shared.Keep = None,
    exif: shared.Exif = False,
    fetch_urls: shared.FetchUrls = False,
    allow_private_urls: shared.AllowPrivateUrls = False,
    bands: shared.Bands = None,
    scale: shared.Scale = None,
    offset: shared.Offset = None,
    tile: shared.Tile = DEFAULT_TILE,
    overlap: shared.Overlap = None,
    aoi: shared.Aoi = None,
    allow_remote_vrt: shared.AllowRemoteVrt = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    batch_size: shared.BatchSize = "auto",
    memory: shared.Memory = None,
    null: shared.Null = False,
    limit: shared.Limit = None,
    overwrite: Annotated[
        bool, flag("--overwrite", panel="Output", help="Replace a profile of other settings.")
    ] = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Find out whether a job fits, how long it takes, and which batch size to use."""
    typed = shared.typed_flags(invocation, "sources", "output", "estimate", "trace", "model", "overwrite")
    defaults = {parameter.name: parameter.default for parameter in invocation.command.params}
    given = {name: typed[name] for name in defaults if name in typed and typed[name] != defaults[name]}
    with command(quiet=quiet, debug=debug, resumable=False):
        from mmtool import core

        table = None if output == "-" else output
        found = core.profile(
            sources or (), table, model=model, estimate=estimate, trace=trace, overwrite=overwrite, **given
        )
        for row in found.rows if table is None else []:
            print_json(row)
        if not quiet:
            _show(found)
            if table:
                say(f"Output: {plain(table)}")


def _show(found: "Profile") -> None:
    budget = size_text(found.budget) + (
        " each" if found.devices or found.deployment.get("tensor_parallel", 1) > 1 else ""
    )
    kind = "Estimate, from the config alone" if found.is_estimate else "Profile"
    say(f"{kind}: {plain(found.model)} ({found.precision} on {found.device}), in {budget}", "bold")
    say(f"For {plain(found.largest)}.\n")
    parts = Table(box=None, pad_edge=False, show_header=False)
    for name, size in found.memory.items():
        parts.add_row(_PARTS[name], size_text(size))
    for name, size in () if found.deployment else found.kv_bytes_per_token.items():
        parts.add_row(
            f"KV cache in {name}", f"{size_text(size)} a token; {found.kv_tokens_that_fit[name]:,} tokens fit"
        )
    for name, seconds in found.stages.items():
        note = " (the bottleneck)" if name == found.bottleneck else ""
        parts.add_row(
            f"Time to {name}" if name != "vision" else "Time in vision", f"{seconds * 1000:,.1f} ms/{found.unit}{note}"
        )
    console.print(parts, "")
    if found.devices:
        _show_devices(found)
    titles = ("Batch", "Predicted peak", "Measured peak", f"{found.unit.title()}s/s")
    sizes = Table(*(Column(title, justify="right") for title in titles), "", box=None, pad_edge=False)
    for row in found.rows:
        measured, speed = row["measured_peak_bytes"], row["items_per_second"]
        figures = (
            size_text(row["predicted_peak_bytes"]),
            size_text(measured) if measured else "",
            f"{speed:.3g}" if speed else "",
        )
        sizes.add_row(
            str(row["batch_size"]),
            *figures,
            "recommended" if row["recommended"] and not found.deployment else "" if row["fits"] else "does not fit",
        )
    console.print(sizes, "")
    if found.items and found.job_seconds:
        say(f"The whole job, {count(found.items, found.unit)}, should take {duration(found.job_seconds)}.")
    if found.deployment:
        show_deployment(found)
    elif found.command:
        say(f"It fits. Run: {plain(found.command)}")
    else:
        needed = size_text(found.rows[0]["predicted_peak_bytes"])
        say(f"It does not fit: a batch of {found.rows[0]['batch_size']} needs {needed}.", "yellow")


def _show_devices(found: "Profile") -> None:
    batch = found.recommended or found.rows[0]["batch_size"]
    titles = ("Device", "Layers", "Weights", "KV cache a token", f"Peak at batch {batch}")
    shares = Table(*(Column(title, justify="right") for title in titles), box=None, pad_edge=False)
    for own in found.devices:
        sizes = (size_text(own[name]) for name in ("weights", "kv_bytes_per_token", "predicted_peak_bytes"))
        shares.add_row(own["device"], str(own["layers"]), *sizes)
    console.print(shares, "")
