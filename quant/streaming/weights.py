"""Reading a model's tensors from its safetensors files, a few at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mmtool.core.errors import MmtoolError, describe
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.storage import fs

SMALL_BYTES = 64 << 20
"""For a layer or a table up to this size, speed matters more than memory."""


def tensor_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """The file of each tensor, by its name in the checkpoint. The files are those that transformers would read."""
    folder = checkpoint.with_weights()
    index = folder / "model.safetensors.index.json"
    paths = [path] if fs.exists(path := folder / "model.safetensors") else fs.matching(folder, "*.safetensors")
    if fs.exists(index) and not fs.exists(path):
        paths = sorted({folder / Path(name).name for name in json.loads(fs.read_bytes(index))["weight_map"].values()})
    if not paths:
        raise MmtoolError(f"{checkpoint.name} has no safetensors files, and only those can be read layer by layer.")
    found: dict[str, Path] = {}
    for path in paths:
        with opened(path) as file:
            found |= dict.fromkeys(file.keys(), path)
    return found


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A tensor maps its file, and the pages that were read count as memory until both are let go."""
    with _explained(path), safe_open(fs.local_path(path), "pt") as file:
        yield file


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise MmtoolError(f"Cannot read the weights in {path}: {describe(error)}.") from error


class Weights:
    """Fills and empties parts of a model whose parameters are on the meta device."""

    def __init__(self, model: Any, checkpoint: Checkpoint, device: torch.device) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        self._model, self._device, self._name = model, device, checkpoint.name
        self._empty = model.state_dict(keep_vars=True)
        self._files = tensor_files(checkpoint)
        self._kept_open: Callable[[Path], Any] = lru_cache(4)(
            lambda path: safe_open(fs.local_path(path), "pt", backend="pread")
        )
        self._tables: dict[str, Tensor] = {}
        self._rules = get_model_conversion_mapping(model)
        rules = [[rule for rule in self._rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)]
        self.stored: dict[str, str] = {}
        """The checkpoint's name for each of the model's tensors that it holds as it is."""
        self._converted: dict[str, list[str]] = defaultdict(list)
        for key in self._files:
            name, pattern = rename_source_key(key, *rules, model.base_model_prefix, self._empty)
            if name not in self._empty and key in self._empty:
                name, pattern = key, None
            if pattern is None:
                self.stored[name] = key
            else:
                self._converted[name].append(key)
        by_tensor = {id(self._empty[name]): key for name, key in self.stored.items() if name in self._empty}
        for name, tensor in self._empty.items():  # tied weights are stored once
            if id(tensor) in by_tensor:
                self.stored.setdefault(name, by_tensor[id(tensor)])

    def under(self, module_name: str) -> list[str]:
        return [name for name in self._empty if name.startswith(f"{module_name}.") or not module_name]

    def load(self, names: Iterable[str]) -> None:
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig

        names = list(names)
        for name in filter(self.stored.__contains__, names):
            tensor, empty = self._read(self.stored[name]), self._empty[name]
            if tensor.shape != empty.shape:
                raise MmtoolError(f"The tensor {name} of {self._name} does not have the shape that its config gives.")
            tensor = tensor.to(self._device, empty.dtype)
            self._set(name, nn.Parameter(tensor, requires_grad=False) if isinstance(empty, nn.Parameter) else tensor)
        if parts := {key: self._read(key) for name in names for key in self._converted.get(name, [])}:
            options = LoadStateDictConfig(weight_mapping=self._rules, device_map={"": self._device})
            convert_and_load_state_dict_in_model(self._model, parts, options)  # such as experts that are stored apart
        if missing := [name for name in names if getattr(*self._place(name)).is_meta]:
            raise MmtoolError(f"The weights of {self._name} lack {len(missing)} tensors, such as {missing[0]}.")

    def unload(self, names: Iterable[str]) -> None:
        for name in names:
            self._set(name, self._empty[name])

    def rows(self, name: str, which: Tensor | slice) -> Tensor:
        if name not in self.stored:
            raise MmtoolError(f"The weights of {self._name} lack {name}.")
        if (table := self._tables.get(key := self.stored[name])) is None:
            with opened(self._files[key]) as file:  # mapped, so that only these rows are read
                table = file.get_tensor(key)
            if table.nbytes <= SMALL_BYTES:
                self._tables[key] = table
        return table[which].to(self._device, self._empty[name].dtype)

    def _read(self, key: str) -> Tensor:
        with _explained(path := self._files[key]):
            tensor: Tensor = self._kept_open(path).get_tensor(key)
        return tensor

    def _place(self, name: str) -> tuple[nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self._model.get_submodule(owner), attribute

    def _set(self, name: str, tensor: Tensor) -> None:
        setattr(*self._place(name), tensor)
