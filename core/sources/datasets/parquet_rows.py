"""Parquet files with an image column."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace

import pyarrow as pa

from mmtool.core.errors import describe, require
from mmtool.core.sources.datasets import rows
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.sources.source import Source
from mmtool.core.table.parquet import UNREADABLE, open_parquet

_BATCH_ROWS = 8


class ParquetSource(Source):
    """Reads a few rows at a time, since one row group of images can be gigabytes."""

    def __init__(self, path: str, schema: pa.Schema, selection: rows.Selection) -> None:
        self.container, self.location = replace(rows.Container.on_disk(path, selection), numbers_links=True), path
        self._group: int | None = None
        """The only row group to read."""
        self.column_names = tuple(schema.names)
        self.fields = rows.found_fields(selection, schema.names)
        self.types = {field: schema.field(name).type for field, name in self.fields.items()}

    def count(self, walker: Walker) -> int:
        with open_parquet(self.container.shown) as file:
            return int((file.metadata if self._group is None else file.metadata.row_group(self._group)).num_rows)

    def batches(self, columns: Sequence[str]) -> Generator[tuple[int, pa.RecordBatch | Item]]:
        """Each batch with the number of its first row. The rows of a damaged group come as error items."""
        wanted = list(dict.fromkeys([*columns, *self.fields.values()]))
        with open_parquet(self.container.shown) as file:
            end = 0
            for group in range(file.num_row_groups):
                number, end = end, end + file.metadata.row_group(group).num_rows
                if self._group not in (None, group):
                    continue
                try:
                    for batch in file.iter_batches(_BATCH_ROWS, [group], wanted, use_threads=False):
                        yield number, batch
                        number += len(batch)
                except UNREADABLE as error:
                    for lost in range(number, end):
                        yield lost, self.container.bad_row(lost, f"its row group is damaged: {describe(error)}")


class ParquetImages(ParquetSource):
    def __init__(self, path: str, schema: pa.Schema, selection: rows.Selection, folder: str | None = None) -> None:
        super().__init__(path, schema, selection)
        if folder is not None:
            self.container = replace(self.container, folder=folder)
        with closing(self.batches(schema.names)) as batches:
            first_batch = next(batches, (0, None))[1]
        require(first_batch is not None, f"No rows in {path}.")
        sample = first_batch.to_pylist() if isinstance(first_batch, pa.RecordBatch) else []
        self._images = rows.image_columns(path, schema.names, sample, selection)
        self.holds_files = any(isinstance(row[name], str) for row in sample for name in self._images)
        self.is_partition = all(rows.is_own(row[name]) for row in sample for name in self._images)

    def split(self) -> list[Source]:
        with open_parquet(self.container.shown) as file:
            parts = [copy(self) for _ in range(file.num_row_groups)]
        for group, part in enumerate(parts):
            part._group, part.piece = group, str(group)
        return [self] if self.piece else [*parts]

    def items(self, walker: Walker) -> Iterator[Item]:
        for first_row, batch in self.batches(self._images):
            if isinstance(batch, Item):
                yield batch
                continue
            for number, row in enumerate(batch.to_pylist(), first_row):
                item = self.container.row(number, [row[name] for name in self._images])
                yield rows.with_fields(item, {field: row[name] for field, name in self.fields.items()})


class Unreadable(Source):
    """A shard that cannot be opened. It gets an error row, so that it does not stop the others."""

    is_partition = True

    def __init__(self, path: str, error: Exception) -> None:
        self.location = path
        self._item = rows.Container.on_disk(path).bad_row("", f"cannot read the file: {describe(error)}")

    def items(self, walker: Walker) -> Iterator[Item]:
        yield self._item

    def count(self, walker: Walker) -> int:
        return 1
