"""Idefics3, SmolVLM and SmolVLM2."""

from mmtool.core.checkpoint import Checkpoint
from mmtool.core.hardware import Runtime
from mmtool.core.kernels import speed_up_linears
from mmtool.models.lean import siglip
from mmtool.models.tuned import Tuned


class Idefics3(Tuned):
    model_types = ("idefics3", "smolvlm")
    sees_views_singly = True
    int8_measured = ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct")

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        images = self.processor.image_processor
        self.useful_side = (images.max_image_size if detail == "low" else images.size)["longest_edge"]

    def speed_up(self, runtime: Runtime) -> None:
        if siglip.fits(self.config.vision_config):
            layers = self.model.model.vision_model.encoder.layers
            for index in range(len(layers)):
                layers[index] = siglip.LeanSiglipLayer(layers[index], runtime.precision)
        speed_up_linears(self.model.model.connector, "float32")  # too little work to be worth any error
        super().speed_up(runtime)
