"""What every store promises, on a file and a folder, each on a disk and in an object store."""

import errno
import itertools
import os
import re
import shutil
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmtool.core.errors import MmtoolError, UsageError
from mmtool.core.storage import fs, object_stores
from mmtool.core.storage.names import digest
from mmtool.core.table import parquet
from mmtool.core.table.identity import Identity, Stamp
from mmtool.core.table.layout import layout_of
from mmtool.core.table.opening import open_store
from mmtool.core.table.snapshot import snapshot
from mmtool.core.table.spec import OtherSettings, TableSpec, read_footer
from mmtool.core.table.table import Table
from tests.helpers import wait_until

SPEC = TableSpec({"value": pa.int64()}, {"command": "test", "table": "numbers", "level": 1})
OTHER = replace(SPEC, settings={**SPEC.settings, "level": 2})
FAILED = 0
"""The value of an item that failed."""


class Change(NamedTuple):
    """An item gets two rows, `value` and its negative. A value of None removes the item."""

    name: str
    value: int | None
    former_name: str | None = None


def after(items, changes):
    items = dict(items)
    for change in changes:
        items.pop(change.former_name, None)
        items[change.name] = change.value
    return {name: value for name, value in items.items() if value is not None}


def items_of(rows):
    """Each item's value. Fails unless the item has exactly its two rows."""
    pairs = sorted((row["path"], row["value"]) for row in rows)
    items = dict(pairs)
    assert pairs == sorted((name, sign * value) for name, value in items.items() for sign in (1, -1))
    return items


class Output:
    """An output in a folder or a bucket that holds nothing else."""

    def __init__(self, name, s3):
        self.name, self.s3 = name, s3
        self.url = f"{s3.url if s3 else 'disk'}/{name}"

    def files(self):
        if self.s3:
            return {key: self.s3.read(key) for key in self.s3.keys()}  # noqa: SIM118
        return {str(path.relative_to("disk")): path.read_bytes() for path in Path("disk").rglob("*") if path.is_file()}

    def reset(self, files):
        if self.s3:
            self.url = f"{self.s3.new_bucket().url}/{self.name}"
        shutil.rmtree("disk", ignore_errors=True)
        for name, data in files.items():
            if self.s3:
                self.s3.client.put_object(Bucket=self.s3.bucket, Key=name, Body=data)
            else:
                Path("disk", name).parent.mkdir(parents=True, exist_ok=True)
                Path("disk", name).write_bytes(data)

    def finished(self):
        """The level and the items, as any Parquet reader sees them. Fails if a side file is left."""
        files = self.files()
        assert [name for name in files if not name.endswith(".parquet")] == []
        tables = [pq.read_table(BytesIO(data)) for data in files.values()]
        [level] = {read_footer(table.schema, self.url)["level"] for table in tables}
        return level, items_of(row for table in tables for row in table.to_pylist())

    def saved(self):
        """The level and the items, as mmtool reads them while a job is unfinished."""
        with snapshot(self.url) as table:
            return table.footer["level"], items_of(row for rows in table.row_groups() for row in rows.to_pylist())


@pytest.fixture(params=["disk out.parquet", "disk out/", "s3 out.parquet", "s3 out/"])
def output(request, monkeypatch):
    monkeypatch.setattr("mmtool.core.table.table.SAVE_SECONDS", 0.002)
    monkeypatch.setattr("mmtool.core.table.table.PART_ROWS", 4)
    monkeypatch.setattr("mmtool.core.table.remote_store.UPLOAD_SECONDS", 0)
    place, name = request.param.split()
    return Output(name, request.getfixturevalue("s3") if place == "s3" else None)


def run(output, changes, spec=SPEC, *, overwrite=False, sources="photos", tag="", interrupted=False, saved=None):
    """Make the changes that the table lacks, and return them. With a list `saved`, save and append each in turn."""
    checkpoints = set()
    with open_store(layout_of(output.url), overwrite, sources, tag) as store:
        checkpoint = store.checkpoint
        store.checkpoint = lambda journal: (checkpoint(journal), checkpoints.add((journal.id, journal.size)))
        store.stored_footer()
        with closing(Table(store, spec)) as table:
            missing = [change for change in changes if stored_value(table, change.name) != change.value]
            for change in missing:
                count = len(checkpoints)
                make(table, change)
                if saved is not None:
                    wait_until(lambda count=count: table.check() or len(checkpoints) > count)
                    saved.append(change)
        if not interrupted:
            store.completed()
    return missing


