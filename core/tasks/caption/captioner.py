"""`mmtool.core.Captioner`: a model that is loaded once, for call after call."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, Unpack, overload

from mmtool.core.compute.threads import use_one_core_after_forks
from mmtool.core.errors import require
from mmtool.core.registry.defaults import (
    DEFAULT_CAPTION_MODEL,
)
from mmtool.core.registry.registry import registry
from mmtool.core.run.local import run_here
from mmtool.core.run.options import RunOptions
from mmtool.core.run.summary import Tally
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
from mmtool.core.tasks.caption.flags import CaptioningFlags, settings_of
from mmtool.core.tasks.caption.inputs import CaptionInputs
from mmtool.core.tasks.caption.labels import warn_of_low_coverage
from mmtool.core.tasks.caption.task import CaptionTask

log = logging.getLogger(__name__)

_LARGEST_GROUP = 128
_NOT_FOR_BATCHES = ("path", "prompt", "width", "height", "sha256", "made_with", *RESUME_COLUMNS)


class Captioner:
    """The keywords are those of `caption` that do not concern a table. They are checked at once.

    The weights are loaded on first use. It is pickled without them, so a process that gets it loads its own.
    """

    _has_warned = False

    def __init__(
        self,
        model: AnyPath = DEFAULT_CAPTION_MODEL,
        *,
        server: str | None = None,
        column_prefix: str = "",
        **flags: Unpack[CaptioningFlags],
    ) -> None:
        """`column_prefix` goes before the name of each column that a row or a batch gains."""
        for name in flags:
            require(name in CaptioningFlags.__optional_keys__, f"A Captioner does not take the keyword {name}.")
        self._model, self._server, self._column_prefix, self._flags = model, server, column_prefix, flags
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
        intake = self._settings.intake
        changes_rows = intake.include or intake.exclude or intake.min_size or intake.clip_seconds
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
        self._settings = settings = settings_of(self._model, self._flags, server=self._server)
        inputs = CaptionInputs(None, settings.extra_columns([]), [], needs_tower=True)
        self._task = CaptionTask(settings, inputs, None, settings.hardware, made_with)
        self._task.start_worker = cache(self._task.start_worker)
        self._lock = threading.Lock()

    def _items(self, source: AnyPath | Source) -> Iterator[Item]:
        if isinstance(source, Source):
            items = source.items(Walker(registry.decodable_files(), Counter()))
            yield from self._settings.intake.listed(items, Counter())
        else:
            inputs = CaptionInputs.open([source], self._settings, False, OutputGuard())
            self._task.check_inputs(inputs)
            assert inputs.listing
            with inputs.listing.items() as items:
                yield from items

    def _rows(self, items: list[Item]) -> list[list[Row]]:
        """One pass of the run loop. Each item is known by its place, so that one named twice gets rows twice."""
        numbered = [replace(item, key=digest(str(number)), variant="") for number, item in enumerate(items)]
        found: dict[str, list[Row]] = defaultdict(list)
        options = RunOptions([None], on_row=lambda row: found[row["item_id"]].append(row))
        listing = Listing([Listed(numbered)], registry.decodable_files())
        use_one_core_after_forks()  # `datasets.map` forks for num_proc
        with self._lock:
            summary = run_here(lambda *_: self._task, self._settings.hardware, listing, options)
        warn_of_low_coverage(summary.counts[Tally.DOUBTFUL_LABELS])
        return [found[item.key] for item in numbered]
