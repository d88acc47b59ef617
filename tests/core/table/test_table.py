"""The table against a plain dictionary, under crashes at each step."""

import os
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmtool.core import MmtoolError
from mmtool.core.storage.names import digest
from mmtool.core.table import table as table_module
from mmtool.core.table.identity import Identity, Stamp
from mmtool.core.table.journal import Journal
from mmtool.core.table.layout import layout_of
from mmtool.core.table.opening import open_store
from mmtool.core.table.spec import TableSpec
from mmtool.core.table.table import Table
from tests.helpers import wait_until

SPEC = TableSpec({"value": pa.int64()}, {"command": "test"})


@contextmanager
def opened(output):
    with open_store(layout_of(output), False, "") as store, closing(Table(store, SPEC)) as table:
        yield table


def add(table, name, value):
    table.add(Identity(name, digest(name), Stamp("stamp")), 0, None, [{"value": value}, {"value": -value}])


def stored(output):
    return sorted((row["path"], row["value"]) for row in pq.read_table(output).to_pylist())


@contextmanager
def failing_at(step):
    """Make the step-th rename or deletion fail, and all after it, as if the process had died there."""
    calls = iter(range(step))

    def guarded(real):
        def call(path, *arguments):
            if not str(path).endswith("lock") and next(calls, None) is None:
                raise OSError("dead")
            return real(path, *arguments)

        return call

    with mock.patch("os.replace", guarded(os.replace)), mock.patch("os.unlink", guarded(os.unlink)):
        yield


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.sampled_from(["out.parquet", "out/"]),
    st.lists(
        st.tuples(st.dictionaries(st.sampled_from("abcdef"), st.integers(1, 99), min_size=1), st.integers(0, 8)),
        min_size=1,
        max_size=5,
    ),
)
def test_each_item_ends_with_its_latest_rows_once(name, runs):
    with tempfile.TemporaryDirectory() as folder:
        output, expected = os.path.join(folder, name), {}
        for values, step in runs:
            with suppress(MmtoolError), opened(output) as table, failing_at(step):
                for key, value in values.items():
                    add(table, key, value)
                table.close()
            expected |= values
            if Path(output).is_file() or any(Path(output).glob("*.parquet")):
                assert len(set(stored(output))) == len(stored(output)), "a reader must never see a row twice"
        with opened(output):
            pass
        assert stored(output) == sorted((key, sign * value) for key, value in expected.items() for sign in (1, -1))


def test_a_journal_cut_anywhere_gives_the_frames_before_the_cut():
    path = Path("journal")
    with closing(Journal.create_at(path, SPEC.schema, overwrites=False)) as journal:
        ends = [(journal.append([{"value": value}]), journal.size)[1] for value in range(3)]
    whole = path.read_bytes()
    for length in range(0, len(whole), 13):
        for padding in (b"", bytes(len(whole))):  # after a power cut, the tail may be zeros
            path.write_bytes(whole[:length] + padding)
            journal = Journal.open(path)
            values = [batch["value"][0].as_py() for batch in journal.batches()] if journal else []
            intact = [value for value, end in enumerate(ends) if path.read_bytes()[:end] == whole[:end]]
            assert values == intact
            if journal:
                journal.close()


def test_a_folder_gains_parts_during_a_long_run(monkeypatch):
    monkeypatch.setattr(table_module, "PART_ROWS", 4)
    with opened("out/") as table:
        for key in "ab":
            table.add(Identity(key, digest(key), Stamp("stamp")), 0, f"work {key}", [{"value": 1}, {"value": 2}])
        wait_until(lambda: any(Path("out").glob("*.parquet")))
        assert [row["value"] for row in table.same_work("work b")] == [1, 2]
        add(table, "c", 3)
    assert len(stored("out")) == 6
    assert len(os.listdir("out")) == 2
