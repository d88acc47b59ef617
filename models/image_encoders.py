"""transformers' image encoders, with or without a text tower. SigLIP, CLIP and DINOv2 run on the fused encoder."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mmtool.core.compute.memory import MIB, WeightBytes
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import ItemError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.pretrained import empty_model, load_config, load_model, load_part
from mmtool.core.registry.embed_family import ImageEncoder
from mmtool.models.base import samples
from mmtool.models.base.footprint import vision_bytes
from mmtool.models.layers.encoder import fuse_tower

View = Mapping[str, Tensor]
"""The image processor's output for one image."""

_TOWERS = {
    "siglip": ("SiglipVisionModel", "SiglipTextModel"),
    "clip": ("CLIPVisionModelWithProjection", "CLIPTextModelWithProjection"),
    "dinov2": ("Dinov2Model", None),
}
_POOLS_BY_CLASS_TOKEN = ("vit", "deit")
"""Their `pooler` is a layer that most checkpoints lack, or never trained."""
_LOADING_BYTES = 100 * MIB


class TransformersEncoder(ImageEncoder):
    priority: ClassVar[int] = 0

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        from transformers.models.auto import modeling_auto as auto

        kinds = {*auto.MODEL_FOR_IMAGE_MAPPING_NAMES, *auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES}
        return config.get("model_type") in kinds

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.config = config = load_config(checkpoint)
        self.vision_config = vision = getattr(config, "vision_config", config)
        self.has_text_tower = hasattr(config, "text_config")
        widths = [getattr(config, "projection_dim", None), getattr(vision, "hidden_size", None)]
        self.dimensions = next(filter(None, [*widths, *getattr(vision, "hidden_sizes", ())[::-1]]), 0)
        if config.model_type.startswith("dino"):  # it spreads images far more widely
            self.duplicate_cosine = 0.75
        self.useful_side = 2 * side if isinstance(side := getattr(vision, "image_size", None), int) else None

    def load(self, runtime: Runtime) -> None:
        from transformers import AutoModel

        options = {"add_pooling_layer": False} if self.config.model_type in _POOLS_BY_CLASS_TOKEN else {}
        self.runtime, model = runtime, load_model(AutoModel, self.checkpoint, self.config, runtime, **options)
        self._image_tower = getattr(model, "get_image_features", model)

    def load_text_tower(self, runtime: Runtime) -> None:
        from transformers import AutoModel

        self._text_device = runtime.device
        self._text_tower = load_model(AutoModel, self.checkpoint, self.config, runtime).get_text_features

    def process_images(self, images: Sequence[Image.Image]) -> list[View]:
        return [dict(self._processor(images=[image], return_tensors="pt")) for image in images]

    def embed(self, views: Sequence[View]) -> Tensor:
        runs = (list(run) for _, run in groupby(views, lambda view: view["pixel_values"].shape))
        return torch.cat([self._embed_batch({name: self._joined(run, name) for name in run[0]}) for run in runs])

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """SigLIP was trained on lower case, padded to its full length with no mask, and pools the last position."""
        is_siglip = self.config.model_type.startswith("siglip")
        tokens = self._tokenizer(
            [text.lower() if is_siglip else text for text in texts],
            padding="max_length" if is_siglip else "longest",
            truncation=True,
            max_length=self.config.text_config.max_position_embeddings,
            return_attention_mask=not is_siglip,
            split_special_tokens=True,
            return_tensors="pt",
        )
        return self._pooled(self._text_tower(**tokens.to(self._text_device)))

    def positions(self, processed: Sequence[View]) -> int:
        pixels = sum(view["pixel_values"].numel() // 3 for view in processed)
        return pixels // patch**2 if isinstance(patch := getattr(self.vision_config, "patch_size", None), int) else 0

    def weight_bytes(self, runtime: Runtime) -> WeightBytes:
        """Of the image tower."""
        from transformers import AutoModel

        model = empty_model(AutoModel, self.checkpoint, self.config, runtime.dtype)
        tower = getattr(model, "vision_model", model)
        size = sum(tensor.nbytes for tensor in tower.parameters())
        if runtime.precision == "int8":
            size -= 3 * sum(tensor.numel() for tensor in tower.encoder.parameters())
        return WeightBytes(size, size + _LOADING_BYTES)

    def text_tower_bytes(self, runtime: Runtime) -> int:
        from transformers import AutoModel

        tower = empty_model(AutoModel, self.checkpoint, self.config, runtime.dtype).text_model
        is_mapped = runtime.backend.uses_host_memory and runtime.dtype == (self.config.dtype or torch.float32)
        unread = tower.get_input_embeddings().weight.nbytes if is_mapped else 0
        return int(sum(tensor.nbytes for tensor in tower.parameters()) - unread)

    def working_bytes(self, processed: Sequence[View], runtime: Runtime) -> int:
        return vision_bytes(self.vision_config, processed[0]["pixel_values"], runtime, 1 if self.offers_int8 else None)

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor

        return load_part(AutoImageProcessor, self.checkpoint)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return load_part(AutoTokenizer, self.checkpoint)

    def _embed_batch(self, batch: View) -> Tensor:
        return self._pooled(self._image_tower(**batch))

    def _joined(self, views: Sequence[View], name: str) -> Tensor:
        joined = self.runtime.send(torch.cat([view[name] for view in views]))
        return joined.to(self.runtime.dtype) if joined.is_floating_point() else joined

    def _pooled(self, output: Any) -> Tensor:
        if self.config.model_type in _POOLS_BY_CLASS_TOKEN:
            output = {"pooler_output": output.last_hidden_state[:, 0]}
        vectors: Tensor | None = next(
            (output[name] for name in ("image_embeds", "text_embeds", "pooler_output") if name in output), None
        )
        if vectors is None or vectors[0].numel() != self.dimensions:
            raise ItemError(f"the model does not pool an image into one vector of {self.dimensions} values")
        return vectors.flatten(1)


class FusedEncoder(TransformersEncoder):
    """Each tower is loaded by itself. The text tower stays in floating point, and so does the pooling head."""

    priority: ClassVar[int] = 1
    offers_int8: ClassVar[bool] = True

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in _TOWERS

    def load(self, runtime: Runtime) -> None:
        self.runtime, self._image_tower = runtime, self._tower(0, self.vision_config, runtime)
        with torch.inference_mode():
            views = self.process_images([samples.sample_photo(samples.CALIBRATION_PHOTO)])
            fuse_tower(self._image_tower, self.vision_config, runtime.ops, self.positions(views))
            self.embed(views)

    def load_text_tower(self, runtime: Runtime) -> None:
        self._text_device, self._text_tower = runtime.device, self._tower(1, self.config.text_config, runtime)

    def predict_samples(self, followed: Sequence[Tensor] | None) -> list[Tensor]:
        return [self.embed(self.process_images(list(map(samples.sample_photo, samples.PROOF_PHOTOS))))]

    def _embed_batch(self, batch: View) -> Tensor:
        def through(pixels: Tensor) -> Tensor:
            return self._pooled(self._image_tower(pixel_values=pixels))

        return self.runtime.backend.map_views(through, batch["pixel_values"])

    def _tower(self, number: int, config: Any, runtime: Runtime) -> Any:
        import transformers

        config.projection_dim = self.dimensions  # CLIP's is right only in the whole model's config
        loader = getattr(transformers, str(_TOWERS[self.config.model_type][number]))
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # or it lists each of the other tower's tensors as unexpected
        try:
            return load_model(loader, self.checkpoint, config, runtime)
        finally:
            transformers.logging.set_verbosity(verbosity)
