"""Datasets on the hub or on disk, streamed through the `datasets` library."""

import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from mmtool.core.errors import MmtoolError, UsageError, describe, require
from mmtool.core.loading.checkpoint import explain_hub_error
from mmtool.core.sources.datasets import rows
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.sources.naming import HUB_PREFIX
from mmtool.core.sources.source import Source
from mmtool.core.storage import fs
from mmtool.core.table.values import type_of_values

_REVISION = r"refs/convert/[\w.-]+|refs/pr/\d+|[^/]+"
_HUB_NAME = re.compile(rf"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>{_REVISION}))?(?:/(?P<files>.*))?")


def is_saved_dataset(folder: str) -> bool:
    """Whether `Dataset.save_to_disk` wrote the folder."""
    names = [fs.is_file(os.path.join(folder, n)) for n in ("dataset_dict.json", "state.json", "dataset_info.json")]
    return names[0] or all(names[1:])


class Stream:
    """One split's rows, with images left as bytes or paths: one corrupt image would end the library's iterator."""

    def __init__(self, name: str, split: str | None, subset: str | None) -> None:
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        self.name = name
        with self._explained():
            splits = _load(name, subset)
            if not isinstance(splits, dict):
                splits = {split or "train": splits}
            self.split = split or ("train" if "train" in splits or len(splits) > 1 else next(iter(splits)))
            require(self.split in splits, f"{name} has the splits {', '.join(splits)}. Choose one with --split.")
            dataset = splits[self.split]
            self.count = len(dataset) if hasattr(dataset, "__len__") else None
            dataset = dataset.to_iterable_dataset() if self.count is not None else dataset
            self.features = dataset.features
            self._dataset = dataset.decode(False) if self.features else dataset

    def rows(self) -> Generator[dict[str, Any]]:
        # Closed explicitly: a Parquet stream left half read hangs the interpreter at exit.
        with self._explained(), closing(iter(self._dataset)) as stream:
            yield from stream

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except MmtoolError:
            raise
        except Exception as error:
            if self.name.startswith(HUB_PREFIX) and hasattr(cause := error.__cause__ or error, "response"):
                raise MmtoolError(explain_hub_error(cause, f"dataset {self.name}")) from error
            raise MmtoolError(f"Cannot read the dataset {self.name}: {describe(error)}") from error


def _load(name: str, subset: str | None) -> Any:
    import datasets

    if not name.startswith(HUB_PREFIX):
        return (
            datasets.load_from_disk(fs.local_path(name))
            if is_saved_dataset(name)
            else datasets.load_dataset(fs.local_path(name), subset, streaming=True)
        )
    match = _HUB_NAME.fullmatch(name)
    if match is None:
        raise UsageError(f"{name} is not of the form hf://datasets/owner/name.")
    datasets.config.USE_PARQUET_EXPORT = False  # avoids a request to a second host, the dataset viewer
    options = {"revision": match["revision"], "data_files": match["files"] or None}
    return datasets.load_dataset(match["repo"], subset, streaming=True, **options)


class HuggingFaceImages(Source):
    def __init__(self, name: str, selection: rows.Selection) -> None:
        name = name.rstrip("/")
        self._stream = Stream(name, selection.split, selection.subset)
        on_hub = name.startswith(HUB_PREFIX)
        self._container = rows.Container(
            name, name if on_hub else fs.real_path(name), None if on_hub else name, selection
        )
        self.location = None if on_hub else name
        self._prefix = "/".join(filter(None, [selection.subset, self._stream.split]))
        with closing(self._stream.rows()) as stream:
            sample = list(islice(stream, 8))
        require(sample, f"No rows in {name}.")
        self.column_names = tuple(sample[0])
        self._images = rows.image_columns(name, self.column_names, sample, selection)
        self._fields = rows.found_fields(selection, self.column_names)
        self.types = {field: self._type(column, sample) for field, column in self._fields.items()}

    def items(self, walker: Walker) -> Iterator[Item]:
        with closing(self._stream.rows()) as stream:
            for number, row in enumerate(stream):
                key = f"{self._prefix}/{number}"
                try:
                    item = self._container.row(
                        key, [_fetched(row[name], self._container.identity) for name in self._images]
                    )
                except FileNotFoundError as error:
                    item = self._container.bad_row(key, f"the dataset lacks the file: {describe(error)}")
                yield rows.with_fields(item, {field: row.get(name) for field, name in self._fields.items()})

    def count(self, walker: Walker) -> int | None:
        return self._stream.count

    def _type(self, column: str, sample: list[dict[str, Any]]) -> Any:
        if self._stream.features:
            return self._stream.features.arrow_schema.field(column).type
        return type_of_values(row.get(column) for row in sample)


def _fetched(value: object, dataset: str) -> object:
    """Read a cell that holds a loose or zipped file's address. Only files inside the dataset are opened."""
    if isinstance(value, list):
        return [_fetched(element, dataset) for element in value]
    if isinstance(value, dict) and value.get("bytes") is None:
        path = str(value.get("path"))
        address = re.fullmatch(r"(?:zip://[^:]*::)?(hf://datasets/[^:]*)|zip://[^:]*::(/[^:]*)", path)
        if address and _is_inside(address[1] or address[2], dataset):
            from datasets.utils.file_utils import xopen

            with xopen(path, "rb") as file:
                return {"bytes": file.read(), "path": path.partition("::")[0]}
    return value


def _is_inside(address: str, dataset: str) -> bool:
    if not dataset.startswith(HUB_PREFIX):
        return not address.startswith(HUB_PREFIX) and Path(fs.real_path(address)).is_relative_to(dataset)
    base, target = _HUB_NAME.fullmatch(dataset), _HUB_NAME.fullmatch(address)
    return bool(base and target and base["repo"] == target["repo"] and ".." not in address.split("/"))
