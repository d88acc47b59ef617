"""The flags of `mmtool caption` and `mmtool export`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmtool.core.flags.common import HardwareFlags, InputFlags, ModelFlags, Path, RunFlags, UrlFlags
from mmtool.core.flags.declaration import Flags, flag

DEFAULT_PROMPT = "Write a short caption for this image."
JOIN_HELP = "Add another table's columns, matched by image, under its file's stem."
MATCH_HELP = "Whether --where must hold for one of an image's questions, or for all."


@dataclass(frozen=True, kw_only=True)
class PromptFlags(Flags):
    """What a model is shown and asked. `calibrate-kv` has these too."""

    prompt: tuple[str, ...] = flag(
        (DEFAULT_PROMPT,),
        "Common",
        "What to ask about each image. Repeat it for several rows an image.",
        "TEXT",
        alias="-p",
        repeats=True,
        recorded=True,
    )
    max_new_tokens: int = flag(
        256, "Common", "The longest answer.", "N", valid=(lambda count: count >= 1, "at least 1"), recorded=True
    )
    detail: str = flag(
        "low",
        "Captions",
        "One view, or the model's own tiling.",
        "low|high",
        valid=(lambda name: name in ("low", "high"), "low or high"),
        recorded=True,
    )
    max_pixels: int | None = flag(
        None,
        "Captions",
        "The most pixels of an image that it sees.",
        "N",
        valid=(lambda count: count >= 4096, "width x height, from 4096 up"),
        recorded=True,
    )
    frames: int = flag(8, "Input", "Frames taken from a video.", "N", recorded=True)


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(Flags):
    """These apply only with a temperature above 0. A server gets each one that is not None under its own name."""

    top_p: float = flag(
        1.0,
        "Captions",
        "Sample from this share of the probability.",
        valid=(lambda share: 0 < share <= 1, "above 0 and at most 1"),
        recorded=True,
    )


@dataclass(frozen=True, kw_only=True)
class GenerationFlags(SamplingFlags, PromptFlags):
    """Each of these reaches the engine and a server's client as a field of `GenerationOptions`."""

    system: str | None = flag(None, "Captions", "A system prompt.", recorded=True)
    think: bool = flag(False, "Captions", "Let a thinking model reason first.", negatable=True, recorded=True)
    temperature: float = flag(
        0.0, "Captions", "0 is greedy.", valid=(lambda value: 0 <= value < math.inf, "0 or more"), recorded=True
    )
    seed: int = flag(0, "Captions", "Applied per item, so order does not matter.", recorded=True)
    repetition_penalty: float | None = flag(
        None,
        "Captions",
        "Above 1 curbs loops, and 1 turns it off. Default: the model's.",
        valid=(lambda value: 0 < value < math.inf, "above 0"),
        recorded=True,
    )
    whole_sentences: bool = flag(
        False, "Captions", "Trim a cut caption to its last full sentence.", negatable=True, recorded=True
    )
    stop_on_loop: bool = flag(
        True, "Captions", "End an answer that loops, and cut its repeats.", negatable=True, recorded=True
    )
    choices: Sequence[str] = flag(
        (), "Captions", "Score these answers instead of generating.", "A,B|FILE", recorded=True
    )
    pad: bool = flag(False, "Input", "Pad to a square, and do not stretch or crop.", negatable=True, recorded=True)


@dataclass(frozen=True, kw_only=True)
class LocalCaptionFlags(HardwareFlags, InputFlags, GenerationFlags, ModelFlags):
    """All that decides a local model's captions, time and memory. `profile` has these too."""

    schema: Path | Mapping[str, Any] | None = flag(
        None, "Captions", "Answer in JSON of this schema, as typed columns.", "FILE|JSON", recorded=True
    )
    kv_cache: Path | None = flag(None, "Hardware", "Store the cache as calibrate-kv's output says.", "FOLDER")


