"""Idefics3, SmolVLM and SmolVLM2."""

from dataclasses import replace

import torch

from mmtool.core.compute.layers import replace_linears
from mmtool.core.compute.runtime import Runtime
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.models.base.tuned import Tuned
from mmtool.models.layers import siglip


class _ViewByView(torch.nn.Module):
    """For batch invariance: a product's order of summing can depend on its number of rows."""

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.inner(view) for view in torch.split(views, 1)])


class Idefics3(Tuned):
    model_types = ("idefics3", "smolvlm")
    has_fused_tower = True
    int8_measured = ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct")

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        images = self.processor.image_processor
        self.useful_side = (images.max_image_size if detail == "low" else images.size)["longest_edge"]

    def read_as(self, runtime: Runtime) -> Runtime:
        """A float32 copy of the whole model, on the way to int8, would be the peak of the run."""
        halved = runtime.precision == "int8" and self.config.dtype == torch.bfloat16
        return replace(runtime, precision="bfloat16") if halved else runtime

    def speed_up(self, runtime: Runtime) -> None:
        for module in self.model.modules():
            for parameter in () if isinstance(module, torch.nn.Linear) else module.parameters(recurse=False):
                parameter.data = parameter.data.to(runtime.dtype)
        if siglip.fits(self.config.vision_config):
            layers = self.model.model.vision_model.encoder.layers
            side = self.processor.image_processor.max_image_size["longest_edge"] // self.config.vision_config.patch_size
            layers.append(siglip.FusedSiglip(layers, runtime, side**2))
        if runtime.precision == "int8":  # the connector is too little work to be worth any error
            replace_linears(self.model.model.connector, replace(runtime, precision="float32").linear)
        super().speed_up(runtime)
        if not runtime.backend.batches_views:
            self.model.model.connector = _ViewByView(self.model.model.connector)
            embeddings = self.model.model.vision_model.embeddings
            embeddings.patch_embedding = _ViewByView(embeddings.patch_embedding)
