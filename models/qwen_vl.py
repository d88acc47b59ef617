"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: images of any size, at three-dimensional rotary positions."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmtool.core.errors import ItemError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.inputs import Prompt, Visual
from mmtool.models.base.tuned import Tuned

_IMAGE, _VIDEO = 1, 2
"""transformers' token types."""


class QwenVL(Tuned):
    """Qwen3-VL also adds DeepStack features after its first layers. They are stored as extra feature columns."""

    model_types = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        self.useful_side = math.isqrt(self._max_pixels)
        deeper = getattr(self.config.vision_config, "deepstack_visual_indexes", [])
        self.feature_width = self.text_config.hidden_size * (1 + len(deeper))

    @property
    def _max_pixels(self) -> int:
        return int(self.image_size.options.get("size", self.processor.image_processor.size)["longest_edge"])

    def limit_pixels(self, max_pixels: int) -> bool:
        is_changed = super().limit_pixels(max_pixels)
        self.useful_side = math.isqrt(self._max_pixels)
        return is_changed

    def blank_visual(self, images: int) -> Visual:
        raise ItemError("Qwen's positions depend on the image's grid: pass an image, or features with their layout")

    def dummy_input(self) -> Image.Image:
        """The grid with the most cells, which is seldom a square."""
        cell = self.processor.image_processor.patch_size * self.processor.image_processor.merge_size
        cells = max(1, self._max_pixels // cell**2)
        heights = range(math.isqrt(cells), math.isqrt(cells // 200), -1)  # the processor refuses a ratio over 200
        rows = max(heights, key=lambda rows: cells // rows * rows)
        return Image.new("RGB", (cells // rows * cell, rows * cell), "olive")

    def process_images(self, images: Sequence[Image.Image]) -> Visual:
        visual = super().process_images(images)
        visual.layout = {**visual.layout, "grids": visual.pixels["image_grid_thw"].tolist()}
        return visual

    def video_visual(self, outputs: Mapping[str, Any], layout: Mapping[str, Any]) -> Visual:
        grids = outputs["video_grid_thw"]
        timing = {"seconds": outputs["second_per_grid_ts"].tolist()} if "second_per_grid_ts" in outputs else {}
        pixels = {"pixel_values": outputs["pixel_values_videos"], "image_grid_thw": grids}
        return Visual(pixels, {**layout, "grids": grids.tolist(), **timing})

    def encode_images(self, pixels: Mapping[str, Tensor]) -> Tensor:
        output = self.model.model.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *output.get("deepstack_features", [])]
        return torch.cat([torch.cat(level) for level in levels], dim=1)

    def image_inputs(self, features: Tensor, ids: Tensor, prompts: Sequence[Prompt]) -> dict[str, Any]:
        from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures as Output

        first, *deeper = features.chunk(features.shape[1] // self.text_config.hidden_size, dim=1)
        layouts = [prompt.visual.layout for prompt in prompts]
        kinds = torch.tensor([[_VIDEO if layout.get("videos") else _IMAGE] for layout in layouts], device=ids.device)
        grid_inputs: dict[str, list[Any]] = defaultdict(list)
        for layout in layouts:
            grid_inputs["video_grid_thw" if layout.get("videos") else "image_grid_thw"] += layout["grids"]
            grid_inputs["second_per_grid_ts"] += layout.get("seconds", [])
        return {
            "mm_encoder_outputs": {"image": Output(pooler_output=[first], deepstack_features=[[d] for d in deeper])},
            "mm_token_type_ids": (ids == self.image_token_id) * kinds,
            **{name: torch.tensor(values, device=ids.device) for name, values in grid_inputs.items() if values},
        }

    def position_ids(self, ids: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        rope_inputs = {name: value for name, value in inputs.items() if name != "mm_encoder_outputs"}
        positions: Tensor = self.model.model.get_rope_index(ids, **rope_inputs)[0]
        return positions
