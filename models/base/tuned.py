"""The tuned path for transformers' models: the vision tower, the prefill and each step as separate calls."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mmtool.core.compute.runtime import Runtime, replace_linears
from mmtool.core.errors import ItemError
from mmtool.core.loading.chat_template import awaited_marker
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.text_codec import BREAK
from mmtool.core.media.video import Video
from mmtool.core.registry.caption_family import Choose, KVCache, Prefilled, Rotary, TunedFamily
from mmtool.core.registry.inputs import Prompt, Visual
from mmtool.models.base import samples
from mmtool.models.base.general import General, video_arguments
from mmtool.models.layers import decoder, token_tree
from mmtool.models.layers.encoder import fuse_tower

_GENERATE_ONLY = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "suppress_tokens",
)
"""Generation settings that change greedy output, and that only `generate` applies."""
_TREE_PATHS = 128
"""The most tree-attention paths in one forward pass. Each needs a row of logits."""


class Tuned(General, TunedFamily):
    """A visual's layout holds `blocks`: for each image or video, the text that takes its placeholder's place."""

    priority: ClassVar[int] = 1
    escape_mark: ClassVar[str] = BREAK
    model_types: ClassVar[tuple[str, ...]]
    offers_int8: ClassVar[bool] = True
    kl_limit: ClassVar[float | None] = 0.01
    """About twice the largest KL of any real checkpoint that was measured."""
    _fused: decoder.FusedDecoder | None = None

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in cls.model_types

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        text = self.text_config
        self.feature_width = text.hidden_size
        self.image_token_id: int = self.config.image_token_id
        self._image_token = self.tokenizer.convert_ids_to_tokens(self.image_token_id)
        window = getattr(text, "sliding_window", None)
        kinds = getattr(text, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
        self._windows = {kind: window if kind == "sliding_attention" else None for kind in kinds}

    def load(self, runtime: Runtime) -> None:
        super().load(runtime)
        rope = str(getattr(self.text_config, "rope_parameters", ""))
        if unsupported := set(self._windows) - {"full_attention", "sliding_attention"}:
            self.fallback_reason = f"it has {', '.join(sorted(unsupported))} layers"
        elif "dynamic" in rope or "longrope" in rope:
            self.fallback_reason = "its positions are scaled by the length of the text"
        elif used := [name for name in _GENERATE_ONLY if getattr(self.model.generation_config, name, None)]:
            self.fallback_reason = f"its generation config sets {', '.join(used)}"
        with torch.inference_mode():
            self._fuse(runtime)

    def _fuse(self, runtime: Runtime) -> None:
        """Put fused layers in the place of transformers' own, and give the rest the run's precision."""
        model, ops = self.model, runtime.ops
        if self.fallback_reason is None and decoder.fits(self.text_config):
            marked_up = self.markup(0, "Describe this picture.", None) + self.codec.escape(samples.CALIBRATION_ANSWER)
            example = torch.tensor([self.codec.encode(marked_up, add_special_tokens=self.lacks_start_token(marked_up))])
            self._fused, model.lm_head = decoder.FusedDecoder(model.get_decoder(), model.lm_head, ops, example), None
            self.pads_prompts = self.attends_to_trees = True
        tower = self.config.vision_config
        patches = (tower.image_size // tower.patch_size) ** 2 if hasattr(tower, "image_size") else 0
        has_fused_tower = fuse_tower(model, tower, ops, patches)
        self.adapt_tower(runtime)
        replace_linears(model, ops.linear)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(runtime.dtype) if parameter.is_floating_point() else parameter.data
        if has_fused_tower and ops.quantizes:
            self.calibrate_tower(samples.sample_photo(samples.CALIBRATION_PHOTO))

    def predict_samples(self, followed: Sequence[Tensor] | None) -> list[Tensor]:
        return [] if self.fallback_reason else samples.answer_logits(self, self.runtime.backend, followed)

    def adapt_tower(self, runtime: Runtime) -> None:
        """A hook for family-specific changes.

        It runs after blocks are fused and before other linear layers are replaced.
        """

    def calibrate_tower(self, photo: Image.Image) -> None:
        self.encode([self.process_images([photo])])

    def cache_dtype(self, runtime: Runtime) -> torch.dtype:
        if self.fallback_reason or not decoder.fits(self.text_config):
            return runtime.dtype
        return runtime.ops.cache_dtype(decoder.head_size(self.text_config))

    def process_images(self, images: Sequence[Image.Image]) -> Visual:
        options = {**getattr(self.processor, "images_kwargs", {}), **self.image_size.options}
        pixels = self.processor.image_processor(
            [list(map(self.image_size.fitted, images))], return_tensors="pt", **options
        )
        blocks = [self.processor.replace_image_token(pixels, image_idx=index) for index in range(len(images))]
        return Visual(dict(pixels), {"blocks": blocks})

    def process_videos(self, videos: Sequence[Video]) -> Visual:
        """After this, a video is handled like images: the same tower encodes it, and it uses the image token."""
        placeholder = str(self.processor.video_token)
        arguments = video_arguments(self.processor, videos, self.image_size)
        with self._processor_lock:
            outputs = self.processor(
                text=[placeholder * len(videos)], return_tensors="pt", return_text_replacement_offsets=True, **arguments
            )
        blocks = [
            offset["replacement"].replace(placeholder, self._image_token)
            for offset in outputs["text_replacement_offsets"][0]
        ]
        return self.video_visual(outputs, {"blocks": blocks, "videos": len(videos)})

    def video_visual(self, outputs: Mapping[str, Any], layout: Mapping[str, Any]) -> Visual:
        """`outputs` is the processor's output."""
        return Visual({name: value for name, value in outputs.items() if name.startswith("pixel_")}, layout)

    def positions(self, processed: Visual) -> int:
        return len(self.codec.encode("".join(processed.layout["blocks"])))

    def feature_count(self, visual: Visual) -> int:
        return sum(block.count(self._image_token) for block in visual.layout["blocks"])

    def prompt(self, visual: Visual, text: str, system: str | None) -> Prompt:
        blocks, kind = visual.layout["blocks"], "video" if visual.layout.get("videos") else "image"
        marked_up = self.markup(len(blocks), text, system, kind)
        first, *rest = marked_up.split(str(getattr(self.processor, f"{kind}_token")))
        if len(rest) != len(blocks):
            raise ItemError(
                f"the model's chat template has room for {len(rest)} of the {len(blocks)} {kind}s; "
                "for a video, lower --frames"
            )
        if kind == "video":  # Qwen3-VL's blocks also replace the tokens around the placeholder
            (whole,), _ = self.processor.get_text_with_replacements([marked_up], videos_replacements=blocks)
        else:
            whole = first + "".join(block + after for block, after in zip(blocks, rest, strict=True))
        ids = self.codec.encode(whole, add_special_tokens=self.lacks_start_token(whole))
        return Prompt(ids, visual, awaited_marker=awaited_marker(whole))

    def encode(self, visuals: Sequence[Visual]) -> None:
        accepted = inspect.signature(self.model.model.get_image_features).parameters
        unencoded = [visual for visual in visuals if visual.features is None]
        size = len(unencoded) if self.runtime.backend.batches_views else self.lanes(self.runtime)
        runs = [list(run) for _, run in groupby(unencoded, key=lambda visual: visual.pixels["pixel_values"].shape[1:])]
        for group in (run[start : start + size] for run in runs for start in range(0, len(run), size)):
            names = [name for name in group[0].pixels if name in accepted]
            features = self.encode_images({name: self._on_device([v.pixels[name] for v in group]) for name in names})
            for visual, visual_features in zip(
                group, torch.split(features, [self.feature_count(v) for v in group]), strict=True
            ):
                visual.features, visual.pixels = visual_features, {}

    def encode_images(self, pixels: Mapping[str, Tensor]) -> Tensor:
        """The vision tower and the projector: (positions, width) for all of the images."""
        views = self.model.model.get_image_features(**pixels, return_dict=True).pooler_output
        return torch.cat([view.flatten(0, -2) for view in views])

    def image_inputs(self, features: Tensor, ids: Tensor, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """The model's arguments that put `features` at the image positions of `ids`."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        return {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=[features])}}

    def position_ids(self, ids: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """(..., prompts, positions)."""
        return torch.arange(ids.shape[1], device=ids.device).expand_as(ids)

    def image_spans(self, at_images: Tensor) -> Tensor | None:
        """For a family whose image positions attend in both directions. See `PromptBatch`."""
        return None

    def prefill(self, prompts: Sequence[Prompt]) -> Prefilled:
        from transformers import DynamicCache

        lengths, filler = [len(prompt.ids) for prompt in prompts], int(self.image_token_id == 0)
        # Padded at the end, where causal attention hides it with no mask.
        padded = [prompt.ids + [filler] * (max(lengths) - len(prompt.ids)) for prompt in prompts]
        ids = self._on_device([torch.tensor(padded)])
        padding = self._on_device([max(lengths) - torch.tensor(lengths)])
        features = self._features(prompts)
        inputs = self.image_inputs(features, ids, prompts)
        positions = self.position_ids(ids, inputs)
        next_positions = (positions.reshape(-1, *ids.shape).amax(dim=(0, 2)) + 1 - padding).tolist()
        if self._fused:
            batch = self._embedded(ids, features, positions)
            uneven = padding if len(set(lengths)) > 1 else None
            return Prefilled(
                *self._fused.prefill(batch, self._shared_prefix(prompts), uneven), next_positions, positions
            )
        cache = DynamicCache()  # given no config, it keeps every position of a sliding layer too
        logits = self.model(input_ids=ids, position_ids=positions, cache=cache, logits_to_keep=1, **inputs).logits
        return Prefilled(
            logits[:, -1], [(layer.keys, layer.values) for layer in cache.layers], next_positions, positions
        )

    def continuations(self, prompts: Sequence[Prompt], branches: Sequence[tuple[int, ...]]) -> Iterator[Tensor]:
        """Tree attention: the questions and their branches go in one row, behind the keys and values of the images."""
        assert self._fused
        first, columns = prompts[0], zip(*(prompt.ids[:-1] for prompt in prompts), strict=False)
        shared = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))
        if len(prompts) > 1 and (not shared or self.image_token_id in first.ids[shared:]):  # the question comes first
            for prompt in prompts:
                yield from self.continuations([prompt], branches)
            return
        ids, features = self._on_device([torch.tensor([first.ids])]), self._features([first])
        whole = self._embedded(ids, features, self.position_ids(ids, self.image_inputs(features, ids, [first])))
        shared += first.ids[shared] == self.image_token_id
        logits, past = self._fused.prefill(whole.part(slice(1), slice(shared)), self._shared_prefix([first]))
        next_position = whole.positions[..., :shared].amax() + 1
        paths = [(*prompt.ids[shared:], *branch) for prompt in prompts for branch in branches]
        if not paths[0]:  # the prompt ends with its image
            yield logits
        paths = list(filter(None, paths))
        for start in range(0, len(paths), _TREE_PATHS):
            tree, send = token_tree.pack(paths[start : start + _TREE_PATHS]), self.runtime.send
            positions = (next_position + send(tree.depths)).expand(*whole.positions.shape[:-1], -1)
            batch = decoder.PromptBatch(
                self._fused.embed(send(tree.tokens[None])), positions, ancestors=send(tree.ancestors)
            )
            yield self._fused.branch_out(batch, past, send(tree.ends))

    def _embedded(self, ids: Tensor, features: Tensor, positions: Tensor) -> decoder.PromptBatch:
        assert self._fused
        at_images = ids == self.image_token_id
        text = self._fused.embed(ids.masked_fill(at_images, 0))
        first, *deeper = torch.split(features, self.text_config.hidden_size, dim=1)
        deepstack = [torch.zeros_like(text).masked_scatter_(at_images[..., None], level) for level in deeper]
        embeddings = text.masked_scatter_(at_images[..., None], first)
        return decoder.PromptBatch(embeddings, positions, self.image_spans(at_images), deepstack)

    def rotary(self, positions: Tensor) -> Rotary:
        if (embed := getattr(self.model.get_decoder(), "rotary_emb", None)) is None:
            return []
        like, depth = positions.new_empty(0, dtype=self.runtime.dtype), self.text_config.num_hidden_layers
        if not self._rope_is_by_kind:
            return [embed(like, positions)] * depth
        by_kind = {kind: embed(like, positions, kind) for kind in set(self.text_config.layer_types)}
        return [by_kind[kind] for kind in self.text_config.layer_types]

    @cached_property
    def _rope_is_by_kind(self) -> bool:
        return "layer_type" in inspect.signature(self.model.get_decoder().rotary_emb.forward).parameters

    def step(self, tokens: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
        if self._fused:
            return self._fused.step(tokens, positions, cache)
        masks = {kind: cache.mask(self.runtime.dtype, window) for kind, window in self._windows.items()}
        mask = masks if len(masks) > 1 else next(iter(masks.values()))
        output = self.model(
            input_ids=tokens[:, None], position_ids=positions[:, None], attention_mask=mask, cache=cache
        )
        logits: Tensor = output.logits[:, -1]
        return logits

    def generate(self, prompts: Sequence[Prompt], choose: Choose) -> None:
        padded = self.tokenizer.pad(
            {"input_ids": [prompt.ids for prompt in prompts]}, padding_side="left", return_tensors="pt"
        ).to(self.runtime.device)
        self.drive_generate(
            {**padded, **self.image_inputs(self._features(prompts), padded["input_ids"], prompts)}, choose
        )

    def answered_inputs(self, prompt: Prompt, answer: list[int]) -> dict[str, Any]:
        # The model would read it as an image position.
        answer = [token for token in answer if token != self.image_token_id]
        ids = self._on_device([torch.tensor([prompt.ids + answer])])
        inputs = self.image_inputs(self._features([prompt]), ids, [prompt])
        return {"input_ids": ids, "position_ids": self.position_ids(ids, inputs), **inputs}

    def _shared_prefix(self, prompts: Sequence[Prompt]) -> tuple[int, ...]:
        """The tokens before the first image: the template and any system prompt. An item's text is never shared."""
        prefixes = {tuple(takewhile(self.image_token_id.__ne__, prompt.ids[:-1])) for prompt in prompts}
        return prefixes.pop() if len(prefixes) == 1 and self._images_come_first else ()

    @cached_property
    def _images_come_first(self) -> bool:
        before, _, _ = self.markup(1, "The question", None).partition("The question")
        return str(self.processor.image_token) in before

    def _features(self, prompts: Sequence[Prompt]) -> Tensor:
        features = (prompt.visual.features for prompt in prompts)
        return torch.cat(
            [tensor.to(self.runtime.device, self.runtime.dtype) for tensor in features if tensor is not None]
        )

    def _on_device(self, tensors: list[Tensor]) -> Tensor:
        joined = self.runtime.send(torch.cat(tensors))
        return joined.to(self.runtime.dtype) if joined.is_floating_point() else joined
