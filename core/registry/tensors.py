"""The default processors for input that is already numbers: image features, and bare tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmtool.core.errors import ItemError
from mmtool.core.media.features import ImageFeatures
from mmtool.core.registry.inputs import Visual


def process_features(family: Any, inputs: Sequence[ImageFeatures]) -> Any:
    if family.feature_width is None:
        raise ItemError("this model's family does not take image features")
    first = inputs[0].values
    if len(inputs) > 1 or first.ndim not in (2, 3):
        raise ItemError("features must be one tensor, (positions, width) or (images, positions, width)")
    values = (first.detach() if isinstance(first, Tensor) else torch.tensor(first)).flatten(0, -2)
    if inputs[0].layout is None:
        count = len(first) if first.ndim == 3 else len(values) // family.feature_count(family.blank_visual(1))
        visual = family.blank_visual(max(1, count))
    else:
        visual = Visual(layout=inputs[0].layout)
    expected = (family.feature_count(visual), family.feature_width)
    if values.shape != expected:
        raise ItemError(f"the features have the shape {tuple(first.shape)}, and this model needs {expected}")
    return Visual(layout=visual.layout, features=values)


def process_tensors(family: Any, tensors: Sequence[Tensor]) -> Any:
    """Treat a bare tensor as a picture, the processor's `pixel_values`, or features, by its dtype and shape."""
    pictures = [picture for tensor in tensors if (picture := _as_picture(tensor.detach().cpu()))]
    if len(pictures) == len(tensors):
        return (
            custom(family, pictures) if (custom := family.processors.get("image")) else family.process_images(pictures)
        )
    tensor = tensors[0].detach().cpu()
    if len(tensors) > 1 or not tensor.is_floating_point() or tensor.ndim < 2:
        raise ItemError(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is neither an image nor features")
    if tensor.ndim == 2 or (tensor.ndim == 3 and (len(tensor) != 3 or tensor.shape[1] != tensor.shape[2])):
        return family.processors.get("features", process_features)(family, [ImageFeatures(tensor)])
    visual = family.blank_visual(math.prod(tensor.shape[:-3]))
    expected = visual.pixels["pixel_values"].shape
    if tensor.shape[-3:] != expected[-3:] or tensor.numel() != expected.numel():
        raise ItemError(
            f"the pixel values have the shape {tuple(tensor.shape)}, and this model needs {tuple(expected)}"
        )
    return Visual({**visual.pixels, "pixel_values": tensor.reshape(expected)}, visual.layout)


def _as_picture(tensor: Tensor) -> Image.Image | None:
    if tensor.ndim != 3:
        return None
    if len(tensor) == 3 and tensor.is_floating_point() and tensor.min() >= 0 and tensor.max() <= 1:
        tensor = (tensor.float() * 255).round().byte()
    if tensor.dtype != torch.uint8 or 3 not in (len(tensor), tensor.shape[2]):
        return None
    return Image.fromarray((tensor.permute(1, 2, 0) if len(tensor) == 3 else tensor).contiguous().numpy())
