"""The table of image features that `--save-features` writes, and reading it back as a source."""

import json
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from mmtool.core.errors import describe, require
from mmtool.core.media.features import ImageFeatures
from mmtool.core.sources.datasets import rows
from mmtool.core.sources.datasets.parquet_rows import ParquetSource
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.table.identity import Stamp
from mmtool.core.table.spec import Footer, Row

COLUMNS = {
    "features": pa.list_(pa.float32()),
    "shape": pa.list_(pa.int32()),
    "layout": pa.string(),
    "width": pa.int32(),
    "height": pa.int32(),
    "sha256": pa.string(),
}
_READ = ["path", "error", "item_id", "item_stamp", *COLUMNS]


def features_row(features: ImageFeatures) -> Row:
    values = features.values
    sizes = {"shape": list(values.shape), "width": features.width, "height": features.height}
    return {"features": values.reshape(-1), "layout": json.dumps(features.layout), **sizes}


class StoredFeatures(ParquetSource):
    """A features table as a source. Its items keep the path and identity of the original images."""

    def __init__(self, path: str, schema: pa.Schema, selection: rows.Selection, footer: Footer) -> None:
        super().__init__(path, schema, selection)
        missing = [name for name in _READ if name not in schema.names]
        require(not missing, f"The features in {path} lack the column {', '.join(missing)}.")
        self.footer = footer

    def items(self, walker: Walker) -> Iterator[Item]:
        for _, batch in self.batches(_READ):
            if isinstance(batch, Item):
                yield batch
                continue
            for row, values in zip(batch.drop_columns("features").to_pylist(), batch["features"], strict=True):
                item = _item(row, values)
                item = replace(item, source=self.container.identity) if item.problem else item
                yield rows.with_fields(item, {field: row[name] for field, name in self.fields.items()})


def _item(row: Row, values: pa.ListScalar) -> Item:
    stamp = Stamp.parse(row["item_stamp"]).content
    item = Item(row["path"], row["item_id"], stamp, name=row["path"], content=row["sha256"])
    if row["error"] is not None:
        return replace(item, problem=f"no features were saved: {row['error']}")
    try:
        array = values.values.to_numpy(zero_copy_only=False).reshape(row["shape"])
        return replace(item, parts=(ImageFeatures(array, json.loads(row["layout"]), row["width"], row["height"]),))
    except (AttributeError, TypeError, ValueError) as error:
        return replace(item, problem=f"the stored features have the wrong shape: {describe(error)}")
