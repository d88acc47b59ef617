"""transformers' semantic segmentation models, such as SegFormer, UperNet and Mask2Former, on ordinary images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from mmtool.core.compute.memory import WeightBytes
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import ItemError, require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.pretrained import empty_model, load_config, load_model, load_part
from mmtool.core.registry.segment_family import PhotoFamily

_QUERY_BASED = ("mask2former", "maskformer")
_MAX_SCORES = 1 << 26
"""The most scores (classes x pixels) to upsample at once. ADE20K's 150 classes on a phone photo would take 7 GB."""


class PhotoSegmenter(PhotoFamily):
    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        names = config.get("architectures") or ()
        return config.get("model_type") in _QUERY_BASED or any(
            str(n).endswith("ForSemanticSegmentation") for n in names
        )

    def __init__(self, checkpoint: Checkpoint, trained_with: tuple[int, ...] | None = None) -> None:
        import transformers

        super().__init__(checkpoint, trained_with)
        self._config = config = load_config(checkpoint)
        require(config.num_labels > 1, f"{checkpoint.name} has a single output, so every pixel would get one class.")
        self.class_names = tuple(str(config.id2label.get(n, f"class {n}")).strip() for n in range(config.num_labels))
        kind = "Universal" if config.model_type in _QUERY_BASED else "Semantic"
        self._loader = getattr(transformers, f"AutoModelFor{kind}Segmentation")
        self._processor = load_part(transformers.AutoImageProcessor, checkpoint)

    def load(self, runtime: Runtime) -> None:
        self._runtime, self._model = runtime, load_model(self._loader, self.checkpoint, self._config, runtime)

    def process_images(self, images: Sequence[Image.Image]) -> Any:
        return self._processor(images=list(images), return_tensors="pt")

    def classify(self, processed: Any, size: tuple[int, int]) -> NDArray[np.uint8]:
        outputs = self._model(**processed.to(self._runtime.device, self._runtime.dtype))
        logits = {name: value.float().cpu() for name, value in outputs.items() if name.endswith("logits")}
        if not all(value.isfinite().all() for value in logits.values()):
            raise ItemError("the model's output is not finite; try --precision float32")
        outputs, post_process = type(outputs)(**logits), self._processor.post_process_semantic_segmentation
        if len(self.class_names) * size[0] * size[1] <= _MAX_SCORES:
            classes = post_process(outputs, target_sizes=[size])[0]
        else:
            classes = _enlarged_argmax(
                post_process(outputs, return_segmentation_scores=True)[0].segmentation_scores, size
            )
        return np.asarray(classes.to(torch.uint8).numpy())

    def dummy_input(self) -> Image.Image:
        return Image.new("RGB", (4032, 3024))

    def positions(self, processed: Any) -> int:
        return int(processed["pixel_values"][0, 0].numel())

    def weight_bytes(self, runtime: Runtime) -> WeightBytes:
        model = empty_model(self._loader, self.checkpoint, self._config, runtime.dtype)
        return WeightBytes(*[sum(tensor.nbytes for tensor in model.parameters())] * 2)


def _enlarged_argmax(scores: Tensor, size: tuple[int, int]) -> Tensor:
    """The processor's bilinear enlargement and argmax, a class at a time."""
    best, classes = torch.full(size, -torch.inf), torch.zeros(size, dtype=torch.uint8)
    for number, class_scores in enumerate(scores):
        enlarged = interpolate(class_scores[None, None], size, mode="bilinear", align_corners=False)[0, 0]
        classes.masked_fill_(enlarged > best, number)
        torch.maximum(best, enlarged, out=best)
    return classes
