"""The parsers that mmtool has written itself either give a result or raise one of its own errors."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mmtool.core import MmtoolError
from mmtool.core.compute.hardware import Hardware
from mmtool.core.flags.common import HardwareFlags
from mmtool.core.loading.config_files import read_config
from mmtool.core.rasters.bands import BandNeeds, match_bands
from mmtool.core.run.sharing import Shard
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.sources.naming import paths_in
from mmtool.core.sources.prompts import fill
from mmtool.core.storage.kinds import MEDIA
from mmtool.core.storage.web import retry_after
from mmtool.core.table.journal import Journal
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.segment.options import SegmentOptions, band_list
from mmtool.quant.data.records import Reader

pytestmark = pytest.mark.slow

fuzz = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
WORDS = [
    "image",
    "text",
    "input_ids",
    "messages",
    "a.jpg",
    "type",
    "object",
    "array",
    "properties",
    "items",
    "$ref",
    "#",
    "enum",
    "anyOf",
]
values = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(WORDS) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=8,
)
pieces = st.sampled_from([*WORDS, *',;\t"\n\r\0|[{}:\\', "sep=", "\ufeff"]) | values.map(
    lambda value: json.dumps(value) + "\n"
)
texts = st.lists(pieces, max_size=12).map("".join)
files = st.binary(max_size=60) | st.builds(str.encode, texts, st.sampled_from(["utf-8", "utf-16", "utf-16-be"]))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.txt", "a.tar", "a.zip"])
@fuzz
@given(data=files)
def test_sources(name, data):
    Path(name).write_bytes(data)
    with suppress(MmtoolError):
        for source in open_dataset(name, Selection(fields=("text",))):
            assert all(bool(item.parts) != bool(item.problem) for item in source.items(Walker(MEDIA, Counter())))
    with suppress(MmtoolError):
        assert all(record.kind for record in Reader(Selection(), None).records(name))


@fuzz
@given(files, st.booleans(), st.sampled_from(["a.json", "a.yaml"]))
def test_path_lists_and_configs(data, null, name):
    with suppress(MmtoolError):
        assert all(isinstance(path, str) for path in paths_in([data[:7], data[7:]], null))
    Path(name).write_bytes(data)
    with suppress(MmtoolError):
        assert isinstance(read_config(Path(name)), dict)


@fuzz
@given(st.dictionaries(st.sampled_from(WORDS), values, max_size=4))
def test_schemas(document):
    with suppress(MmtoolError):
        assert AnswerSchema(document).types


@fuzz
@given(st.text("0123456789/.,-{}GiBb name²٣", max_size=9) | st.text(max_size=9))
def test_flags_and_headers(text):
    assert isinstance(retry_after(text), float)
    for parse in (
        Shard.parse,
        lambda size: Hardware.parse(HardwareFlags(device="cpu", memory=size)),
        lambda prompt: fill(prompt, Item("a", "0")),
    ):
        with suppress(MmtoolError):
            parse(text)


@fuzz
@given(
    st.lists(st.sampled_from(["", "B03", "b11", "green", "swir16", "B8A", "SR_B6", "1"]), min_size=1, max_size=13),
    st.text("0129,bB٣ ", max_size=6),
    st.integers(1, 2),
)
def test_band_lists(descriptions, given, frames):
    with suppress(MmtoolError):
        chosen = SegmentOptions(bands=band_list(given or None)).bands
        found = match_bands(descriptions, "a.tif", BandNeeds(("GREEN", "SWIR_1"), frames), chosen).indexes
        assert len(found) == 2 * frames
        assert all(0 <= index < len(descriptions) for index in found)


@fuzz
@given(st.integers(0, 3000), st.binary(max_size=20))
def test_a_damaged_journal_gives_only_rows_that_were_written(place, junk):
    journal = Journal.create_at(Path("journal"), pa.schema({"n": pa.int64()}, {"a": "b"}), overwrites=False)
    for number in range(5):
        journal.append([{"n": number}])
    journal.close()
    data = Path("journal").read_bytes()
    Path("journal").write_bytes(data[:place] + junk + (data[place + len(junk) :] if junk else b""))
    found = []
    if journal := Journal.open(Path("journal")):
        found = [batch["n"][0].as_py() for batch in journal.batches()]
        journal.close()
    assert found == list(range(len(found)))
