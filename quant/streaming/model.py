"""A transformers model that holds one decoder layer's weights at a time, and otherwise runs as usual."""

from collections.abc import Iterator, Mapping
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
from mmtool.core.loading.pretrained import empty_model
from mmtool.quant.streaming.weights import SMALL_BYTES, Weights

HEAD_CHUNK_VALUES = 1 << 24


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
