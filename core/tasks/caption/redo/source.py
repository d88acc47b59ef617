"""The items of a redo, as a source."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from mmtool.core.errors import require
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import UNREADABLE_STAMP, Item
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.source import Source
from mmtool.core.sources.stdin import stdin_paths
from mmtool.core.sources.stored import located
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest, printable
from mmtool.core.table.snapshot import kind_of, snapshot
from mmtool.core.tasks.caption.redo.finding import find_stored
from mmtool.core.tasks.caption.settings import CaptionSettings


class Redone(Source):
    """The named items of a table, with its values for their kept columns."""

    def __init__(
        self, named: Sequence[object], null: bool, output: AnyPath, settings: CaptionSettings, where: str | None
    ) -> None:
        paths = [os.fspath(name) for name in named if isinstance(name, str | os.PathLike)]
        require(len(paths) == len(named), "--redo takes paths, not objects in memory.")
        names = [path for name in paths for path in (stdin_paths(null) if name == "-" else [name])]
        self._inputs = inputs = settings.inputs
        with snapshot(output) as table:
            kind = kind_of(table.footer)
            require(kind == "captions", f"--redo is for a table of captions, and this one holds {kind}.")
            self.schema, self.footer = table.schema, table.footer
            self._found = find_stored(names, table, inputs.selection(), where)
        self._selection = inputs.selection(inputs.placeholders)
        self.stored = {item.rows[0]["item_id"]: item for item in self._found.items}
        self.types = dict.fromkeys(inputs.keep, pa.null())
        self._kept = settings.extra_columns([self]).kept_names
        present = {field: name for field, name in self._kept.items() if name in self.schema.names}
        self.types = {**self.types, **{field: self.schema.field(name).type for field, name in present.items()}}

    def listing(self) -> Listing:
        """The filters apply. The items are split into clips already, and keep their hints' stamps."""
        filtering = replace(self._inputs, placeholders=(), clip_seconds=None)
        return Listing([self], self._selection.kind, regroup=filtering.listed)

    def items(self, walker: Walker) -> Iterator[Item]:
        walker.skipped.update(self._found.skipped)
        for name in self._found.unknown:
            problem = "the table has no row for it; to add one, caption it without --redo"
            yield Item(printable(name), digest("unknown", name), UNREADABLE_STAMP, problem=problem)
        for stored, item in located(self._found.items, self._selection):
            first = stored.rows[0]
            fields = {**item.fields, **{field: first.get(name) for field, name in self._kept.items()}}
            stamp, variant = item.stamp or UNREADABLE_STAMP, stored.stamp.variant
            stamp = stored.stamp.content if stored.stamp.content.startswith(f"{stamp}+") else stamp  # with its hints'
            yield replace(item, key=first["item_id"], stamp=stamp, variant=variant, fields=fields, source="")

    def count(self, walker: Walker) -> int:
        return len(self._found.items) + len(self._found.unknown)
