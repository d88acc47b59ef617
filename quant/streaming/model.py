"""A transformers model that holds one decoder layer's weights at a time, and otherwise runs as usual."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmtool.core.compute.backends.host import keep_freed_memory
from mmtool.core.compute.runtime import Runtime
from mmtool.core.compute.split import decoder_layers
from mmtool.core.errors import MmtoolError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.lora import Adapter
from mmtool.core.loading.pretrained import empty_model
from mmtool.core.loading.weights import StoredWeights, renamer

SMALL_BYTES = 64 << 20
"""For a layer or a table up to this size, speed matters more than memory."""

HEAD_CHUNK_VALUES = 1 << 24


class Weights:
    """Fills and empties parts of a model whose parameters are on the meta device."""

    def __init__(self, model: Any, checkpoint: Checkpoint, device: torch.device) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._device, self._name = model, device, checkpoint.name
        self._empty = model.state_dict(keep_vars=True)
        self._files = StoredWeights(checkpoint, layerwise=True)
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


def refusal(checkpoint: Checkpoint, reason: str) -> MmtoolError:
    return MmtoolError(f"{checkpoint.name} ({checkpoint.config.get('model_type')}) cannot be calibrated: {reason}.")


class StreamedModel:
    """The embedding table and the output head are as large as several layers, so they are read by rows."""

    def __init__(self, loader: Any, checkpoint: Checkpoint, config: Any, runtime: Runtime) -> None:
        self.checkpoint, self.runtime = checkpoint, runtime
        self.model = model = empty_model(loader, checkpoint, config, runtime.dtype)
        self.names: dict[nn.Module, str] = {module: name for name, module in model.named_modules()}
        self.layers = self._find_layers()
        self.decoder = model.get_submodule(self.names[self.layers].rpartition(".")[0])
        self.weights = Weights(model, checkpoint, runtime.device)
        self._is_small = all(
            sum(parameter.nbytes for parameter in layer.parameters()) <= SMALL_BYTES for layer in self.layers
        )
        if self._is_small:
            keep_freed_memory()
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(runtime.device))
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
            raise refusal(checkpoint, "it has no ordinary embedding table and output head")
        # Gemma 3n has a second table, for its per-layer inputs, that is larger than all of its layers.
        decoder_tables = (child for child in self.decoder.children() if isinstance(child, nn.Embedding))
        tables = {embedding, *(table for table in decoder_tables if "embed_tokens" in self.names[table])}
        for table in tables:
            table.padding_idx = None
            table.register_forward_pre_hook(self._fetch_rows)
            table.register_forward_hook(lambda module, *_: self.weights.unload([f"{self.names[module]}.weight"]))
        head.forward = partial(self._head, head)  # type: ignore[method-assign]
        by_rows = {f"{self.names[module]}.weight" for module in (*tables, head)}
        rest = set(self.weights.under("")) - by_rows - set(self.weights.under(self.names[self.layers]))
        decoder_names = {name for module in (self.decoder, head) for name in self.weights.under(self.names[module])}
        self._tower = sorted(rest - decoder_names)
        self.weights.load(sorted(rest & decoder_names))
        # transformers takes a model's device from its first parameter, which here may be on the meta device.
        for part in (
            module for module in model.modules() if isinstance(getattr(type(module), "device", None), property)
        ):
            kind = type(part)
            part.__class__ = type(kind.__name__, (kind,), {"device": runtime.device, "__module__": kind.__module__})

    @contextmanager
    def holding(self, index: int) -> Iterator[None]:
        with self._loaded(self.weights.under(self.names[self.layers[index]])):
            linears = [module for module in self.layers[index].modules() if type(module) is nn.Linear]
            faster = (self.runtime.linear(linear.weight, linear.bias).forward for linear in linears)
            with forward_of(dict(zip(linears, faster, strict=True)) if self._is_small else {}):
                yield

    @contextmanager
    def with_tower(self) -> Iterator[None]:
        with self._loaded(self._tower):
            yield

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Each layer is read when a forward pass reaches it, and let go afterwards."""
        handles = []
        for layer in self.layers:
            names = self.weights.under(self.names[layer])
            handles.append(layer.register_forward_pre_hook(lambda *_, names=names: self.weights.load(names)))
            handles.append(layer.register_forward_hook(lambda *_, names=names: self.weights.unload(names)))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    @contextmanager
    def _loaded(self, names: list[str]) -> Iterator[None]:
        try:
            self.weights.load(names)
            yield
        finally:
            self.weights.unload(names)

    def _find_layers(self) -> nn.ModuleList:
        if (layers := decoder_layers(self.model)) is None:
            raise refusal(self.checkpoint, "its decoder is not one list of layers")
        return layers

    def _fetch_rows(self, embedding: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
        used, row_indexes = torch.unique(arguments[0], return_inverse=True)
        embedding.weight = nn.Parameter(self.weights.rows(f"{self.names[embedding]}.weight", used.cpu()), False)
        return (row_indexes,)

    def _head(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        logits = hidden.new_empty(*hidden.shape[:-1], head.out_features)
        count = max(1, HEAD_CHUNK_VALUES // head.in_features)
        for rows in (slice(start, start + count) for start in range(0, head.out_features, count)):
            logits[..., rows] = hidden @ self.weights.rows(f"{self.names[head]}.weight", rows).T
        return logits if head.bias is None else logits.add_(head.bias)


@contextmanager
def forward_of(forwards: Mapping[nn.Module, Any]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]
