"""Tarsier (omni-research/Tarsier-7b and -34b), as its authors run it.

The network is LLaVA's. The difference is in the input: a separator after every row of patches and one after each
image, both ordinary rows of the token embedding table. Without them transformers loads it and gives wrong output.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from PIL import Image

from mmtool.core.errors import MmtoolError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.pretrained import load_part
from mmtool.core.loading.weights import StoredWeights
from mmtool.core.media.images import MAX_SQUARE_SIDE
from mmtool.core.registry.inputs import Prompt, Visual
from mmtool.models.base.image_size import ImageSize
from mmtool.models.base.tuned import Tuned

_SEPARATORS = ("image_newline_idx", "image_new_idx")
_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class Tarsier(Tuned):
    priority = 2

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        is_named = "Tarsier" in str(config.get("architectures"))
        has_separators = all(name in config for name in _SEPARATORS)
        return _is_tarsier2(config) or (config.get("model_type") == "llava" and (is_named or has_separators))

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        if _is_tarsier2(checkpoint.config):
            raise MmtoolError(
                f"{checkpoint.name} is a Tarsier2 model, a different network that mmtool does not run.\n"
                "Use omni-research/Tarsier-7b or Tarsier-34b."
            )
        super().__init__(checkpoint, detail)
        self.useful_side = self.config.vision_config.image_size
        self._side = self._grid_side()
        row_end, image_end = (self._token_id(name) for name in _SEPARATORS)
        self._block = [*[self.image_token_id] * self._side, row_end] * self._side + [image_end]

    def load_processor(self) -> Any:
        from transformers import AutoImageProcessor, AutoTokenizer

        # The authors resize with Pillow, and torchvision's resampling moves the logits.
        images = load_part(AutoImageProcessor, self.checkpoint, backend="pil")
        tokenizer = load_part(AutoTokenizer, self.checkpoint)
        placeholder = tokenizer.convert_ids_to_tokens(self.config.image_token_id)
        if placeholder is None or tokenizer.encode(placeholder, add_special_tokens=False) != [
            self.config.image_token_id
        ]:
            raise MmtoolError(
                f"The tokenizer of {self.checkpoint.name} lacks image token {self.config.image_token_id}."
            )
        return SimpleNamespace(tokenizer=tokenizer, image_processor=images, image_token=placeholder)

    def network_config(self) -> Any:
        self._cut_tower()
        return super().network_config()

    def size_for_detail(self) -> ImageSize:
        return ImageSize()

    def process_images(self, images: Sequence[Image.Image]) -> Visual:
        # Two resizes, as the authors do: a stretch to the longer side, then the checkpoint's own.
        squares = [
            image.resize((min(max(image.size), MAX_SQUARE_SIDE),) * 2, Image.Resampling.BICUBIC) for image in images
        ]
        pixels = self.processor.image_processor(squares, return_tensors="pt")["pixel_values"]
        return Visual({"pixel_values": pixels}, {"images": len(images)})

    def positions(self, processed: Visual) -> int:
        return int(processed.layout["images"]) * len(self._block)

    def feature_count(self, visual: Visual) -> int:
        return int(visual.layout["images"]) * self._side**2

    def prompt(self, visual: Visual, text: str, system: str | None) -> Prompt:
        opening = f"{self.codec.escape(system)} " if system else ""
        placeholders = self.processor.image_token * visual.layout["images"]
        # The trailing space is part of what the model was trained on.
        ids = self.codec.encode(
            f"{opening}USER: {placeholders}\n{self.codec.escape(text)} ASSISTANT: ", add_special_tokens=True
        )
        return Prompt(
            [expanded for token in ids for expanded in (self._block if token == self.image_token_id else [token])],
            visual,
        )

    def _token_id(self, name: str) -> int:
        value = self.checkpoint.config.get(name)
        if not isinstance(value, int) or not 0 <= value < self.text_config.vocab_size:
            raise MmtoolError(f"The config of {self.checkpoint.name} needs a token id for {name}, and has {value!r}.")
        return value

    def _grid_side(self) -> int:
        tower, strategy = self.config.vision_config, self.config.vision_feature_select_strategy
        if tower.model_type not in _CLASS_TOKENS:
            raise MmtoolError(f"{self.checkpoint.name} has a {tower.model_type} tower. Tarsier needs CLIP or SigLIP.")
        side: int = tower.image_size // tower.patch_size
        count = side**2 + _CLASS_TOKENS[tower.model_type] - (strategy == "default")
        if count != side**2:
            raise MmtoolError(
                f"{self.checkpoint.name} gives {count} features, which do not fit its {side} x {side} grid.\n"
                f"vision_feature_select_strategy is {strategy!r}; CLIP needs 'default' and SigLIP 'full'."
            )
        processed_size = self.processor.image_processor(self.dummy_input(), return_tensors="pt")["pixel_values"].shape[
            -2:
        ]
        if processed_size != (tower.image_size,) * 2:
            raise MmtoolError(
                f"{self.checkpoint.name} prepares {processed_size[1]} px images for a {tower.image_size} px grid."
            )
        return side

    def _cut_tower(self) -> None:
        """Build only the layers up to the deepest one that is read."""
        tower, wanted = self.config.vision_config, self.config.vision_feature_layer
        depth = tower.num_hidden_layers
        layers = [layer + (depth + 1) * (layer < 0) for layer in ([wanted] if isinstance(wanted, int) else wanted)]
        if not all(0 <= layer <= depth for layer in layers):
            raise MmtoolError(f"{self.checkpoint.name} reads vision layer {wanted}, and its tower has {depth} layers.")
        # LLaVA concatenates several layers for a wider projector, whereas vLLM's Tarsier read only the deepest. The
        # projector's width shows which applies.
        if len(layers) > 1 and self._projector_width() == tower.hidden_size:
            layers = [max(layers)]
        self.config.vision_feature_layer = layers if len(layers) > 1 else layers[0]
        tower.num_hidden_layers, tower.vision_use_head = max(layers), False

    def _projector_width(self) -> int | None:
        weights = StoredWeights(self.checkpoint)
        names = (name for name in weights.names if name.endswith("multi_modal_projector.linear_1.weight"))
        return next((weights.mapped(name).shape[1] for name in names), None)


def _is_tarsier2(config: Mapping[str, Any]) -> bool:
    parts = [str((config.get(part) or {}).get("model_type")) for part in ("text_config", "vision_config")]
    on_qwen2_vl = config.get("model_type") == "llava" and any(part.startswith("qwen2_vl") for part in parts)
    return on_qwen2_vl or "Tarsier2" in str(config.get("architectures"))
