"""`mmtool.core.caption`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from mmtool.core.errors import require
from mmtool.core.registry.defaults import (
    DEFAULT_CAPTION_MODEL,
    DEFAULT_FRAMES,
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_PROMPT,
    DEFAULT_SERVER_TIMEOUT,
)
from mmtool.core.run.executors import run
from mmtool.core.run.options import RunOptions
from mmtool.core.run.shard import Shard
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.run.task import TaskFactory
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.memory import named_sources
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.layout import layout_of
from mmtool.core.tasks.caption.flags import CaptioningFlags, settings_of
from mmtool.core.tasks.caption.inputs import CaptionInputs
from mmtool.core.tasks.caption.labels import choices_file, warn_of_low_coverage
from mmtool.core.tasks.caption.redo.inheriting import inherits_on_redo
from mmtool.core.tasks.caption.redo.source import Redone
from mmtool.core.tasks.caption.redo.task import RedoTask
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.schema import schema_file
from mmtool.core.tasks.caption.settings import CaptionSettings
from mmtool.core.tasks.caption.sidecars import Sidecars
from mmtool.core.tasks.caption.task import CaptionTask
from mmtool.core.tasks.caption.wording import Wording
from mmtool.core.tasks.ledger import Ledger


@inherits_on_redo
def caption(
    sources: object,
    output: AnyPath | None = "captions.parquet",
    *,
    model: AnyPath = DEFAULT_CAPTION_MODEL,
    revision: str | None = None,
    trust_remote_code: bool = False,
    prompt: str | Iterable[str] = DEFAULT_PROMPT,
    system: str | None = None,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    think: bool = False,
    detail: str = "low",
    max_pixels: int | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    repetition_penalty: float | None = None,
    whole_sentences: bool = False,
    stop_on_loop: bool | None = None,
    choices: AnyPath | Iterable[str] | None = None,
    frames: int = DEFAULT_FRAMES,
    pad: bool = False,
    schema: AnyPath | Mapping[str, Any] | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    min_size: int | None = None,
    exif: bool = False,
    clip_seconds: float | None = None,
    split: str | None = None,
    subset: str | None = None,
    image_column: str | Iterable[str] = (),
    keep: str | Iterable[str] = (),
    fetch_urls: bool = False,
    allow_private_urls: bool = False,
    save_features: AnyPath | None = None,
    sidecar: str | None = None,
    prefix: str | None = None,
    suffix: str | None = None,
    overwrite_sidecars: bool = False,
    report: AnyPath | None = None,
    kv_cache: AnyPath | None = None,
    server: str | None = None,
    server_timeout: float = DEFAULT_SERVER_TIMEOUT,
    server_option: Mapping[str, Any] | str | Iterable[str] = (),
    shard: str | None = None,
    ray: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | str = "auto",
    memory: int | str | None = None,
    null: bool = False,
    limit: int | None = None,
    overwrite: bool = False,
    redo: bool = False,
    where: str | None = None,
    on_row: Callable[[dict[str, Any]], None] | None = None,
    on_progress: Callable[[Summary], None] | None = None,
) -> Summary:
    """Caption the sources into a Parquet table, or finish an earlier run into the same output.

    `sources` is one source or a list: paths, PIL images, tensors or `ImageFeatures`. An inner list is several
    images in one prompt.

    Each keyword is the `mmtool caption` flag of the same name. With `output=None` no table is written, and the rows
    go to `on_row` as they finish or, without it, to `Summary.rows`.

    With `redo`, a setting that is left out is the table's own, and not the default above.

    A bad item gets an error row. Anything that stops the run raises `MmtoolError`, and finished rows are kept.
    """
    outputs = [None if output is None else layout_of(output)]
    if save_features is not None:
        outputs.append(stored := layout_of(save_features))
        require(outputs[0] is None or outputs[0].path != stored.path, "--save-features must differ from the output.")
    options = RunOptions(outputs, limit, overwrite, on_row, on_progress, Shard.parse(shard), ray)
    require(not (report and shard), "--report covers a whole job. Add it to a last run without --shard.")
    require(redo or where is None, "--where needs --redo.")
    require(not (server and ray), "--ray does not apply with --server.")
    require(sidecar or not (prefix or suffix or overwrite_sidecars), "--prefix, --suffix and the like need --sidecar.")
    flags = CaptioningFlags(
        revision=revision,
        trust_remote_code=trust_remote_code,
        prompt=prompt,
        system=system,
        max_new_tokens=max_new_tokens,
        think=think,
        detail=detail,
        max_pixels=max_pixels,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        repetition_penalty=repetition_penalty,
        whole_sentences=whole_sentences,
        stop_on_loop=stop_on_loop,
        choices=choices,
        frames=frames,
        pad=pad,
        schema=schema,
        include=include,
        exclude=exclude,
        min_size=min_size,
        exif=exif,
        clip_seconds=clip_seconds,
        split=split,
        subset=subset,
        image_column=image_column,
        fetch_urls=fetch_urls,
        allow_private_urls=allow_private_urls,
        kv_cache=kv_cache,
        server_timeout=server_timeout,
        server_option=server_option,
        device=device,
        precision=precision,
        batch_size=batch_size,
        memory=memory,
    )
    sidecars = None
    if sidecar:
        wording, ledger = Wording(prefix, suffix), Ledger(str(outputs[0].path) if outputs[0] else "")
        sidecars = Sidecars(sidecar, wording, ledger, overwrite=overwrite, overwrite_sidecars=overwrite_sidecars)
    settings = settings_of(model, flags, server=server, keep=keep, saves_features=len(outputs) > 1, sidecars=sidecars)
    page = None if report is None else Report(report, overwrite)
    guard = OutputGuard([*outputs, report])
    guard.check(schema_file(schema), *(fs.matching(kv_cache, "*") if kv_cache else ()))
    guard.check(choices_file(choices))
    named = list(named_sources(sources))
    if redo and output is not None:
        source = Redone(named, null, output, settings, where)
        inputs = source.inputs(settings)
        task: TaskFactory = partial(RedoTask, source, settings, inputs, page)
    else:
        inputs = CaptionInputs.open(named, settings, null, guard, is_shared=bool(shard or ray))
        task = partial(CaptionTask, settings, inputs, page)
    assert inputs.listing
    summary = run(task, settings.hardware, inputs.listing, options)
    _close_accounts(summary, settings)
    if page and not summary.counts[Tally.OLD_TABLE_KEPT]:
        page.write(summary.succeeded, summary.failed)
    return summary


def _close_accounts(summary: Summary, settings: CaptionSettings) -> None:
    for hint in settings.intake.hints:
        summary.skipped.pop(f".{hint.lower()}", None)
    if small := summary.counts[Tally.TOO_SMALL]:
        summary.skipped[Tally.TOO_SMALL.value] = small
    warn_of_low_coverage(summary.counts[Tally.DOUBTFUL_LABELS])
