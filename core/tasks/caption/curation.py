"""What people and later runs add to a caption's row: an edit, a rejection, and that its file is gone."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from mmtool.core.table.snapshot import Snapshot, kind_of, own_or_free_column
from mmtool.core.table.spec import Marks, Row

COLUMNS = {"model_caption": pa.string(), "rejected": pa.bool_(), "gone": pa.bool_(), "sidecars_read": pa.string()}
"""`sidecars_read` is JSON: for each ending, a digest of the edited sidecar that the row has taken in."""


@dataclass(frozen=True)
class Curated:
    """The part of a row that a person decides."""

    caption: str | None
    model_caption: str | None = None
    """The model's words, if `caption` is a person's."""
    rejected: bool | None = None
    sidecars_read: str | None = None

    @property
    def is_edited(self) -> bool:
        return self.model_caption is not None

    @property
    def original(self) -> str | None:
        return self.model_caption if self.is_edited else self.caption

    @property
    def read_marks(self) -> dict[str, str | None]:
        return dict(json.loads(self.sidecars_read or "{}"))

    def with_caption(self, text: str | None) -> "Curated":
        return Curated(text, None if text == self.original else self.original, self.rejected, self.sidecars_read)


class Curation:
    """Reads and writes those parts under the names that one table has for them."""

    def __init__(self, name_of: Callable[[str], str], *, has_captions: bool = True) -> None:
        self.names = {name: name_of(name) for name in COLUMNS}
        self.types = {self.names[name]: kind for name, kind in COLUMNS.items()}
        self.marks = Marks(self.names["gone"], self.names["rejected"])
        self.stored_types = self.types if has_captions else {name: self.types[name] for name in self.marks}

    @classmethod
    def of(cls, table: Snapshot) -> "Curation":
        return cls(partial(own_or_free_column, table), has_captions=kind_of(table.footer) == "captions")

    def read(self, row: Row) -> Curated:
        model_caption, rejected, _, sidecars_read = map(row.get, self.names.values())
        return Curated(row.get("caption"), model_caption, rejected or None, sidecars_read)

    def values(self, curated: Curated) -> Row:
        return {self.names.get(name, name): value for name, value in vars(curated).items()}

    def is_hidden(self, row: Row) -> bool:
        return any(map(row.get, self.marks))

    def carried(self, rows: Sequence[Row], earlier: Sequence[Row]) -> list[Row]:
        """The model's words in `rows`, which may be another item's, with what people did to the `earlier` ones."""
        by_prompt, carried = {row["prompt"]: self.read(row) for row in earlier}, []
        rejected = any(curated.rejected for curated in by_prompt.values()) or None
        for row in rows:
            before = self.read(earlier[0]) if len(rows) == len(earlier) == 1 else by_prompt.get(row["prompt"])
            curated = Curated(self.read(row).original, None, rejected, before.sidecars_read if before else None)
            if before and before.is_edited and row.get("error") is None:
                curated = curated.with_caption(before.caption)
            carried.append(row | self.values(curated) | {self.marks.gone: None})
        return carried
