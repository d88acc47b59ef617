"""Reading a model's tensors from its safetensors files, a few at a time."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mmtool.core.errors import MmtoolError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.lora import Adapter
from mmtool.core.loading.tensor_files import renamer
from mmtool.core.loading.weights import StoredWeights

SMALL_BYTES = 64 << 20
"""For a layer or a table up to this size, speed matters more than memory."""


class Weights:
    """Fills and empties parts of a model whose parameters are on the meta device."""

    def __init__(self, model: Any, checkpoint: Checkpoint, device: torch.device) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._device, self._name = model, device, checkpoint.name
        self._empty = model.state_dict(keep_vars=True)
        self._files = StoredWeights(checkpoint)
        if not self._files.names:
            raise MmtoolError(f"{checkpoint.name} has no safetensors files, and only those can be read layer by layer.")
        self._tables: dict[str, Tensor] = {}
        self._rules = get_model_conversion_mapping(model)
        rename = renamer(model)
        self.stored: dict[str, str] = {}
        """The checkpoint's key for each model tensor that is stored without conversion."""
        self._converted: dict[str, list[str]] = defaultdict(list)
        for key in self._files.names:
            name, is_converted = rename(key)
            if is_converted:
                self._converted[name].append(key)
            else:
                self.stored[name] = key
        by_tensor = {id(self._empty[name]): key for name, key in self.stored.items() if name in self._empty}
        for name, tensor in self._empty.items():  # tied weights are stored once
            if id(tensor) in by_tensor:
                self.stored.setdefault(name, by_tensor[id(tensor)])
        self._adapter = Adapter(checkpoint.adapter) if checkpoint.adapter else None
        if self._adapter:
            self._adapter.bind(rename, self.stored)

    def under(self, module_name: str) -> list[str]:
        return [name for name in self._empty if name.startswith(f"{module_name}.") or not module_name]

    def load(self, names: Iterable[str]) -> None:
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig

        names = list(names)
        for name in filter(self.stored.__contains__, names):
            tensor, empty = self._merged(name, self._files.read(self.stored[name])), self._empty[name]
            if tensor.shape != empty.shape:
                raise MmtoolError(f"The tensor {name} of {self._name} does not have the shape that its config gives.")
            tensor = tensor.to(self._device, empty.dtype)
            self._set(name, nn.Parameter(tensor, requires_grad=False) if isinstance(empty, nn.Parameter) else tensor)
        if parts := {key: self._files.read(key) for name in names for key in self._converted.get(name, [])}:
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
        if (table := self._tables.get(name)) is None:
            table = self._merged(name, self._files.mapped(self.stored[name]))
            if table.nbytes <= SMALL_BYTES:
                self._tables[name] = table
        return table[which].to(self._device, self._empty[name].dtype)

    def _merged(self, name: str, tensor: Tensor) -> Tensor:
        return self._adapter.merged(name, tensor) if self._adapter else tensor

    def _place(self, name: str) -> tuple[nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self._model.get_submodule(owner), attribute

    def _set(self, name: str, tensor: Tensor) -> None:
        setattr(*self._place(name), tensor)
