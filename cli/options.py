"""Flags that are spelled the same in every command that has them."""

from typing import Annotated, Any

import typer

from mmtool.core.registry.defaults import DEFAULT_PROMPT


def flag(*names: str, panel: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, help=help, **more)


def typed_flags(context: typer.Context, *others: str) -> dict[str, Any]:
    """Those that the user gave, as the API's keywords. `others` are the command's own to handle."""
    sources = {name: context.get_parameter_source(name) for name in context.params.keys() - {"quiet", "debug", *others}}
    return {name: context.params[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}


Model = Annotated[
    str, flag("-m", "--model", panel="Model", metavar="NAME", help="A hub id or a folder, or a LoRA adapter's.")
]
Revision = Annotated[str | None, flag("--revision", panel="Model", help="A branch, tag or commit on the hub.")]
TrustRemoteCode = Annotated[
    bool, flag("--trust-remote-code", panel="Model", help="Let the checkpoint run its own code.")
]

Device = Annotated[
    str, flag("--device", panel="Hardware", help="auto, cpu, mps, cuda or cuda:N. cuda:0,1 splits a captioner.")
]
Precision = Annotated[
    str, flag("--precision", panel="Hardware", help="auto, float32 (exact), bfloat16, float16, int8.")
]
BatchSize = Annotated[
    str, flag("--batch-size", panel="Hardware", metavar="N|auto", help="How many to work on at once.")
]
Memory = Annotated[
    str | None, flag("--memory", panel="Hardware", metavar="SIZE", help="A budget such as 8GiB. Default: what is free.")
]

Null = Annotated[bool, flag("-0", "--null", panel="Input", help="Paths on stdin end with NUL, as from find -print0.")]
Split = Annotated[str | None, flag("--split", panel="Input", help="Of a Hugging Face dataset. Default: train.")]
Subset = Annotated[str | None, flag("--subset", panel="Input", help="A Hugging Face dataset's configuration.")]
FetchUrls = Annotated[
    bool, flag("--fetch-urls", panel="Input", help="Fetch the images that rows name by http or https URL.")
]
AllowPrivateUrls = Annotated[
    bool, flag("--allow-private-urls", panel="Input", help="Let URLs in data lead to addresses that are not public.")
]
ImageColumn = Annotated[
    list[str] | None,
    flag("--image-column", panel="Input", metavar="COLUMN", help="Repeat it for several images a row."),
]
Limit = Annotated[int | None, flag("--limit", panel="Input", metavar="N", help="Take only the first N items.")]

Output = Annotated[
    str, flag("-o", "--output", panel="Output", metavar="PATH", help="name.parquet, folder/, or - for JSON Lines.")
]
Overwrite = Annotated[bool, flag("--overwrite", panel="Output", help="Start again instead of resuming the output.")]
Prefix = Annotated[
    str | None,
    flag("--prefix", panel="Text", help="Text before each caption. Sidecars keep their last one."),
]
Suffix = Annotated[str | None, flag("--suffix", panel="Text", help="Text after each caption, kept in the same way.")]
Quiet = Annotated[bool, flag("-q", "--quiet", panel="Output", help="Show only warnings and errors.")]
Debug = Annotated[bool, flag("--debug", panel="Output", help="Show tracebacks and the libraries' own messages.")]

Config = Annotated[str | None, flag("--config", panel="Model", metavar="FILE", help="The config of a .pt or .ckpt.")]
TerratorchVersion = Annotated[
    str | None,
    flag("--terratorch-version", panel="Model", metavar="X.Y.Z", help="Compute as the version that trained it did."),
]
Bands = Annotated[
    str | None, flag("--bands", panel="Input", metavar="LIST", help="Numbers from 1 in the model's order, or names.")
]
Scale = Annotated[float | None, flag("--scale", panel="Input", help="Reflectance is value x scale + offset.")]
Offset = Annotated[float | None, flag("--offset", panel="Input", help="Such as -0.1, or -1000 in the file's units.")]
Tile = Annotated[int, flag("--tile", panel="Input", metavar="N", help="A tile's side in pixels.")]
Overlap = Annotated[
    int | None, flag("--overlap", panel="Input", metavar="N", help="Pixels that tiles share. Default: an eighth.")
]
Aoi = Annotated[
    str | None, flag("--aoi", panel="Input", metavar="FILE|W,S,E,N", help="Map only this area: polygons, or degrees.")
]
AllowRemoteVrt = Annotated[
    bool, flag("--allow-remote-vrt", panel="Input", help="Let a VRT name more than local files.")
]

Prompt = Annotated[
    list[str] | None,
    flag("-p", "--prompt", panel="Captions", show_default=DEFAULT_PROMPT, help="Repeat it for several prompts."),
]
System = Annotated[str | None, flag("--system", panel="Captions", help="A system prompt.")]
MaxNewTokens = Annotated[int, flag("--max-new-tokens", panel="Captions", metavar="N", help="The longest answer.")]
Detail = Annotated[
    str, flag("--detail", panel="Captions", metavar="low|high", help="One view, or the model's own tiling.")
]
MaxPixels = Annotated[
    int | None, flag("--max-pixels", panel="Captions", metavar="N", help="The most pixels of an image that it sees.")
]
Think = Annotated[
    bool, flag("--think/--no-think", panel="Captions", help="Let a thinking model reason before it answers.")
]
Temperature = Annotated[float, flag("--temperature", panel="Captions", help="0 is greedy.")]
TopP = Annotated[float, flag("--top-p", panel="Captions", help="Sample from this share of the probability.")]
Seed = Annotated[int, flag("--seed", panel="Captions", help="Applied per item, so order does not matter.")]
RepetitionPenalty = Annotated[
    float | None, flag("--repetition-penalty", panel="Captions", help="Above 1 curbs loops. Default: the model's.")
]
Schema = Annotated[
    str | None,
    flag("--schema", panel="Captions", metavar="FILE|JSON", help="Answer in JSON of this schema, as typed columns."),
]
Frames = Annotated[int, flag("--frames", panel="Input", metavar="N", help="Frames taken from a video.")]
Pad = Annotated[bool, flag("--pad/--no-pad", panel="Input", help="Pad to a square, instead of stretching or cropping.")]
KvCache = Annotated[
    str | None,
    flag("--kv-cache", panel="Hardware", metavar="FOLDER", help="Store the cache as calibrate-kv's output says."),
]

Shard = Annotated[
    str | None, flag("--shard", panel="Scale", metavar="I/N", help="Do only this share, from 0/N, into -o folder/.")
]
Ray = Annotated[str | None, flag("--ray", panel="Scale", metavar="ADDRESS", help="Run on this Ray cluster, or auto.")]

TableName = Annotated[str, typer.Argument(metavar="TABLE", help="A .parquet file, or a folder of parts.")]
Where = Annotated[
    str | None, flag("--where", panel="Rows", metavar="SQL", help="Only these rows, as a DuckDB expression.")
]
Choices = Annotated[
    str | None,
    flag("--choices", panel="Captions", metavar="A,B|FILE", help="Score these answers instead of generating."),
]
Include = Annotated[
    list[str] | None, flag("--include", panel="Input", metavar="GLOB", help="Take only files named so.")
]
Exclude = Annotated[
    list[str] | None, flag("--exclude", panel="Input", metavar="GLOB", help="Leave out files named so.")
]
MinSize = Annotated[
    int | None, flag("--min-size", panel="Input", metavar="PIXELS", help="Skip images with a shorter side.")
]
ClipSeconds = Annotated[
    float | None, flag("--clip-seconds", panel="Input", metavar="N", help="Give a video a row for every N seconds.")
]
WholeSentences = Annotated[
    bool,
    flag(
        "--whole-sentences/--no-whole-sentences",
        panel="Captions",
        help="Trim a cut caption to its last full sentence.",
    ),
]
StopOnLoop = Annotated[
    bool | None,
    flag(
        "--stop-on-loop/--no-stop-on-loop",
        panel="Captions",
        help="End an answer that loops, and cut its repeats. On for a new table.",
    ),
]
Exif = Annotated[bool, flag("--exif", panel="Input", help="Add the time taken, the camera and the position.")]
Keep = Annotated[
    list[str] | None,
    flag("--keep", panel="Input", metavar="COLUMN", help="Carry a dataset's column into the output."),
]
