"""`mmtool.core.Captioner`: a model that is loaded once, for call after call."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, overload

from mmtool.core.compute.threads import use_one_core_after_forks
from mmtool.core.errors import require
from mmtool.core.flags.caption import CaptionerFlags
from mmtool.core.flags.common import DEFAULT_CAPTION_MODEL
from mmtool.core.registry.registry import registry
from mmtool.core.run.local import run_here
from mmtool.core.run.options import RunOptions
from mmtool.core.run.task import kept_loaded
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import Item
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.memory import named_sources
from mmtool.core.sources.source import Listed, Source
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import RESUME_COLUMNS, Row
from mmtool.core.tasks.caption.batches import Batch
from mmtool.core.tasks.caption.settings import CaptionSettings, caption_flags
from mmtool.core.tasks.caption.task import CaptionTask, check_features

log = logging.getLogger(__name__)

_LARGEST_GROUP = 128
_NOT_FOR_BATCHES = ("path", "prompt", "width", "height", "sha256", "made_with", *RESUME_COLUMNS)


class Captioner:
    """The keywords are those of `caption` that do not concern a table. They are checked at once.

    The weights are loaded on first use. It is pickled without them, so a process that gets it loads its own.
    """

    _has_warned = False

    def __init__(self, model: AnyPath = DEFAULT_CAPTION_MODEL, *, column_prefix: str = "", **keywords: Any) -> None:
        """`column_prefix` goes before the name of each column that a row or a batch gains."""
        for name in keywords:
            is_known = name in CaptionerFlags.declared() and name != "keep"
            require(is_known, f"A Captioner does not take the keyword {name}.")
        self._column_prefix, self._keywords = column_prefix, {"model": model, **keywords}
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        """`datasets` caches by a hash of this, so it names the model's revision too."""
        kept = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_settings", "_task", "_lock", "_has_warned")
        }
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
        inputs = self._settings.inputs
        changes_rows = inputs.include or inputs.exclude or inputs.min_size or inputs.clip_seconds
        require(
            not changes_rows, "Filters and clip_seconds change the number of rows, so they do not apply to a batch."
        )
        batch = Batch(data, self._settings)
        schema = self._task.tables[0].schema
        types = {column.name: column.type for column in schema if column.name not in _NOT_FOR_BATCHES}
        if not self._has_warned and (taken := batch.clashes(self._column_prefix + name for name in types)):
            self._has_warned = True
            log.warning("The data's own %s will be replaced. To keep it, give a column_prefix.", ", ".join(taken))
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
        self._settings = settings = CaptionSettings.of(caption_flags(self._keywords))
        self._task = CaptionTask(settings, None, settings.hardware, made_with, None)
        self._task.load = kept_loaded(self._task.load)
        self._lock = threading.Lock()

    def _items(self, source: AnyPath | Source) -> Iterator[Item]:
        if isinstance(source, Source):
            items = source.items(Walker(registry.decodable_files(), Counter()))
            yield from self._settings.inputs.listed(items, Counter())
        else:
            listing = self._settings.open([source], OutputGuard())
            check_features(listing.sources, self._task.backend.checkpoint)
            with listing.items() as items:
                yield from items

    def _rows(self, items: list[Item]) -> list[list[Row]]:
        """One pass of the run loop. Each item is known by its place, so that one named twice gets rows twice."""
        numbered = [replace(item, key=digest(str(number)), variant="") for number, item in enumerate(items)]
        rows_by_key: dict[str, list[Row]] = defaultdict(list)
        options = RunOptions([None], on_row=lambda row: rows_by_key[row["item_id"]].append(row))
        listing = Listing([Listed(numbered)], registry.decodable_files())
        use_one_core_after_forks()  # `datasets.map` forks for num_proc
        with self._lock:
            run_here(lambda *_: self._task, self._settings.hardware, listing, options)
        return [rows_by_key[item.key] for item in numbered]