def stored_value(table, name):
    entry = table.entry(digest(name))
    return entry and items_of(table.rows(entry))[name]


def make(table, change):
    if change.value is None:
        table.revise(digest(change.name), [])
        return
    item = Identity(change.name, digest(change.name), Stamp("stamp"), change.former_name and digest(change.former_name))
    error = "it failed" if change.value == FAILED else None
    rows = [{"value": sign * change.value, "error": error} for sign in (1, -1)]
    table.add(item, 0, None, rows, succeeded=not error)


OLD = {"a": 1, "b": 2, "c": 3}
EDITS = [Change("d", 4), Change("a", 10), Change("moved", 2, former_name="b"), Change("c", None)]
REWRITE = [Change("bad", FAILED), Change("a", 100), Change("z", 26)]


FILLED = {}


@pytest.fixture
def filled(output):
    """It holds `OLD`, in two parts if it is a folder. Each kind is written once, and then copied."""
    if (kind := (output.name, bool(output.s3))) not in FILLED:
        run(output, [Change(*item) for item in OLD.items()], saved=[])
        FILLED[kind] = output.files()
    output.reset(FILLED[kind])
    return output


def test_rows_are_added_replaced_moved_and_removed(filled):
    assert filled.finished() == (1, OLD)
    run(filled, EDITS)
    assert filled.finished() == (1, {"a": 10, "moved": 2, "d": 4})


def test_a_rerun_does_only_what_is_missing(filled):
    run(filled, EDITS[:2], interrupted=True)
    assert run(filled, EDITS) == EDITS[2:]
    before = filled.files()
    assert (run(filled, EDITS), filled.files()) == ([], before)


def test_other_settings_and_columns_are_refused(filled):
    before = filled.files()
    with open_store(layout_of(filled.url), False, "photos") as store:
        assert store.stored_footer()["level"] == 1
    with pytest.raises(OtherSettings, match="--level was 1, now 2"):
        run(filled, EDITS, OTHER)
    with pytest.raises(OtherSettings, match="other columns"):
        run(filled, EDITS, replace(SPEC, columns={"value": pa.int32()}))
    assert filled.files() == before


def test_another_programs_file_is_replaced_only_with_overwrite(output):
    pq.write_table(pa.table({"value": [1]}), data := BytesIO())
    files = {output.name.replace("/", "/part-00000-0123456789ab.parquet"): data.getvalue()}
    output.reset(files)
    with pytest.raises(UsageError, match="did not write"):
        run(output, REWRITE)
    assert output.files() == files
    run(output, REWRITE, overwrite=True)
    assert output.finished() == (1, after({}, REWRITE))


def test_a_derived_table_with_other_settings_is_made_again(filled):
    derived = replace(OTHER, is_derived=True)
    with pytest.raises(OtherSettings):
        run(filled, REWRITE, replace(derived, settings={**OTHER.settings, "table": "letters"}))
    with pytest.raises(OtherSettings):
        run(filled, REWRITE, derived, tag="0of2")
    assert filled.finished() == (1, OLD)
    run(filled, REWRITE, derived)
    assert filled.finished() == (2, after({}, REWRITE))


@pytest.mark.parametrize("failures", [0, 3])
def test_an_overwrite_without_a_good_row_changes_nothing(filled, failures, caplog):
    before = filled.files()
    run(filled, [Change(f"bad{number}", FAILED) for number in range(failures)], OTHER, overwrite=True, saved=[])
    assert filled.files() == before
    assert caplog.text.count("No item succeeded") == bool(failures)


def test_an_interrupted_overwrite_goes_on_and_a_finished_one_starts_again(filled):
    run(filled, REWRITE[:2], overwrite=True, interrupted=True)
    assert run(filled, REWRITE, overwrite=True) == REWRITE[2:]
    assert filled.finished() == (1, after({}, REWRITE))
    assert run(filled, REWRITE[2:], overwrite=True) == REWRITE[2:]
    assert filled.finished() == (1, {"z": 26})


