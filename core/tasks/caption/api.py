"""`mmtool.core.caption`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from importlib.metadata import entry_points
from types import SimpleNamespace
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.prompts import placeholders
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.run.loop import RunOptions, run
from mmtool.core.run.shard import Shard
from mmtool.core.run.summary import Summary
from mmtool.core.sources.datasets.hugging_face import HuggingFaceImages
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.memory import InMemory
from mmtool.core.sources.source import Source
from mmtool.core.storage.kinds import MEDIA
from mmtool.core.table.layout import layout_of
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.server import Server
from mmtool.core.tasks.caption.settings import (
    DEFAULT_FRAMES,
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_MODEL,
    DEFAULT_PROMPT,
    DEFAULT_SERVER_TIMEOUT,
    CaptionOptions,
    several,
)
from mmtool.core.tasks.caption.sidecars import Sidecars
from mmtool.core.tasks.caption.task import CaptionTask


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
    kv_cache: str | os.PathLike[str] | None = None,
    server: str | None = None,
    server_timeout: float = DEFAULT_SERVER_TIMEOUT,
    shard: str | None = None,
    ray: str | None = None,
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
    arguments = dict(locals())
    outputs = [None if output is None else layout_of(output)]
    if save_features is not None:
        outputs.append(stored := layout_of(save_features))
        require(outputs[0] is None or outputs[0].path != stored.path, "--save-features must differ from the output.")
    options = RunOptions(outputs, limit, overwrite, on_row, on_progress, Shard.parse(shard), ray)
    require(not (report and shard), "--report covers a whole job. Add it to a last run without --shard.")
    task, listing = caption_job(_named(sources), arguments)
    assert listing
    summary = run(task, listing, options)
    if task.report:
        task.report.write(task.checkpoint.name, summary)
    return summary


def caption_job(
    sources: Sequence[str | os.PathLike[str] | Source] | None, arguments: Mapping[str, Any]
) -> tuple[CaptionTask, Listing | None]:
    """From the arguments of `caption`, by name. With no sources the task can only be profiled."""
    given = SimpleNamespace(**arguments)
    shaping = {field.name: arguments[field.name] for field in fields(CaptionOptions)}
    shaping |= {"prompt": several(given.prompt), "system": given.system or None}
    options = CaptionOptions(**shaping)
    hardware = Hardware.parse(given.device, given.precision, given.batch_size, given.memory)
    extras = given.prefix or given.suffix or given.overwrite_sidecars
    require(given.sidecar or not extras, "--prefix, --suffix and the like need --sidecar.")
    for name in ("save_features", "kv_cache", "ray", "revision", "memory") if given.server else ():
        require(arguments[name] is None, f"--{name.replace('_', '-')} does not apply with --server.")
    local = given.precision == given.device == "auto"
    require(local or not given.server, "--device and --precision do not apply with --server.")
    keep = several(given.keep)
    selection = Selection(
        several(given.image_column), several([*keep, *placeholders(options.prompt)]), given.split, given.subset
    )
    opener = partial(open_dataset, selection=selection)
    listing = None if sources is None else Listing(sources, MEDIA, null=given.null, opener=opener)
    listed = listing.sources if listing else []
    require(
        any(isinstance(source, HuggingFaceImages) for source in listed) or not (given.split or given.subset),
        "--split and --subset apply to Hugging Face datasets, and no source is one.",
    )
    replaces = given.overwrite or given.overwrite_sidecars
    task = CaptionTask(
        ModelChoice(given.model, given.revision, given.trust_remote_code),
        options,
        hardware,
        listed,
        selection.image_columns,
        keep,
        schema=None if given.schema is None else AnswerSchema(given.schema),
        saves_features=given.save_features is not None,
        sidecars=Sidecars(given.sidecar, given.prefix, given.suffix, replaces) if given.sidecar else None,
        report=None if given.report is None else Report(given.report, given.overwrite),
        cache_format=None if given.kv_cache is None else _cache_format(given.kv_cache),
        server=None if given.server is None else Server(given.server, given.server_timeout),
    )
    return task, listing


def _cache_format(folder: str | os.PathLike[str]) -> Any:
    """The formats live in `mmtool.quant`, which this package finds as it finds families."""
    return entry_points(group="mmtool.kv_caches")["calibrated"].load()(folder)


def _named(sources: object) -> list[str | os.PathLike[str] | Source]:
    many = isinstance(sources, Iterable) and not isinstance(sources, str | bytes) and not hasattr(sources, "shape")
    listed = list(sources) if many and isinstance(sources, Iterable) else [sources]
    return [one if isinstance(one, str | os.PathLike) else InMemory(one, number) for number, one in enumerate(listed)]
