"""Modalities: the kinds of input, each with a default way of becoming tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmtool.core.errors import ItemError
from mmtool.core.registry.inputs import ImageFeatures, Raster, Visual

Processor = Callable[[Any, Sequence[Any]], Any]
"""Takes the family and one item's inputs, all of one modality."""


@dataclass(frozen=True)
class Modality:
    name: str
    input_type: type
    """Its subclasses belong to the modality too."""
    processor: Processor
    """The default. A family replaces it by listing this modality's name in its `processors`."""


def _process_images(family: Any, images: Sequence[Image.Image]) -> Any:
    return family.process_images(images)


def _process_raster(family: Any, rasters: Sequence[Raster]) -> Any:
    if len(rasters) > 1 or not hasattr(family, "process_raster"):
        raise ItemError("only a segmentation model takes a raster, and one at a time")
    return family.process_raster(rasters[0])


def _process_features(family: Any, inputs: Sequence[ImageFeatures]) -> Any:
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


def _process_tensors(family: Any, tensors: Sequence[Tensor]) -> Any:
    """A bare tensor is told by its type and shape: a picture, the processor's `pixel_values`, or features."""
    pictures = [picture for tensor in tensors if (picture := _as_picture(tensor.detach().cpu()))]
    if len(pictures) == len(tensors):
        return family.processors.get("image", _process_images)(family, pictures)
    tensor = tensors[0].detach().cpu()
    if len(tensors) > 1 or not tensor.is_floating_point() or tensor.ndim < 2:
        raise ItemError(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is neither an image nor features")
    if tensor.ndim == 2 or (tensor.ndim == 3 and (len(tensor) != 3 or tensor.shape[1] != tensor.shape[2])):
        return family.processors.get("features", _process_features)(family, [ImageFeatures(tensor)])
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


BUILT_IN = (
    Modality("image", Image.Image, _process_images),
    Modality("tensor", Tensor, _process_tensors),
    Modality("features", ImageFeatures, _process_features),
    Modality("raster", Raster, _process_raster),
    Modality("text", str, lambda family, texts: family.tokenize("".join(texts))),
)
