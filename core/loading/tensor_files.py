"""A checkpoint's safetensors files, and the names that its tensors have in transformers' model."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mmtool.core.errors import MmtoolError, describe
from mmtool.core.loading.checkpoint import ADAPTER_WEIGHTS, Checkpoint
from mmtool.core.storage import fs

Renamer = Callable[[str], tuple[str, bool]]
"""Maps a stored name to the model's, and says whether transformers must convert the tensor (as in joining experts)."""


def tensor_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """The file of each tensor, by its stored name. The files are those that transformers would read."""
    folder = checkpoint.with_weights()
    index = folder / "model.safetensors.index.json"
    paths = [path] if fs.exists(path := folder / "model.safetensors") else fs.matching(folder, "*.safetensors")
    if fs.exists(index) and not fs.exists(path):
        paths = sorted({folder / Path(name).name for name in json.loads(fs.read_bytes(index))["weight_map"].values()})
    files: dict[str, Path] = {}
    for path in paths:
        if path.name not in ADAPTER_WEIGHTS:
            with opened(path) as file:
                files |= dict.fromkeys(file.keys(), path)
    return files


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a safetensors file. Pages that were read stay in memory until the file and its tensors are freed."""
    with read_errors(path), safe_open(fs.local_path(path), "pt") as file:
        yield file


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise MmtoolError(f"Cannot read the weights in {path}: {describe(error)}.") from error


def renamer(model: Any) -> Renamer:
    """Map stored tensor names to the model's. Files keep the layout of the transformers release that wrote them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping, tensors = get_model_conversion_mapping(model), model.state_dict(keep_vars=True)
    rules = [[rule for rule in mapping if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)]
    names = dict.fromkeys(tensors, True)  # not the tensors, which would be kept alive

    def renamed(key: str) -> tuple[str, bool]:
        name, pattern = rename_source_key(key, *rules, model.base_model_prefix, names)
        return (key, False) if name not in names and key in names else (name, pattern is not None)

    return renamed
