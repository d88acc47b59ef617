"""`mmtool.core.Captioner`: a model that is loaded once, for call after call."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, overload

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.options import GenerationOptions, several
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.defaults import (
    DEFAULT_CAPTION_MODEL,
    DEFAULT_FRAMES,
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_PROMPT,
    DEFAULT_SERVER_TIMEOUT,
)
from mmtool.core.registry.registry import registry
from mmtool.core.run.local import run_here
from mmtool.core.run.options import RunOptions
from mmtool.core.run.summary import Tally
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import Item
from mmtool.core.sources.links import Links
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.memory import named_sources
from mmtool.core.sources.prompts import placeholders
from mmtool.core.sources.source import Listed, Source
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import RESUME_COLUMNS, Row
from mmtool.core.tasks.caption.batches import Batch
from mmtool.core.tasks.caption.inputs import CaptionInputs
from mmtool.core.tasks.caption.intake import Intake
from mmtool.core.tasks.caption.labels import parse_choices, warn_of_low_coverage
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.server.client import Server
from mmtool.core.tasks.caption.server.dialect import parse_server_options
from mmtool.core.tasks.caption.settings import CaptionSettings, DatasetOptions, open_kv_cache
from mmtool.core.tasks.caption.task import CaptionTask

_LARGEST_GROUP = 128
_NOT_FOR_BATCHES = ("path", "prompt", "width", "height", "sha256", "made_with", *RESUME_COLUMNS)


class Captioner:
    """The keywords are those of `caption`. They are checked at once, and the weights are loaded on first use.

    It is pickled without the weights, so a process that gets it loads its own.
    """

    def __init__(
        self,
        model: AnyPath = DEFAULT_CAPTION_MODEL,
        *,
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
        stop_on_loop: bool = False,
        choices: AnyPath | Iterable[str] | None = None,
        frames: int = DEFAULT_FRAMES,
        pad: bool = False,
        schema: AnyPath | Mapping[str, Any] | None = None,
        exif: bool = False,
        image_column: str | Iterable[str] = (),
        column_prefix: str = "",
        fetch_urls: bool = False,
        allow_private_urls: bool = False,
        kv_cache: AnyPath | None = None,
        server: str | None = None,
        server_timeout: float = DEFAULT_SERVER_TIMEOUT,
        server_option: Mapping[str, Any] | str | Iterable[str] = (),
        device: str = "auto",
        precision: str = "auto",
        batch_size: int | str = "auto",
        memory: int | str | None = None,
    ) -> None:
        """`column_prefix` goes before the name of each column that a row or a batch gains."""
        self._column_prefix = column_prefix
        self._server = None if server is None else (server, server_timeout, parse_server_options(server_option))
        self._kv_cache = kv_cache
        self._settings = CaptionSettings(
            ModelChoice(model, revision, trust_remote_code),
            Hardware.parse(device, precision, batch_size, memory),
            GenerationOptions(
                prompt=(prompts := several(prompt)),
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
                think=think,
                max_pixels=max_pixels,
                stop_on_loop=stop_on_loop,
                choices=parse_choices(choices),
            ),
            DatasetOptions(several(image_column), links=Links(fetch_urls, allow_private_urls)),
            schema=None if schema is None else AnswerSchema(schema),
            intake=Intake(tuple(placeholders(prompts)), exif=exif),
        )
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        """`datasets` caches by a hash of this, so it names the model's revision too."""
        kept = {name: value for name, value in vars(self).items() if name not in ("_task", "_lock")}
        return kept | {"_made_with": dict(self._task.tables[0].settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare(vars(self).pop("_made_with"))

    @overload
    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, data: object) -> Iterator[Row]: ...

    def __call__(self, data: object) -> dict[str, Any] | Iterator[Row]:
        """For a row or a batch of `datasets` or Ray Data, its new columns. For anything else, as `caption`."""
        if not isinstance(data, Mapping):
            return self.caption(data)
        batch = Batch(data, self._settings)
        schema = self._task.tables[0].schema
        types = {column.name: column.type for column in schema if column.name not in _NOT_FOR_BATCHES}
        return batch.with_results(self._rows(batch.items()), types, self._column_prefix)

    def caption(self, sources: object) -> Iterator[Row]:
        """The rows for any sources that `caption` takes, in their order. A bad item gets an error row.

        Sources are read as rows are asked for, in groups that begin with one item and double.
        """
        items, size = (item for source in named_sources(sources) for item in self._items(source)), 1
        while group := list(islice(items, size)):
            for rows in self._rows(group):
                yield from ({name: row[name] for name in row if name not in RESUME_COLUMNS} for row in rows)
            size = min(2 * size, max(_LARGEST_GROUP, self._settings.hardware.batch_size or 0))

    def _prepare(self, made_with: Mapping[str, Any] | None = None) -> None:
        server = self._server and Server(*self._server)
        settings = replace(self._settings, server=server, kv_cache=open_kv_cache(self._kv_cache))
        inputs = CaptionInputs(None, settings.extra_columns([]), [], needs_tower=True)
        self._task = CaptionTask(settings, inputs, None, settings.hardware, made_with)
        self._task.start_worker = cache(self._task.start_worker)
        self._lock = threading.Lock()

    def _items(self, source: AnyPath | Source) -> Iterator[Item]:
        if isinstance(source, Source):
            yield from source.items(Walker(registry.decodable_files(), Counter()))
        elif listing := CaptionInputs.open([source], self._settings, False, OutputGuard()).listing:
            with listing.items() as items:
                yield from items

    def _rows(self, items: list[Item]) -> list[list[Row]]:
        """One pass of the run loop. Each item is known by its place, so that one named twice gets rows twice."""
        numbered = [replace(item, key=digest(str(number)), variant="") for number, item in enumerate(items)]
        found: dict[str, list[Row]] = defaultdict(list)
        options = RunOptions([None], on_row=lambda row: found[row["item_id"]].append(row))
        listing = Listing([Listed(numbered)], registry.decodable_files())
        with self._lock:
            summary = run_here(lambda *_: self._task, self._settings.hardware, listing, options)
        warn_of_low_coverage(summary.counts[Tally.DOUBTFUL_LABELS])
        return [found[item.key] for item in numbered]
