"""Changing a table's stored rows outside a run, under the same lock and through the same journal."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain

import pyarrow as pa

from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.journal import BATCH_ROWS, REPLACES
from mmtool.core.table.layout import layout_of
from mmtool.core.table.opening import open_store
from mmtool.core.table.snapshot import Snapshot, snapshot
from mmtool.core.table.spec import RESUME_COLUMNS, Evolution, Row, TableSpec
from mmtool.core.table.store import Store

Changes = Mapping[tuple[str, str], Row]
"""New values, by the `item_id` and the `prompt` of their row. That is empty in a table without prompts."""


class Editor:
    def __init__(self, store: Store, table: Snapshot) -> None:
        self._store, self.table = store, table

    def save(self, changes: Changes, added: Mapping[str, pa.DataType], removed: Collection[str] = ()) -> None:
        """Store all of the changes or none, and remove the items with the `removed` ids. Call it once.

        `added` are columns that the table gains if it lacks them.
        """
        if not changes and not removed:
            return
        schema, items = self.table.schema, self._changed_items(changes, set(removed))
        items += [[{REPLACES: key}] for key in removed]
        columns = {field.name: field.type for field in schema if field.name not in ("path", "error", *RESUME_COLUMNS)}
        settings = {name: value for name, value in self.table.footer.items() if name != "format_version"}
        spec = TableSpec({**columns, **added}, settings, evolution=Evolution(added, widening=columns))
        self._store.begin(spec)
        journal = self._store.new_journal(spec.schema)
        try:
            journal.append_together(
                list(chain(*items[start : start + BATCH_ROWS])) for start in range(0, len(items), BATCH_ROWS)
            )
            journal.sync()
        except OSError as error:
            journal.close()
            raise self._store.write_failure(error) from error
        self._store.publish(journal)
        self._store.tidy()

    def _changed_items(self, changes: Changes, removed: set[str]) -> list[list[Row]]:
        """Every row of the items that change, since an item's rows are replaced together."""
        items = defaultdict(list)
        for row in self.table.rows_of({key for key, _ in changes} - removed):
            items[row["item_id"]].append(row | changes.get((row["item_id"], row.get("prompt", "")), {}))
        return list(items.values())


@contextmanager
def editing(table: AnyPath) -> Iterator[Editor]:
    """Lock an existing table. Raises `Busy` while a run writes it."""
    with ExitStack() as stack:
        store = stack.enter_context(open_store(layout_of(table), False, ""))
        yield Editor(store, stack.enter_context(snapshot(table)))
