"""Idefics3, SmolVLM and SmolVLM2."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace

import torch
from PIL import Image

from mmtool.core.compute.memory import WeightBytes
from mmtool.core.compute.runtime import Runtime, replace_linears
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.inputs import Visual
from mmtool.models.base.tuned import Tuned

_BOX_TOKENS = 20
"""The most that the four `<loc_N>` of a DocTags element take."""


class _ViewByView(torch.nn.Module):
    """Runs a module one view at a time, for batch invariance: summation order can depend on the number of rows."""

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.inner(view) for view in torch.split(views, 1)])


class _SideBySide(torch.nn.Module):
    """All of the tower's blocks as one, so that the back end can give each view a core of its own."""

    def __init__(self, blocks: torch.nn.ModuleList, runtime: Runtime) -> None:
        super().__init__()
        self.blocks, self._backend = blocks, runtime.backend

    def forward(self, hidden: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: object) -> torch.Tensor:
        if attention_mask is None:
            return self._backend.map_views(self._through, hidden)
        return self._through(hidden, attention_mask)

    def _through(self, hidden: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        for block in self.blocks:
            hidden = block(hidden, attention_mask)
        return hidden


class Idefics3(Tuned):
    model_types = ("idefics3", "smolvlm")
    maps_views = True
    plain_tokens = (  # Docling's DocTags
        r"</?(doctag|text|title|paragraph|caption|footnote|formula|code|picture|chart|otsl|form|smiles|group|nl"
        r"|references?|[efluxs]cel|[cr]hed"
        r"|(list|ordered|unordered|page|section|checkbox|key|value|link|text|loc|rec)_\w*)>?"
    )

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        images = self.processor.image_processor
        self.useful_side = (images.max_image_size if detail == "low" else images.size)["longest_edge"]
        self._table_tags = [self.tokenizer.get_added_vocab().get(tag) for tag in ("<otsl>", "<nl>", "</otsl>")]

    def banned_after(self, answer: list[int]) -> Sequence[int]:
        """A table has a row. Docling's models often close one right after its box, which loses all of its cells."""
        opening, row_end, closing = self._table_tags
        latest = next((token for token in reversed(answer[-_BOX_TOKENS - 1 :]) if token in (opening, row_end)), -1)
        return [closing] if latest == opening else ()

    def process_images(self, images: Sequence[Image.Image]) -> Visual:
        visual = super().process_images(images)
        if (mask := visual.pixels.get("pixel_attention_mask")) is not None:  # as int64, it is nearly the image's size
            return replace(visual, pixels={**visual.pixels, "pixel_attention_mask": mask.bool()})
        return visual

    def encode_images(self, pixels: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """A page's blank tiles are alike, so one of them goes through the tower for all."""
        views = {name: value.flatten(0, 1) for name, value in pixels.items()}
        is_blank = torch.stack([(value.flatten(1) == 1).all(1) for value in views.values()]).all(0)
        if is_blank.sum() < 2:
            return super().encode_images(pixels)
        numbers = torch.arange(len(is_blank), device=is_blank.device)
        needed, places = torch.unique(torch.where(is_blank, numbers[is_blank][0], numbers), return_inverse=True)
        features = super().encode_images({name: value[needed][None] for name, value in views.items()})
        return torch.unflatten(features, 0, (len(needed), -1))[places].flatten(0, 1)

    def weight_bytes(self, runtime: Runtime) -> WeightBytes:
        base, config = super().weight_bytes(runtime), self.config
        connector = config.vision_config.hidden_size * config.scale_factor**2 * self.text_config.hidden_size
        extra = 3 * connector if runtime.precision == "int8" else 0  # the connector stays in float32
        return WeightBytes(*(size + extra for size in astuple(base)))

    def adapt_tower(self, runtime: Runtime) -> None:
        parts = self.model.model
        if runtime.precision == "int8":  # quantizing the small connector would add error for little speed
            replace_linears(parts.connector, replace(runtime, precision="float32").linear)
        if not runtime.backend.batches_views:
            parts.connector = _ViewByView(parts.connector)
            parts.vision_model.embeddings.patch_embedding = _ViewByView(parts.vision_model.embeddings.patch_embedding)
        encoder = parts.vision_model.encoder
        encoder.layers = torch.nn.ModuleList([_SideBySide(encoder.layers, runtime)] if encoder.layers else [])

    def calibrate_tower(self, photo: Image.Image) -> None:
        """One view at half its usual side, which spans the same position embeddings for a quarter of the work."""
        images = self.processor.image_processor
        side = images.max_image_size["longest_edge"] // 2
        halved = {"do_resize": False, "do_image_splitting": False, "max_image_size": {"longest_edge": side}}
        pixels = images(photo.resize((side, side)), return_tensors="pt", **halved)
        self.model.model.vision_model(pixels["pixel_values"][0])