def test_an_overwrite_from_other_sources_starts_again(filled):
    run(filled, REWRITE[1:2], overwrite=True, interrupted=True)
    run(filled, REWRITE[2:], overwrite=True, sources="videos")
    assert filled.finished() == (1, {"z": 26})


WRITES = [
    (object_stores, "upload"),
    (object_stores, "upload_if_unchanged"),
    (object_stores, "remove"),
    (parquet, "write_groups"),
    (os, "pwrite"),
    (fs, "rename"),
    (fs, "remove"),
    (fs, "write_bytes"),
]


@contextmanager
def failing(output, number):
    """Fail the write with this number. Yields a list that then gets the files as a kill there would leave them."""
    numbers, killed = itertools.count(), []

    def guard(module, name):
        write = getattr(module, name)

        def guarded(target, *arguments):
            is_scratch = module is fs and "/disk/" not in str(target)
            is_idle = (module, name) == (fs, "remove") and not os.path.exists(target)
            if not (is_scratch or is_idle or str(target).endswith((".lock", ".turn"))) and next(numbers) == number:
                killed.append(output.files())
                raise OSError(errno.EIO, "Input/output error")
            return write(target, *arguments)

        return guarded

    with pytest.MonkeyPatch.context() as patch:
        for module, name in WRITES:
            patch.setattr(module, name, guard(module, name))
        yield killed


def each_failure(output, changes, spec=SPEC, **options):
    """Fail each write of a run in turn, and put the output in each distinct state that an error or a kill there leaves.

    Yields the changes that had been saved by then.
    """
    start, seen = output.files(), set()
    for number in itertools.count():
        output.reset(start)
        saved = []
        with failing(output, number) as killed, suppress(MmtoolError):
            run(output, changes, spec, saved=saved, **options)
        if not killed:
            assert (saved, number > 2) == (changes, True)
            return
        failed = output.files()
        for files in failed, killed[0]:
            state = len(saved), *((re.sub("[0-9a-f]{12}", "ID", name), data) for name, data in files.items())
            if state not in seen:
                seen.add(state)
                if files is not failed:
                    output.reset(files)
                yield saved


@pytest.mark.slow
def test_no_failed_write_loses_or_doubles_a_saved_row(filled):
    edits = EDITS[1:]
    for saved in each_failure(filled, edits):
        assert filled.saved() in [(1, after(OLD, edits[: len(saved) + more])) for more in (0, 1)]
        assert set(run(filled, edits)).isdisjoint(saved)
        assert filled.finished() == (1, after(OLD, edits))


@pytest.mark.slow
def test_a_failed_overwrite_leaves_the_old_table_or_the_new_one(filled):
    changes = REWRITE[:2]
    states = [(1, OLD), (1, OLD), (2, after({}, changes))]
    for saved in each_failure(filled, changes, OTHER, overwrite=True):
        assert filled.saved() in states[len(saved) : len(saved) + 2]
        assert set(run(filled, changes, OTHER, overwrite=True)).isdisjoint(saved[1:])
        assert filled.finished() == states[-1]


@pytest.mark.slow
def test_an_interrupted_overwrite_does_not_go_on_with_a_later_ones_rows(output):
    first = [Change("a", 1)]
    run(output, first, overwrite=True, interrupted=True)
    for _ in each_failure(output, [Change("b", 2)], overwrite=True, sources="videos", interrupted=True):
        run(output, first, overwrite=True)
        assert output.saved() == (1, {"a": 1})


@pytest.mark.parametrize("output", ["disk out/"], indirect=True)
def test_no_failed_write_of_a_compaction_loses_or_doubles_a_row(filled, monkeypatch):
    monkeypatch.setattr("mmtool.core.table.layout.MAX_SMALL_PARTS", 1)
    for _ in each_failure(filled, []):
        assert filled.saved() == (1, OLD)
        run(filled, [])
        assert (filled.finished(), len(filled.files())) == ((1, OLD), 1)
