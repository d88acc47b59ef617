"""A later release may add columns and settings, and name a model's files differently. Stored tables go on."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmtool.core.engine.options import GenerationOptions
from mmtool.core.flags.caption import CaptionFlags
from mmtool.core.loading import checkpoint, fingerprint
from mmtool.core.tasks.caption import columns
from tests.helpers import captions, footer, paint_folder, rows

both_shapes = pytest.mark.parametrize("output", ["out.parquet", "out/"])


def add_column(monkeypatch):
    """As a later release would: every new row gets a `score` of 0.5."""
    built_in = columns.ExtraColumns.built_in
    monkeypatch.setitem(columns.ADDED_COLUMNS, "score", pa.float64())
    monkeypatch.setattr(columns.ExtraColumns, "built_in", lambda self, row: built_in(self, row | {"score": 0.5}))


@both_shapes
def test_old_rows_get_nulls_in_a_new_column(swatch, monkeypatch, output):
    expected = paint_folder(3)
    swatch.caption("photos", "-o", output, "--limit", 2)
    add_column(monkeypatch)
    swatch.caption("photos", "-o", output)
    assert (captions(output), len(swatch.seen)) == (expected, 3)
    assert [row["score"] for row in rows(output)] == [None, None, 0.5]
    assert all("score" in pq.read_schema(part).names for part in Path().rglob("*.parquet"))


@both_shapes
def test_a_kept_column_keeps_its_name_and_values_against_a_new_one(swatch, monkeypatch, output):
    Path("list.csv").write_text("image,score\n" + "".join(f"{path},mine\n" for path in paint_folder(2)))
    swatch.caption("list.csv", "--keep", "score", "-o", output, "--limit", 1)
    add_column(monkeypatch)
    swatch.caption("list.csv", "--keep", "score", "-o", output)
    assert [(row["score"], row["mmtool_score"]) for row in rows(output)] == [("mine", None), ("mine", 0.5)]


def test_a_schemas_field_keeps_its_name_too(monkeypatch):
    add_column(monkeypatch)
    extra = columns.ExtraColumns([], [], {"Score": pa.string()})
    assert (list(extra.answer_types), list(extra.added_types)[-1]) == (["Score"], "mmtool_score")


def test_an_absent_setting_has_its_declared_meaning(swatch, monkeypatch):
    expected, settings = paint_folder(2), GenerationOptions.settings
    swatch.caption("photos", "--limit", 1)
    monkeypatch.setattr(CaptionFlags, "recorded_defaults", lambda: {"polite": False})
    monkeypatch.setattr(GenerationOptions, "settings", lambda self: settings(self) | {"polite": True})
    assert "--polite was false, now true" in swatch.caption("photos", status=2).stderr
    monkeypatch.setattr(GenerationOptions, "settings", lambda self: settings(self) | {"polite": False})
    swatch.caption("photos")
    assert (captions(), footer()["polite"], len(swatch.seen)) == (expected, False, 2)


def test_every_byte_of_large_weights_counts_and_a_sampled_fingerprint_is_still_accepted(swatch, monkeypatch):
    expected, weights = paint_folder(3), swatch.folder / "model.safetensors"
    weights.write_bytes(bytes(20 << 20))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(checkpoint, "fingerprint", fingerprint.sampled_fingerprint)
        swatch.caption("photos", "--limit", 1)
    sampled = footer()["revision"]
    swatch.caption("photos", "--limit", 2)
    assert (len(swatch.seen), footer()["revision"] != sampled) == (2, True)
    with weights.open("r+b") as file:
        file.seek(5000)  # between two samples
        file.write(b"retrained")
    assert fingerprint.sampled_fingerprint(swatch.folder) == sampled
    assert "--revision was" in swatch.caption("photos", status=2).stderr
    assert captions().items() <= expected.items()