@dataclass(frozen=True, kw_only=True)
class EngineFlags(Flags):
    engine: str | None = flag(
        None,
        "Model",
        "What runs the model: mmtool, vllm or llama.cpp.",
        "NAME",
        valid=(lambda name: name in ("mmtool", "vllm", "llama.cpp"), "mmtool, vllm or llama.cpp"),
        recorded=True,
    )
    engine_args: str | Sequence[str] = flag("", "Model", "More flags for the engine. Give them each time.", "WORDS")


@dataclass(frozen=True, kw_only=True)
class CaptionerFlags(EngineFlags, LocalCaptionFlags):
    """The keywords of a `Captioner`."""

    server: str | None = flag(None, "Scale", "Send the work to an OpenAI-compatible server.", "URL")
    server_timeout: float = flag(300.0, "Scale", "The longest wait for one answer.", "SECONDS")
    server_option: Mapping[str, Any] | tuple[str, ...] = flag(
        (), "Scale", "Add a field to each request.", "KEY=JSON", repeats=True, recorded=True
    )


@dataclass(frozen=True, kw_only=True)
class SidecarFlags(Flags):
    sidecar: str | None = flag(None, "Common", "Write each caption beside its image.", ".txt|.xmp")
    prefix: str | None = flag(None, "Text", "Text before each caption. It stays until you give another.")
    suffix: str | None = flag(None, "Text", "Text after each caption. It stays until you give another.")
    overwrite_sidecars: bool = flag(False, "Output", "Replace sidecars that you wrote or edited, too.")


@dataclass(frozen=True, kw_only=True)
class CaptionFlags(RunFlags, SidecarFlags, CaptionerFlags):
    save_features: Path | None = flag(None, "Output", "Store image features, to use as a source.", "PATH")
    redo: bool = flag(False, "Output", "Replace these items' rows, with any settings that you give.")
    where: str | None = flag(None, "Output", "With --redo: only these of their rows.", "SQL")


@dataclass(frozen=True, kw_only=True)
class ExportFlags(UrlFlags, SidecarFlags):
    folder: Path | None = flag(None, "Common", "Write images and .txt files, for kohya and its kin.", "DIR")
    metadata: Path | None = flag(None, "Common", "Write metadata.jsonl or .csv, for imagefolder.", "FILE")
    webdataset: Path | None = flag(None, "Common", "Write tar shards of images and captions.", "FOLDER")
    markdown: Path | None = flag(None, "Common", "Write a Markdown file for each document.", "DIR")
    report: Path | None = flag(None, "Common", "Write an HTML page of thumbnails and captions.", "FILE")
    where: str | None = flag(None, "Common", "Only these rows, as a DuckDB expression.", "SQL")
    prompt: str | None = flag(None, "Input", "Only this prompt's rows. A part of its text will do.", alias="-p")
    join: tuple[Path, ...] = flag((), "Input", JOIN_HELP, "TABLE", repeats=True)
    match: str | None = flag(None, "Input", MATCH_HELP, "any|all")
    top: int | str | None = flag(None, "Input", "Only the rows that are highest in --by.", "N|P%")
    by: str | None = flag(None, "Input", "The column for --top, such as score.", "COLUMN")
    text: str = flag("caption", "Text", "The column to export as the text.", "COLUMN")
    single_line: bool | None = flag(None, "Text", "Join a caption's lines, as kohya's scripts need.", negatable=True)
    strip_opening: bool | None = flag(None, "Text", "Drop 'The image shows' and the like.", negatable=True)
    tokenizer: str | None = flag(None, "Text", "Count tokens with this one, not CLIP's.", "NAME")
    max_tokens: int | None = flag(None, "Text", "Count the captions past this. CLIP's is 77.", "N")
    keep: tuple[str, ...] = flag((), "Output", "Add a column to --metadata and --webdataset.", "COLUMN", repeats=True)
    max_side: int | None = flag(
        None,
        "Output",
        "Shrink larger images in --folder and --webdataset.",
        "N",
        valid=(lambda side: side >= 1, "at least 1"),
    )
    keep_metadata: bool = flag(False, "Output", "Leave positions, serial numbers and full paths in the copies.")
    overwrite: bool = flag(False, "Output", "Replace another table's export, or other files.")
