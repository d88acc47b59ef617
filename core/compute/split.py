"""Pipeline parallelism: a model's decoder layers in consecutive runs over several devices.

Everything else stays on the first device: the vision tower, the embedding table, the head and so the logits.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mmtool.core.compute.memory import DeviceShare
from mmtool.core.errors import UsageError


def decoder_layers(model: Any) -> nn.ModuleList | None:
    """A transformers model's list of decoder layers, or None if it has no such list."""
    depth = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    lists = [part for part in model.get_decoder().modules() if isinstance(part, nn.ModuleList) and len(part) == depth]
    return max(lists, key=_size, default=None)


def plan_split(model: Any, devices: Sequence[torch.device], itemsize: int) -> list[DeviceShare]:
    """Split the weights as evenly as whole layers allow. The model's weights need not be loaded."""
    layers = decoder_layers(model)
    if layers is None or len(layers) < len(devices):
        raise UsageError(f"This model's decoder is not a list of {len(devices)} or more layers. Name fewer devices.")
    ends = list(accumulate(map(_size, layers), initial=_size(model) - _size(layers)))
    shares, start = [], 0
    for number, device in enumerate(devices):
        held_before, left = ends[start] if number else 0, len(devices) - number
        fair = held_before + (ends[-1] - held_before) / left
        stops = range(start + bool(number), len(layers) - left + 2)  # each later device gets at least one layer
        stop = min(stops, key=partial(_distance, ends, fair))
        shares.append(DeviceShare(str(device), range(start, stop), (ends[stop] - held_before) * itemsize))
        start = stop
    return shares


def place(model: Any, devices: Sequence[torch.device]) -> None:
    """Move the model from the host to the devices. Hooks move each layer's inputs to that layer's device."""
    if len(devices) == 1:
        model.to(devices[0])
        return
    shares, layers = plan_split(model, devices, 1), decoder_layers(model)
    assert layers is not None
    detached = list(layers)
    del layers[:]
    model.to(devices[0])
    for device, share in zip(devices, shares, strict=True):
        for index in share.layers:
            layers.append(detached[index].to(device))
            layers[index].register_forward_pre_hook(partial(_moved_inputs, device), with_kwargs=True)
    layers[-1].register_forward_hook(lambda _, __, output: moved(output, devices[0]))


def moved(values: Any, device: torch.device) -> Any:
    """Move the tensors in nested tuples, lists and dictionaries to `device`."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), values)


def _moved_inputs(device: torch.device, _: nn.Module, arguments: Any, keywords: Any) -> Any:
    return moved((arguments, keywords), device)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _distance(ends: Sequence[int], fair: float, stop: int) -> float:
    return abs(ends[stop] - fair)
