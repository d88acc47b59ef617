"""Any image-text-to-text checkpoint that transformers knows, through its own processor and `generate`."""

import copy
import logging
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mmtool.core.compute.memory import WeightBytes
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import UsageError, describe
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.pretrained import empty_model, load_model, load_part, stored_precision
from mmtool.core.loading.text_codec import BREAK, TextCodec
from mmtool.core.registry.caption_family import Choose, TransformersFamily
from mmtool.core.registry.inputs import Prompt, Visual
from mmtool.core.storage import fs
from mmtool.models.base.footprint import text_sizes, vision_bytes, weight_bytes

log = logging.getLogger(__name__)

LOW_DETAIL_PIXELS = 512 * 512
"""The one view of a tower that has no size of its own."""
_TILING_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")


class General(TransformersFamily):
    priority: ClassVar[int] = 0
    escape_mark: ClassVar[str] = "\u200b"
    """The processor does the tokenizing here, so a control token in a prompt is broken by a zero-width space."""
    maps_views: ClassVar[bool] = False
    """Whether the back end decides how the tower takes its views: together, or side by side."""

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as known

        return config.get("model_type") in known or "AutoModelForImageTextToText" in config.get("auto_map", {})

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        from transformers import AutoConfig

        super().__init__(checkpoint, detail)
        self.config = load_part(AutoConfig, checkpoint)
        self.text_config = self.config.get_text_config(decoder=True)
        self.context = getattr(self.text_config, "max_position_embeddings", None)
        self.text_sizes = text_sizes(self.text_config)
        self.processor = self.load_processor()
        self.tokenizer = self.processor.tokenizer
        self.codec = TextCodec(self.tokenizer)
        mean = getattr(self.processor.image_processor, "image_mean", None)
        if isinstance(mean, list | tuple):
            self.mean_colour = tuple(int(255 * channel) for channel in mean)
        if not getattr(self.processor, "image_token", None) and not getattr(self.processor, "chat_template", None):
            self.input_limit = 1
        self.image_options = _one_view(self.processor.image_processor) if detail == "low" else {}
        self._processor_lock = threading.Lock()

    def load_processor(self) -> Any:
        from transformers import AutoProcessor

        return load_part(AutoProcessor, self.checkpoint)

    def network_config(self) -> Any:
        return self._config_to_build()

    def _config_to_build(self) -> Any:
        config = copy.deepcopy(self.config)
        if not self.needs_tower:  # with no layers to fill, the tower's weights are never read
            tower = config.vision_config
            setattr(tower, "depth" if hasattr(tower, "depth") else "num_hidden_layers", 0)
        return config

    def weight_bytes(self, runtime: Runtime) -> WeightBytes:
        from transformers import AutoModelForImageTextToText

        network = empty_model(AutoModelForImageTextToText, self.checkpoint, self._config_to_build(), runtime.dtype)
        return weight_bytes(network, self.config, runtime, packs=self.offers_int8)

    def working_bytes(self, processed: Visual, runtime: Runtime) -> int:
        pixels = processed.pixels.get("pixel_values")
        if pixels is None and (images := processed.pixels.get("images")):
            with self._processor_lock:
                pixels = self.processor.image_processor(images, return_tensors="pt", **self.image_options).get(
                    "pixel_values"
                )
        workers = self.lanes(runtime) if self.maps_views else None
        return vision_bytes(getattr(self.config, "vision_config", None), pixels, runtime, workers)

    def lanes(self, runtime: Runtime) -> int:
        return runtime.backend.vision_workers if self.maps_views else 1

    def load(self, runtime: Runtime) -> None:
        from transformers import AutoModelForImageTextToText

        config, read_as = self.network_config(), runtime
        if self.offers_int8 and runtime.backend.packs(runtime.dtype):  # each weight is converted when it is packed
            read_as = replace(
                runtime, precision=stored_precision(self.checkpoint) or str(runtime.dtype).removeprefix("torch.")
            )
        model = load_model(AutoModelForImageTextToText, self.checkpoint, config, read_as)
        rounded = [name for name, buffer in model.named_buffers() if buffer.dtype == read_as.dtype != runtime.dtype]
        if rounded and read_as.dtype.itemsize < 4:  # constants, such as Gemma's embedding scale, that no file holds
            exact, stored = (
                empty_model(AutoModelForImageTextToText, self.checkpoint, config, runtime.dtype),
                model.state_dict(),
            )
            for name in rounded:
                owner, _, attribute = name.rpartition(".")
                setattr(
                    model.get_submodule(owner),
                    attribute,
                    (model if name in stored else exact).get_buffer(name).to(runtime.dtype),
                )
        self.adopt(model, runtime)

    def adopt(self, model: Any, runtime: Runtime) -> None:
        from transformers import GenerationConfig

        self.model, self.runtime = model, runtime
        if fs.exists(self.checkpoint.small_files() / "generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(self.checkpoint.small_files())
        defaults, tokenizer = model.generation_config, self.tokenizer
        stop: Any = next((ids for ids in (defaults.eos_token_id, tokenizer.eos_token_id) if ids is not None), [])
        self.stop_tokens = frozenset([stop] if isinstance(stop, int) else stop)
        self.repetition_penalty = defaults.repetition_penalty or 1.0
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token

    def tokenize(self, text: str) -> list[int]:
        return self.codec.encode(self.codec.escape(text, BREAK))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.codec.decode(list(tokens))

    def process_images(self, images: Sequence[Image.Image]) -> Visual:
        return Visual({"images": list(images)})

    def prompt(self, visual: Visual, text: str, system: str | None) -> Prompt:
        prompt = Prompt([], visual, self.markup(len(visual.pixels.get("images", [])), text, system))
        prompt.ids = self._inputs([prompt]).get("input_ids", torch.empty(1, 0))[0].tolist()
        return prompt

    def markup(self, images: int, text: str, system: str | None) -> str:
        """The whole prompt, with one placeholder for each image."""
        text, system = (self.codec.escape(part or "", self.escape_mark) for part in (text, system))
        if not getattr(self.processor, "chat_template", None):
            placeholder = str(getattr(self.processor, "image_token", None) or "")
            return placeholder * images + "\n".join(filter(None, [system, text]))
        turns = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
        turns += [{"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}]
        try:
            marked_up = str(self.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
        except Exception as error:
            raise UsageError(f"The model's chat template refuses this prompt: {describe(error)}") from error
        if system.strip() not in marked_up:
            raise UsageError(
                "This model's chat template drops a system prompt. Put that text in -p instead of --system."
            )
        return marked_up

    def lacks_start_token(self, marked_up: str) -> bool:
        start = self.tokenizer.bos_token
        return start is None or not marked_up.startswith(start)

    def generate(self, prompts: Sequence[Prompt], choose: Choose) -> None:
        self.drive_generate(self._inputs(prompts).to(self.runtime.device, self.runtime.dtype), choose)

    def answered_inputs(self, prompt: Prompt, answer: list[int]) -> dict[str, Any]:
        inputs = dict(self._inputs([prompt]).to(self.runtime.device, self.runtime.dtype))
        shape, is_suffix = inputs["input_ids"].shape, int(self.config.model_type == "paligemma")
        added = {"input_ids": answer, "attention_mask": [1] * len(answer), "token_type_ids": [is_suffix] * len(answer)}
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.shape == shape:
                inputs[name] = torch.cat([value, value.new_tensor([added.get(name, [0] * len(answer))])], dim=1)
        return inputs

    def drive_generate(self, inputs: Mapping[str, Any], choose: Choose) -> None:
        """Run `generate` with `choose` picking every token, so that sampling is the same on both paths."""
        from transformers import LogitsProcessorList, StoppingCriteriaList

        chosen: list[int | None] = []

        def force_choice(_: Tensor, scores: Tensor) -> Tensor:
            chosen[:] = choose(scores)
            index = torch.tensor([[token or 0] for token in chosen], device=scores.device)
            return torch.full_like(scores, -math.inf).scatter_(1, index, 0.0)

        def has_ended(ids: Tensor, *_: object, **__: object) -> Tensor:
            return torch.tensor([token is None for token in chosen], device=ids.device)

        self.model.generate(
            **inputs,
            do_sample=False,
            num_beams=1,
            eos_token_id=sorted(self.stop_tokens & set(self.tokenizer.added_tokens_decoder)) or None,
            repetition_penalty=1.0,
            max_new_tokens=1 << 20,
            cache_implementation=None,  # a static cache would be sized for the limit above
            logits_processor=LogitsProcessorList([force_choice]),
            stopping_criteria=StoppingCriteriaList([has_ended]),
        )

    def _inputs(self, prompts: Sequence[Prompt]) -> Any:
        texts = [prompt.text for prompt in prompts]
        images = [prompt.visual.pixels["images"] for prompt in prompts if prompt.visual.pixels]
        options = {"return_tensors": "pt", **(self.image_options if images else {})}
        if not self.lacks_start_token(texts[0]):
            options["add_special_tokens"] = False
        if len(prompts) > 1:
            options |= {"padding": True, "padding_side": "left"}
        with self._processor_lock:
            return self.processor(text=texts if any(texts) else None, images=images or None, **options)


def _one_view(image_processor: Any) -> dict[str, Any]:
    """The image processor's options for `--detail low`."""
    options: dict[str, Any] = {name: False for name in _TILING_SWITCHES if hasattr(image_processor, name)}
    if hasattr(image_processor, "merge_size") and image_processor.size.get("longest_edge"):  # these count pixels
        size = image_processor.size
        options["size"] = {edge: min(size[edge], LOW_DETAIL_PIXELS) for edge in ("shortest_edge", "longest_edge")}
    elif not options and any(hasattr(image_processor, name) for name in ("image_grid_pinpoints", "max_image_tiles")):
        log.warning("This model's tiling cannot be switched off, so --detail low is the same as high.")
    return options
