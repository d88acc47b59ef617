"""The items of a redo, as a source."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from mmtool.core.errors import require
from mmtool.core.registry.registry import registry
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import UNREADABLE_STAMP, Item
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.source import Source
from mmtool.core.sources.stdin import stdin_paths
from mmtool.core.sources.stored import located
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest, printable
from mmtool.core.table.snapshot import snapshot
from mmtool.core.tasks.caption.inputs import CaptionInputs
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
        self._dataset, kind = settings.dataset, registry.decodable_files()
        fields = settings.intake.placeholders
        self._selection = Selection(
            self._dataset.image_columns, (), self._dataset.split, self._dataset.subset, kind, self._dataset.links
        )
        with snapshot(output) as table:
            self.schema, self.footer = table.schema, table.footer
            self._found = find_stored(names, table, self._selection, where)
        self._selection = replace(self._selection, fields=fields)
        self.stored = {item.rows[0]["item_id"]: item for item in self._found.items}
        self.types = dict.fromkeys(self._dataset.keep, pa.null())
        self._kept = settings.extra_columns([self]).kept_names
        present = {field: name for field, name in self._kept.items() if name in self.schema.names}
        self.types = {**self.types, **{field: self.schema.field(name).type for field, name in present.items()}}

    def inputs(self, settings: CaptionSettings) -> CaptionInputs:
        intake = settings.intake
        listing = Listing(
            [self], self._selection.kind, regroup=replace(intake, placeholders=(), clip_seconds=None).listed
        )
        return CaptionInputs(listing, settings.extra_columns([self]), [], needs_tower=True)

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
