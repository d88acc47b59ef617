"""`mmtool.core.caption`."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mmtool.core.captioning.options import (
    DEFAULT_FRAMES,
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_MODEL,
    DEFAULT_PROMPT,
    CaptionOptions,
)
from mmtool.core.captioning.prompts import placeholders
from mmtool.core.captioning.report import Report
from mmtool.core.captioning.schema import AnswerSchema
from mmtool.core.captioning.sidecars import Sidecars
from mmtool.core.captioning.task import CaptionTask
from mmtool.core.checkpoint import ModelChoice
from mmtool.core.errors import require
from mmtool.core.hardware import Hardware
from mmtool.core.run.loop import RunOptions, run
from mmtool.core.run.summary import Summary
from mmtool.core.sources.datasets.hugging_face import HuggingFaceImages
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.kinds import MEDIA
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.memory import InMemory
from mmtool.core.sources.source import Source
from mmtool.core.table.layout import layout_of


def caption(
    sources: object,
    output: str | os.PathLike[str] | None = "captions.parquet",
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    revision: str | None = None,
    trust_remote_code: bool = False,
    prompt: str | Iterable[str] = DEFAULT_PROMPT,
    system: str | None = None,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    detail: str = "low",
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    repetition_penalty: float | None = None,
    whole_sentences: bool = False,
    frames: int = DEFAULT_FRAMES,
    pad: bool = False,
    schema: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    split: str | None = None,
    subset: str | None = None,
    image_column: str | Iterable[str] = (),
    keep: str | Iterable[str] = (),
    save_features: str | os.PathLike[str] | None = None,
    sidecar: str | None = None,
    prefix: str = "",
    suffix: str = "",
    overwrite_sidecars: bool = False,
    report: str | os.PathLike[str] | None = None,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | str = "auto",
    memory: int | str | None = None,
    null: bool = False,
    limit: int | None = None,
    overwrite: bool = False,
    on_row: Callable[[dict[str, Any]], None] | None = None,
    on_progress: Callable[[Summary], None] | None = None,
) -> Summary:
    """Caption the sources into a Parquet table, or finish an earlier run into the same output.

    `sources` is one source or a list: paths, PIL images, tensors or `ImageFeatures`. An inner list is several
    images in one prompt.

    Each keyword is the `mmtool caption` flag of the same name. With `output=None` no table is written, and the rows
    go to `on_row` as they finish or, without it, to `Summary.rows`.

    A bad item gets an error row. Anything that stops the run raises `MmtoolError`, and finished rows are kept.
    """
    options = CaptionOptions(
        prompt=_several(prompt),
        system=system or None,
        max_new_tokens=max_new_tokens,
        detail=detail,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        repetition_penalty=repetition_penalty,
        whole_sentences=whole_sentences,
        frames=frames,
        pad=pad,
    )
    hardware = Hardware.parse(device, precision, batch_size, memory)
    outputs = [None if output is None else layout_of(output)]
    if save_features is not None:
        outputs.append(stored := layout_of(save_features))
        require(outputs[0] is None or outputs[0].path != stored.path, "--save-features must differ from the output.")
    require(sidecar or not (prefix or suffix or overwrite_sidecars), "--prefix, --suffix and the like need --sidecar.")
    fields = _several([*_several(keep), *placeholders(options.prompt)])
    selection = Selection(_several(image_column), fields, split, subset)
    listing = Listing(_named(sources), MEDIA, null=null, opener=lambda name: open_dataset(name, selection))
    on_hub = any(isinstance(source, HuggingFaceImages) for source in listing.sources)
    require(
        on_hub or not (split or subset), "--split and --subset apply to Hugging Face datasets, and no source is one."
    )
    task = CaptionTask(
        ModelChoice(model, revision, trust_remote_code),
        options,
        hardware,
        listing.sources,
        selection.image_columns,
        _several(keep),
        schema=None if schema is None else AnswerSchema(schema),
        saves_features=save_features is not None,
        sidecars=Sidecars(sidecar, prefix, suffix, overwrite or overwrite_sidecars) if sidecar else None,
        report=None if report is None else Report(report, overwrite),
    )
    summary = run(task, listing, RunOptions(outputs, limit, overwrite, on_row, on_progress))
    if task.report:
        task.report.write(task.checkpoint.name, summary)
    return summary


def _several(texts: str | Iterable[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(dict.fromkeys(texts))


def _named(sources: object) -> list[str | os.PathLike[str] | Source]:
    many = isinstance(sources, Iterable) and not isinstance(sources, str | bytes) and not hasattr(sources, "shape")
    listed = list(sources) if many and isinstance(sources, Iterable) else [sources]
    return [one if isinstance(one, str | os.PathLike) else InMemory(one, number) for number, one in enumerate(listed)]
