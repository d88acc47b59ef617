"""LLaVA 1.5 and the models built like it, such as JoyCaption."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from mmtool.core.errors import ItemError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.inputs import Visual
from mmtool.models.base.image_size import ImageSize
from mmtool.models.base.tuned import Tuned


class Llava(Tuned):
    model_types = ("llava",)

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        # Pixtral uses this model type too, with a tower of variable size.
        tower = (config.get("vision_config") or {}).get("model_type", "clip_vision_model")
        return super().accepts(config) and tower in ("clip_vision_model", "siglip_vision_model")

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        self.useful_side = self.config.vision_config.image_size

    def size_for_detail(self) -> ImageSize:
        return ImageSize()

    def process_images(self, images: Sequence[Image.Image]) -> Visual:
        for image in images:  # the processor scales the short side up before it crops, which could take gigabytes
            if max(image.size) > 200 * min(image.size):
                raise ItemError(f"the image is {image.width} x {image.height}; this model takes at most 200 to 1")
        return super().process_images(images)

    def markup(self, images: int, text: str, system: str | None, kind: str = "image") -> str:
        if self.template:
            return super().markup(images, text, system, kind)
        opening = f"{self.codec.escape(system)} " if system else ""
        return f"{opening}USER: {self.processor.image_token * images}\n{self.codec.escape(text)} ASSISTANT:"
