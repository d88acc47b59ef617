"""Flags that several commands share."""

from dataclasses import dataclass
from os import PathLike

from mmtool.core.flags.declaration import Flags, flag

Path = str | PathLike[str]

DEFAULT_CAPTION_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
DEFAULT_SEGMENT_MODEL = "ibm-nasa-geospatial/Prithvi-EO-2.0-300M-TL-Sen1Floods11"


@dataclass(frozen=True, kw_only=True)
class ModelFlags(Flags):
    model: Path = flag(
        DEFAULT_CAPTION_MODEL, "Common", "A hub id or a folder, or a LoRA adapter's.", "NAME", alias="-m", recorded=True
    )
    revision: str | None = flag(None, "Model", "A branch, tag or commit on the hub.")
    trust_remote_code: bool = flag(False, "Model", "Let the checkpoint run its own code.")


@dataclass(frozen=True, kw_only=True)
class HardwareFlags(Flags):
    device: str = flag("auto", "Hardware", "auto, cpu, mps, cuda or cuda:N. cuda:0,1 splits a captioner.")
    precision: str = flag(
        "auto", "Hardware", "auto (int8 if measured to be accurate), float32, bfloat16, float16, int8."
    )
    batch_size: int | str = flag("auto", "Hardware", "How many to work on at once.", "N|auto")
    memory: int | str | None = flag(None, "Hardware", "A budget such as 8GiB. Default: what is free.", "SIZE")


@dataclass(frozen=True, kw_only=True)
class StdinFlags(Flags):
    null: bool = flag(False, "Input", "Paths on stdin end with NUL, as from find -print0.", alias="-0")


@dataclass(frozen=True, kw_only=True)
class ListingFlags(StdinFlags):
    limit: int | None = flag(None, "Common", "Take only the first N items.", "N")


@dataclass(frozen=True, kw_only=True)
class OverwriteFlags(Flags):
    overwrite: bool = flag(False, "Common", "Start again, from the defaults, instead of resuming the output.")


@dataclass(frozen=True, kw_only=True)
class RunFlags(ListingFlags, OverwriteFlags):
    """For every command that runs on the run loop."""

    report: Path | None = flag(None, "Output", "Write an HTML page of the results.", "FILE")
    shard: str | None = flag(None, "Scale", "Do only this share, from 0/N, into -o folder/.", "I/N")
    ray: str | None = flag(None, "Scale", "Run on this Ray cluster, or auto.", "ADDRESS")


@dataclass(frozen=True, kw_only=True)
class PrivateUrlFlags(Flags):
    allow_private_urls: bool = flag(False, "Input", "Let URLs in data lead to addresses that are not public.")


@dataclass(frozen=True, kw_only=True)
class UrlFlags(PrivateUrlFlags):
    fetch_urls: bool = flag(False, "Input", "Fetch the images that rows name by http or https URL.")


@dataclass(frozen=True, kw_only=True)
class DatasetFlags(Flags):
    split: str | None = flag(None, "Input", "Of a Hugging Face dataset. Default: train.")
    subset: str | None = flag(None, "Input", "A Hugging Face dataset's configuration.")
    image_column: tuple[str, ...] = flag(
        (), "Input", "Repeat it for several images a row.", "COLUMN", repeats=True, recorded=True
    )


@dataclass(frozen=True, kw_only=True)
class InputFlags(UrlFlags, DatasetFlags):
    """Which items the sources give, and what is read beside their content."""

    include: tuple[str, ...] = flag((), "Input", "Take only files named so.", "GLOB", repeats=True)
    exclude: tuple[str, ...] = flag((), "Input", "Leave out files named so.", "GLOB", repeats=True)
    pages: str | None = flag(None, "Input", "Take only these pages of each document.", "1-3,7")
    min_size: int | None = flag(None, "Input", "Skip images with a shorter side.", "PIXELS")
    exif: bool = flag(
        False, "Input", "Add the time taken, the camera and the position.", recorded=True, from_footer=bool
    )
    clip_seconds: float | None = flag(None, "Input", "Give a video a row for every N seconds.", "N", recorded=True)
    keep: tuple[str, ...] = flag(
        (), "Input", "Carry a dataset's column into the output.", "COLUMN", repeats=True, recorded=True
    )
