"""Idefics3, SmolVLM and SmolVLM2."""

from mmtool.core.checkpoint import Checkpoint
from mmtool.models.tuned import Tuned


class Idefics3(Tuned):
    model_types = ("idefics3", "smolvlm")

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        images = self.processor.image_processor
        self.useful_side = (images.max_image_size if detail == "low" else images.size)["longest_edge"]
