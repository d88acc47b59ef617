import json
from pathlib import Path

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import SAMPLES, cli, rows

SCHEMA = {
    "type": "object",
    "properties": {
        "caption": {"type": "string", "maxLength": 6},
        "kind": {"enum": ["cat", "cup"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "indoor": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "things": {"type": "array", "items": {"$ref": "#/$defs/thing"}, "minItems": 1, "maxItems": 2},
        "either": {"enum": [1, "one"]},
    },
    "required": ["caption", "kind", "count", "indoor", "things", "either"],
    "$defs": {"thing": {"properties": {"size": {"type": "number", "enum": [1, 2.5]}}, "required": ["size"]}},
}


def run(model, *arguments, schema=SCHEMA, status=0):
    Path("schema.json").write_text(schema if isinstance(schema, str) else json.dumps(schema), "utf-16")
    return cli("caption", SAMPLES, "-m", model, "--schema", "schema.json", *arguments, status=status)


@pytest.mark.parametrize("name", ["gemma3", "llava_next"])
def test_a_random_model_gives_valid_json_in_typed_columns(name, tiny_model):
    run(tiny_model(name), "-p", "a", "-p", "b", "--temperature", 2, "--top-p", 0.9, "--batch-size", 3)
    assert len(rows()) == 8
    for row in rows():
        answer = json.loads(row["caption"])
        jsonschema.validate(answer, SCHEMA)
        columns = row | {"caption": row["answer_caption"], "either": json.loads(row["either"])}
        assert {field: columns[field] for field in answer} == answer
    types = [pq.read_schema("captions.parquet").field(name).type for name in ("count", "indoor", "things")]
    assert types == [pa.int64(), pa.bool_(), pa.list_(pa.struct({"size": pa.float64()}))]


def test_a_schema_that_is_not_an_object_gives_one_column(tiny_model):
    run(tiny_model("llava"), schema={"enum": ["yes", "no"]})
    assert {row["answer"] for row in rows()} <= {"yes", "no"}


def test_a_cut_answer_is_an_error_row(tiny_model):
    run(tiny_model("llava"), "--max-new-tokens", 5, status=3)
    assert all("--max-new-tokens" in row["error"] and row["caption"] is row["kind"] is None for row in rows())


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{'type': 1}", "not valid JSON"),
        ({"name": "string"}, "describes nothing"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "text"}, "cannot be used"),
        ('{"items":' * 5000 + "{}" + "}" * 5000, "deeper than the limit of 32"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_schema_is_refused_before_the_model_is_looked_for(schema, message):
    assert message in run("not a model", schema=schema, status=2).stderr
