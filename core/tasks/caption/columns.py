"""The columns that a run adds to a table of captions or embeddings: its flags', a dataset's and a schema's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from mmtool.core.media import exif
from mmtool.core.media.pieces import PieceColumns
from mmtool.core.sources.datasets import features
from mmtool.core.sources.items import Item
from mmtool.core.sources.source import Source
from mmtool.core.table.snapshot import Snapshot, kind_of
from mmtool.core.table.spec import RESUME_COLUMNS, Evolution, Footer
from mmtool.core.table.values import as_text, widest
from mmtool.core.tasks.caption import curation
from mmtool.core.tasks.inputs import check_columns

CAPTIONS = {
    "prompt": pa.string(),
    "caption": pa.string(),
    "finish": pa.string(),
    "tokens": pa.int32(),
    "width": pa.int32(),
    "height": pa.int32(),
    "sha256": pa.string(),
}
"""Those of the first release. A new one goes into `ADDED_COLUMNS`."""
ADDED_COLUMNS: dict[str, pa.DataType] = {
    "reasoning": pa.string(),
    "logprob": pa.float64(),
    "repetition": pa.float64(),
    "made_with": pa.string(),
    "page": pa.int32(),
    **curation.COLUMNS,
}
"""Nullable columns that a stored table may lack."""


class ExtraColumns:
    """A name that the table already uses gets a prefix: `source_` for a kept column, `answer_` for a field.

    One of `ADDED_COLUMNS` gets `mmtool_` instead, since a stored table may hold the user's values under its name.
    """

    def __init__(
        self,
        keep: Sequence[str],
        sources: Sequence[Source],
        answer_types: Mapping[str, pa.DataType],
        optional_types: Mapping[str, pa.DataType] | None = None,
    ) -> None:
        """`optional_types` are mmtool's own columns that only some flags add."""
        self.optional_types = dict(optional_types or {})
        check_columns(keep, sources, "--keep")
        self._taken = {"path", "error", *RESUME_COLUMNS, *CAPTIONS, *features.COLUMNS, *self.optional_types}
        self.kept_names = {field: self._free_name(field, "source_") for field in sorted(keep)}
        self._answers = {field: self._free_name(field, "answer_") for field in answer_types}
        self._added = {name: self._free_name(name, "mmtool_") for name in ADDED_COLUMNS}
        self.added_types = {name: ADDED_COLUMNS[base_name] for base_name, name in self._added.items()}
        self.kept_types = {name: _common_type(field, sources) for field, name in self.kept_names.items()}
        self.answer_types = {name: answer_types[field] for field, name in self._answers.items()}

    def kept(self, item: Item) -> dict[str, Any]:
        """The table widens a column that a value does not fit."""
        values = {name: item.fields.get(field) for field, name in self.kept_names.items()}
        return {
            name: as_text(value) if value is not None and self.kept_types[name] == pa.string() else value
            for name, value in values.items()
        }

    def name_of(self, base_name: str) -> str:
        return self._added.get(base_name, base_name)

    @property
    def pieces(self) -> PieceColumns:
        return PieceColumns("start" in self.optional_types, self.name_of("page"))

    def built_in(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """mmtool's own values, under the names that they have in this table."""
        return {self.name_of(name): value for name, value in values.items()}

    def answers(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: fields[field] for field, name in self._answers.items()}

    def evolution(
        self, stored: Footer | None, footer: Footer, defaults: Footer, aliases: Mapping[str, Collection[object]]
    ) -> Evolution:
        """A table may lack the added columns, and those that this run's --keep or --exif add."""
        grown = _grown(stored, footer) if stored else {}
        added = self.added_types | (self.kept_types | self.optional_types if grown else {})
        return Evolution(added, defaults, {**aliases, **grown}, self.kept_types)

    def _free_name(self, name: str, prefix: str) -> str:
        while name.casefold() in self._taken:  # DuckDB ignores case
            name = prefix + name
        self._taken.add(name.casefold())
        return name


def kept_columns(table: Snapshot) -> dict[str, str]:
    """The table's name for each column that was kept from a dataset."""
    renamed = {field: f"source_{field}" for field in table.footer.get("keep") or ()}
    return {field: name if name in table.schema.names else field for field, name in renamed.items()}


def text_column(table: Snapshot) -> str | None:
    """The column with each row's text. A table of embeddings has one only if it was scored."""
    return "caption" if kind_of(table.footer) == "captions" else kept_columns(table).get(table.footer["score"])


def _grown(stored: Footer, footer: Footer) -> dict[str, list[object]]:
    """The stored `keep` and `exif`, where this run only adds to them. No stored column may change its name."""
    before, fields = set(stored.get("keep") or ()), (stored.get("schema") or {}).get("properties") or ()
    grown, new = {}, set(footer["keep"] or ()) - before
    if new and before <= set(footer["keep"]):
        grown["keep"] = [stored.get("keep")]
    if footer["exif"] and not stored.get("exif"):
        grown["exif"], new = [stored.get("exif", False)], new | set(exif.COLUMNS)
    taken = {name.casefold() for name in (*before, *fields, *ADDED_COLUMNS)}
    return grown if taken.isdisjoint(name.casefold() for name in new) else {}


def _common_type(field: str, sources: Sequence[Source]) -> pa.DataType:
    """Null where no value says, so that the type of the stored values stands."""
    return widest((source.types[field] for source in sources if field in source.types), pa.null())
