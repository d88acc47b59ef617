"""What a model caches, layer by layer, found from its config by a forward pass on the meta device.

That pass computes only shapes, so grouped heads, latent attention, shared KV and recurrent state all come out as the
model's code defines them.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mmtool.core.compute.split import decoder_layers

_TOKENS = 3


@dataclass(frozen=True)
class LayerCache:
    heads: int = 0
    sizes: tuple[int, ...] = ()
    """The number of values in a head's key and in its value, for one token.

    With latent attention: the sizes of the latent and of the rotary key.
    """
    window: int | None = None
    state: tuple[int, int] = (0, 0)
    """Values in a sequence's fixed-size recurrent and convolution state: (in the model's type, in float32)."""
    index_size: int = 0
    """Values per token in the index that sparse attention chooses its keys by."""
    compression: int = 0
    """With compressed attention, how many tokens share an entry beyond the window. 1 keeps the window alone."""

    @property
    def is_latent(self) -> bool:
        return self.heads == 1 and len(set(self.sizes)) > 1

    @property
    def kind(self) -> str:
        attention = "latent" if self.is_latent else "sliding" if self.window else "full"
        attention = "compressed" if self.compression > 1 else f"sparse {attention}" if self.index_size else attention
        kinds = [f"{attention} attention"] * bool(self.heads) + ["recurrent"] * any(self.state)
        return " and ".join(kinds) or "shared or none"


class _WithoutValues(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Answers a read of a meta tensor's data, such as which experts were chosen, with 0 or an empty result."""

    def __torch_dispatch__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if arguments and isinstance(first := arguments[0], Tensor) and first.is_meta:
            if function is torch.ops.aten._local_scalar_dense.default:
                return torch.zeros((), dtype=first.dtype).item()
            if function is torch.ops.aten.nonzero.default:
                return first.new_empty((0, first.ndim), dtype=torch.long)
        return function(*arguments, **keywords or {})


@torch.no_grad()
def cache_layout(model: Any) -> list[LayerCache]:
    """Each layer's cache. `model` must be wholly on the meta device. Of identical layers, only the first is run."""
    from transformers import DynamicCache

    config, layers = model.config.get_text_config(decoder=True), decoder_layers(model)
    if layers is None:
        raise ValueError("its decoder is not one list of layers")
    cache, firsts = DynamicCache(config=config), dict[object, int]()
    like = [firsts.setdefault(_signature(config, index, layer), index) for index, layer in enumerate(layers)]
    outputs: dict[int, Any] = {}
    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            vars(layer)["forward"] = partial(_once, outputs, like[index], layer.forward)
            stack.callback(vars(layer).pop, "forward")
        stack.enter_context(_WithoutValues())  # type: ignore[no-untyped-call]
        ids = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
        model.get_decoder()(input_ids=ids, cache=cache, use_cache=True)
    layout = [_described(cache.layers[first]) if first < len(cache.layers) else LayerCache() for first in like]
    empty = [layer for layer, entry in zip(layers, layout, strict=True) if not (entry.heads or any(entry.state))]
    if len(empty) == len(layers) or any(isinstance(part, nn.Conv1d) for layer in empty for part in layer.modules()):
        raise ValueError("it keeps its recurrent state outside transformers' cache")
    return layout


def _once(outputs: dict[int, Any], first: int, forward: Any, *arguments: Any, **keywords: Any) -> Any:
    if first not in outputs:
        outputs[first] = forward(*arguments, **keywords)
    return outputs[first]


def _signature(config: Any, index: int, layer: nn.Module) -> object:
    lists = (getattr(config, name, None) for name in ("layer_types", "kv_sharing_modes"))
    window = getattr(config.per_layer_config[index], "sliding_window", None)
    return (
        *(values[index] for values in lists if values),
        window,
        *((name, parameter.shape) for name, parameter in layer.named_parameters()),
    )


def _described(layer: Any) -> LayerCache:
    held = {name: list(_tensors(value)) for name, value in vars(layer).items()}
    cached = [tensor for name in ("keys", "values") for tensor in held.pop(name, []) if tensor.ndim == 4]
    kept = [tensor for name in ("conv_states", "recurrent_states") for tensor in held.pop(name, [])]
    wide = sum(tensor.numel() for tensor in kept if tensor.dtype == torch.float32)
    states = sum(tensor.numel() for tensor in kept) - wide, wide
    others = sum(tensor.numel() for tensors in held.values() for tensor in tensors if tensor.ndim > 2)
    heads, sizes = cached[0].shape[1] if cached else 0, tuple(tensor.shape[3] for tensor in cached)
    return LayerCache(heads, sizes, getattr(layer, "sliding_window", None), states, others // _TOKENS)


def _tensors(value: object) -> Iterator[Tensor]:
    leaves = tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return (leaf for leaf in leaves if isinstance(leaf, Tensor))
