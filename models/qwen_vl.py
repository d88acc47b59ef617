"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: images of any size, at three-dimensional rotary positions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmtool.core.errors import ItemError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.inputs import Prompt, Visual
from mmtool.models.base.tuned import Tuned


class QwenVL(Tuned):
    """Qwen3-VL also adds features between its first layers. They are kept beside the others, as more columns."""

    model_types = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        self._max_pixels = self.image_options.get("size", self.processor.image_processor.size)["longest_edge"]
        self.useful_side = math.isqrt(self._max_pixels)
        deeper = getattr(self.config.vision_config, "deepstack_visual_indexes", [])
        self.feature_width = self.text_config.hidden_size * (1 + len(deeper))

    def blank_visual(self, images: int) -> Visual:
        raise ItemError("Qwen's positions depend on the image's grid: pass an image, or features with their layout")

    def dummy_input(self) -> Image.Image:
        """The grid with the most cells, which is seldom a square."""
        cell = self.processor.image_processor.patch_size * self.processor.image_processor.merge_size
        cells = self._max_pixels // cell**2
        heights = range(math.isqrt(cells), math.isqrt(cells // 200), -1)  # the processor refuses a ratio over 200
        rows = max(heights, key=lambda rows: cells // rows * rows)
        return Image.new("RGB", (cells // rows * cell, rows * cell), "olive")

    def process_images(self, images: Sequence[Image.Image]) -> Visual:
        visual = super().process_images(images)
        visual.layout = {**visual.layout, "grids": visual.pixels["image_grid_thw"].tolist()}
        return visual

    def encode_images(self, pixels: Mapping[str, Tensor]) -> Tensor:
        output = self.model.model.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *output.get("deepstack_features", [])]
        return torch.cat([torch.cat(level) for level in levels], dim=1)

    def image_inputs(self, features: Tensor, ids: Tensor, prompts: Sequence[Prompt]) -> dict[str, Any]:
        from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures as Output

        first, *deeper = features.chunk(features.shape[1] // self.text_config.hidden_size, dim=1)
        grids = [grid for prompt in prompts for grid in prompt.visual.layout["grids"]]
        return {
            "mm_encoder_outputs": {"image": Output(pooler_output=[first], deepstack_features=[[d] for d in deeper])},
            "image_grid_thw": torch.tensor(grids, device=ids.device),
            "mm_token_type_ids": (ids == self.image_token_id).long(),
        }

    def position_ids(self, ids: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        positions: Tensor = self.model.model.get_rope_index(
            ids, mm_token_type_ids=inputs["mm_token_type_ids"], image_grid_thw=inputs["image_grid_thw"]
        )[0]
        return positions
