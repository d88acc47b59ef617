"""`mmtool.core.caption`."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from mmtool.core.captioning.options import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL, DEFAULT_PROMPT, CaptionOptions
from mmtool.core.captioning.task import CaptionTask
from mmtool.core.hardware import Hardware
from mmtool.core.run.loop import RunOptions, run
from mmtool.core.run.summary import Summary
from mmtool.core.sources.kinds import IMAGES
from mmtool.core.sources.listing import Listing, Source
from mmtool.core.table.layout import layout_of


def caption(
    sources: Source | Iterable[Source],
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

    Each keyword is the `mmtool caption` flag of the same name. With `output=None` no table is written, and the rows
    go to `on_row` as they finish or, without it, to `Summary.rows`.

    A bad item gets an error row. Anything that stops the run raises `MmtoolError`, and finished rows are kept.
    """
    options = CaptionOptions(
        prompt=(prompt,) if isinstance(prompt, str) else tuple(dict.fromkeys(prompt)),
        system=system or None,
        max_new_tokens=max_new_tokens,
        detail=detail,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        repetition_penalty=repetition_penalty,
        whole_sentences=whole_sentences,
    )
    task = CaptionTask(
        model, revision, trust_remote_code, options, Hardware.parse(device, precision, batch_size, memory)
    )
    outputs = [None if output is None else layout_of(output)]
    return run(task, Listing(sources, IMAGES, null=null), RunOptions(outputs, limit, overwrite, on_row, on_progress))
