"""Gemma 3."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.inputs import Prompt
from mmtool.models.base.tuned import Tuned


class Gemma3(Tuned):
    model_types = ("gemma3",)

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        self.useful_side = self.config.vision_config.image_size

    def image_inputs(self, features: Tensor, ids: Tensor, prompts: Sequence[Prompt]) -> dict[str, Any]:
        inputs = super().image_inputs(features, ids, prompts)
        inputs["mm_encoder_outputs"]["image"].pooler_output = features
        # The token types set the attention mask: an image's positions attend to each other in both directions.
        return {**inputs, "token_type_ids": (ids == self.image_token_id).long()}

    def image_spans(self, at_images: Tensor) -> Tensor:
        starts = at_images & ~at_images.roll(1, dims=1)
        return starts.cumsum(1) * at_images
