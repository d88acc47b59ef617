"""The append-only file that holds finished rows until they are published as Parquet.

A journal is a series of frames: payload length, CRC-32, payload. The first payload is an Arrow schema and each later
one a record batch, or a wider schema for the batches after it. A crash can only tear the last frame, which the checksum
exposes.
"""

import os
import struct
import uuid
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Self

import pyarrow as pa

from mmtool.core.storage import fs
from mmtool.core.table.spec import Row
from mmtool.core.table.values import array_of

_HEADER = struct.Struct("<QI")
ORDER, REPLACES = "\x1forder", "\x1freplaces"
"""Bookkeeping columns: an item's position in the listing, and the id that it had before its folder was moved.

A row without an `item_id` is a tombstone: it only removes the item that `REPLACES` names.
These are always the last two columns, and the control character keeps their names apart from a user's.
"""
_EXTRA = (pa.field(ORDER, pa.int64()), pa.field(REPLACES, pa.string()))

SPILL = "\x1fspill"
"""The placeholder's column for the file's path. The control character keeps it apart from a user's columns."""
BATCH_ROWS = 2048
_BATCH_BYTES = 8 << 20


class Journal:
    def __init__(self, file: BinaryIO, schema: pa.Schema, end: int) -> None:
        self._file = file
        self._schema = schema
        self._schemas = {end: schema}
        """Each schema, by the offset of the first frame that uses it."""
        self.size = end

    @classmethod
    def create(cls, file: BinaryIO, schema: pa.Schema, *, overwrites: bool = False, shard: str = "") -> Self:
        notes = {b"_id": uuid.uuid4().hex[:12], b"_overwrites": "yes" if overwrites else "", b"_lane": shard}
        full = pa.schema([*schema, *_EXTRA], metadata={**schema.metadata, **notes})
        return cls(file, full, _write_frame(file, 0, full.serialize()))

    @classmethod
    def create_at(cls, path: Path, schema: pa.Schema, *, overwrites: bool, shard: str = "") -> Self:
        journal = cls.create(fs.open_file(path, "w+b", buffering=0), schema, overwrites=overwrites, shard=shard)
        fs.sync(path.parent)
        return journal

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """Open an earlier run's journal. Returns None if its first frame is incomplete."""
        file = fs.open_file(path, "rb", buffering=0)
        payload = _read_frame(file, 0)
        if payload is None:
            file.close()
            return None
        return cls(file, _read_schema(payload), _HEADER.size + len(payload))

    @property
    def id(self) -> str:
        return str(self._schema.metadata[b"_id"].decode())

    @property
    def shard(self) -> str:
        return str(self._schema.metadata.get(b"_lane", b"").decode())

    @property
    def overwrites(self) -> bool:
        """Whether publishing it replaces the whole output."""
        return bool(self._schema.metadata[b"_overwrites"])

    @property
    def table_schema(self) -> pa.Schema:
        metadata = {key: value for key, value in self._schema.metadata.items() if not key.startswith(b"_")}
        return pa.schema(list(self._schema)[: -len(_EXTRA)], metadata=metadata)

    def append(self, rows: list[dict[str, object]], widening: Collection[str] = ()) -> tuple[int, pa.RecordBatch]:
        """Write one batch; return where it starts, and its content. The `widening` columns may change their type."""
        schema = self._schema_at(self.size)
        arrays = [
            (array_of if field.name in widening else pa.array)([row.get(field.name) for row in rows], field.type)
            for field in schema
        ]
        if any(array.type != field.type for array, field in zip(arrays, schema, strict=True)):
            schema = pa.schema([field.with_type(array.type) for array, field in zip(arrays, schema, strict=True)])
            self.size = _write_frame(self._file, self.size, schema.serialize())
            self._schemas[self.size] = schema
        batch = pa.RecordBatch.from_arrays(arrays, schema=schema)
        offset, self.size = self.size, _write_frame(self._file, self.size, batch.serialize())
        return offset, batch

    def append_together(self, batches: Iterable[list[dict[str, object]]]) -> tuple[int, pa.RecordBatch]:
        """Write several frames atomically: a crash leaves all or none. Returns the first, as `append` does.

        A reader stops at a length of 0. So the first frame gets its header only when the others are on disk.
        """
        rest = (pa.RecordBatch.from_pylist(rows, self._schema) for rows in batches)
        first = next(rest)
        start, payload = self.size, first.serialize()
        end = start + _HEADER.size + len(payload)
        for batch in rest:
            end = _write_frame(self._file, end, batch.serialize())
        self.sync()
        _write_frame(self._file, start, payload)
        self.size = end
        return start, first

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def read(self, offset: int) -> pa.RecordBatch | None:
        payload = _read_frame(self._file, offset)
        return None if payload is None else pa.ipc.read_record_batch(pa.py_buffer(payload), self._schema_at(offset))

    def batches(self) -> Iterator[pa.RecordBatch]:
        offset, schema = min(self._schemas), self._schema
        while (payload := _read_frame(self._file, offset)) is not None:
            if (message := pa.ipc.read_message(pa.py_buffer(payload))).type == "schema":
                schema = _read_schema(payload)
            else:
                yield pa.ipc.read_record_batch(message, schema)
            offset += _HEADER.size + len(payload)

    def close(self) -> None:
        self._file.close()

    def _schema_at(self, offset: int) -> pa.Schema:
        return self._schemas[max(start for start in self._schemas if start <= offset)]


def _read_schema(payload: bytes) -> pa.Schema:
    stored = pa.ipc.read_schema(pa.py_buffer(payload))
    return pa.schema([*list(stored)[: -len(_EXTRA)], *_EXTRA], stored.metadata)


def _write_frame(file: BinaryIO, offset: int, payload: pa.Buffer) -> int:
    data = memoryview(_HEADER.pack(len(payload), zlib.crc32(payload)) + payload.to_pybytes())
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        offset, data = offset + written, data[written:]
    return offset


def _read_frame(file: BinaryIO, offset: int) -> bytes | None:
    header = os.pread(file.fileno(), _HEADER.size, offset)
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    if not 0 < length <= os.fstat(file.fileno()).st_size - offset - _HEADER.size:
        return None
    payload = os.pread(file.fileno(), length, offset + _HEADER.size)
    return payload if zlib.crc32(payload) == checksum else None


def spilled(rows: Iterable[Row], columns: Mapping[str, pa.DataType], path: Path) -> list[Row]:
    """Return the rows if they fit in one batch. Otherwise write them to `path`, and return a placeholder row."""
    batches, schema = batched(rows), pa.schema(columns.items())
    first, second = next(batches, []), next(batches, None)
    if second is None:
        return first
    try:
        with fs.open_file(path, "wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in chain([first, second], batches):
                writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
    except BaseException:
        fs.remove(path)
        raise
    return [{SPILL: str(path)}]


def unspilled(placeholder: Row) -> Iterator[list[Row]]:
    """Read the rows back in batches, each merged with the placeholder's values, and then remove the file."""
    with fs.open_file(placeholder[SPILL]) as file:
        for batch in pa.ipc.open_stream(file):
            yield [placeholder | row for row in batch.to_pylist()]
    fs.remove(placeholder[SPILL])


def batched(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += len(row.get("geometry") or b"")
        if len(batch) >= BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
