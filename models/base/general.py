"""Any image-text-to-text checkpoint that transformers knows, through its own processor and `generate`."""

import copy
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mmtool.core.compute.hardware import overflows_float16
from mmtool.core.compute.memory import DeviceShare, WeightBytes
from mmtool.core.compute.runtime import Runtime
from mmtool.core.compute.split import plan_split
from mmtool.core.errors import MmtoolError, UsageError, describe, missing_extra, require
from mmtool.core.loading.chat_template import ChatTemplate, awaited_marker, user_turn
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.pretrained import empty_model, load_config, load_model, load_part, plain_config
from mmtool.core.loading.quantization import quantization_of
from mmtool.core.loading.text_codec import BREAK, TextCodec
from mmtool.core.loading.weights import StoredWeights
from mmtool.core.media.video import Video
from mmtool.core.registry.caption_family import Choose, TransformersFamily
from mmtool.core.registry.inputs import Prompt, Visual
from mmtool.core.registry.modalities import Processor
from mmtool.core.storage import fs
from mmtool.models.base.footprint import text_sizes, vision_bytes, weight_bytes
from mmtool.models.base.image_size import ImageSize


def _process_videos(family: "General", videos: Sequence[Video]) -> Visual:
    if family.takes_timed_video and all(map(is_timed, videos)):
        return family.process_videos(videos)
    return family.process_images([frame for video in videos for frame in video.frames])


class General(TransformersFamily):
    """If the model's video processor made a visual, its layout holds the number of videos under `videos`."""

    priority: ClassVar[int] = 0
    processors: ClassVar[Mapping[str, Processor]] = {"video": _process_videos}
    splits_by_layers: ClassVar[bool] = True
    plain_tokens: ClassVar[str] = "(?!)"
    """See `TextCodec`."""
    escape_mark: ClassVar[str] = "\u200b"
    """The processor does the tokenizing here, so a control token in a prompt is broken by a zero-width space."""
    nests_images: ClassVar[bool] = True
    """Whether the processor takes a list of images for each prompt, and not one list for all."""
    maps_views: ClassVar[bool] = False
    """Whether the back end decides if the vision tower runs views as one batch or in parallel."""

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as model_types

        return config.get("model_type") in model_types or "AutoModelForImageTextToText" in config.get("auto_map", {})

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        super().__init__(checkpoint, detail)
        if _needs_timm(checkpoint.config) and not find_spec("timm"):
            raise MmtoolError(missing_extra(f"The vision tower of {checkpoint.name}", "timm"))
        self.config = plain_config(checkpoint)  # an engine may run weights that `load` refuses
        self.text_config = self.config.get_text_config(decoder=True)
        self.context = getattr(self.text_config, "max_position_embeddings", None)
        self.text_sizes = text_sizes(self.text_config)
        self.processor = self.load_processor()
        self.tokenizer = self.processor.tokenizer
        self.codec = TextCodec(self.tokenizer, self.plain_tokens)
        mean = getattr(self.processor.image_processor, "image_mean", None)
        if isinstance(mean, list | tuple):
            self.mean_colour = tuple(int(255 * channel) for channel in mean)
        self.template = ChatTemplate(self.processor) if getattr(self.processor, "chat_template", None) else None
        if not getattr(self.processor, "image_token", None) and not self.template:
            self.input_limit = 1
        has_video_processor = getattr(self.processor, "video_processor", None) is not None
        self.takes_timed_video = bool(has_video_processor and self.template and self.template.takes_video)
        self.image_size = self.size_for_detail()
        self._think, self._opening = False, ""
        self._processor_lock = threading.RLock()

    def size_for_detail(self) -> ImageSize:
        return ImageSize.for_detail(self.processor.image_processor, self.detail)

    @property
    def image_options(self) -> Mapping[str, Any]:
        return self.image_size.options

    def limit_pixels(self, max_pixels: int) -> bool:
        capped = self.image_size.capped(self.processor.image_processor, max_pixels)
        self.image_size = capped or self.image_size
        return capped is not None

    def enable_thinking(self, *, always: bool) -> bool:
        if self.template is None:
            return False
        self._think = True
        is_opened = bool(awaited_marker(self.markup(1, "", None)))
        if always and not is_opened and self.template.has_thinking_switch and self.template.reasoning_marker:
            self._opening = f"{self.template.reasoning_marker}\n"
        return is_opened or self.template.has_thinking_switch

    def load_processor(self) -> Any:
        from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer, TrOCRProcessor

        if hasattr(processor := load_part(AutoProcessor, self.checkpoint), "image_processor"):
            return processor
        # ViT-GPT2 and its kin have the two parts, and nothing that joins them.
        return TrOCRProcessor(*(load_part(part, self.checkpoint) for part in (AutoImageProcessor, AutoTokenizer)))

    def network_config(self) -> Any:
        return self._config_to_build()

    def _config_to_build(self) -> Any:
        config = copy.deepcopy(self.config)
        if not self.needs_tower:  # with no layers to fill, the tower's weights are never read
            tower = config.vision_config
            setattr(tower, "depth" if hasattr(tower, "depth") else "num_hidden_layers", 0)
        return config

    def weight_bytes(self, runtime: Runtime) -> WeightBytes:
        load_config(self.checkpoint)  # it refuses those before they are fetched
        if shares := self.device_shares(runtime):
            return WeightBytes(*[max(share.weights for share in shares)] * 2)
        is_derived = bool(self.checkpoint.adapter or quantization_of(self.checkpoint))
        network = self._empty_network(runtime)
        return weight_bytes(network, self.config, runtime, packs=self.offers_int8, is_derived=is_derived)

    def device_shares(self, runtime: Runtime) -> list[DeviceShare]:
        is_split = len(runtime.devices) > 1
        return plan_split(self._empty_network(runtime), runtime.devices, runtime.dtype.itemsize) if is_split else []

    def _empty_network(self, runtime: Runtime) -> Any:
        from transformers import AutoModelForImageTextToText

        return empty_model(AutoModelForImageTextToText, self.checkpoint, self._config_to_build(), runtime.dtype)

    def working_bytes(self, processed: Visual, runtime: Runtime) -> int:
        pixels = processed.pixels.get("pixel_values")
        if pixels is None and processed.pixels.get("images"):
            inputs = self._inputs([self.prompt(processed, "", None)])
            pixels = inputs.get("pixel_values", inputs.get("pixel_values_videos"))
        workers = self.lanes(runtime) if self.maps_views else None
        return vision_bytes(getattr(self.config, "vision_config", None), pixels, runtime, workers)

    def lanes(self, runtime: Runtime) -> int:
        return runtime.backend.vision_workers if self.maps_views else 1

    def load(self, runtime: Runtime) -> None:
        from transformers import AutoModelForImageTextToText

        require(
            runtime.precision != "float16" or not overflows_float16(self.checkpoint.config),
            "The output was begun in float16, in which this model overflows. Start again with --overwrite.",
        )
        config, read_as = self.network_config(), self._read_as(runtime)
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

    def _read_as(self, runtime: Runtime) -> Runtime:
        """Weights that will be packed stay mapped in their stored type until then.

        Dequantized or merged weights would be rounded to the stored type, which is acceptable only in int8.
        """
        if not (self.offers_int8 and runtime.packs):
            return runtime
        weights = StoredWeights(self.checkpoint)
        if (weights.is_quantized or self.checkpoint.adapter) and not runtime.saves_memory:
            return runtime
        return replace(runtime, precision=weights.precision or str(runtime.dtype).removeprefix("torch."))

    def adopt(self, model: Any, runtime: Runtime) -> None:
        from transformers import GenerationConfig

        self.model, self.runtime = model, runtime
        if fs.exists(self.checkpoint.small_files() / "generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(self.checkpoint.small_files())
        defaults, tokenizer = model.generation_config, self.tokenizer
        eos_ids = (ids for ids in (defaults.eos_token_id, tokenizer.eos_token_id) if ids is not None)
        self.stop_tokens = frozenset(token for ids in eos_ids for token in ([ids] if isinstance(ids, int) else ids))
        self.repetition_penalty = defaults.repetition_penalty or 1.0
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token

    def tokenize(self, text: str) -> list[int]:
        return self.codec.encode(self.codec.escape(text, BREAK))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.codec.decode(list(tokens))

    def process_images(self, images: Sequence[Image.Image]) -> Visual:
        return Visual({"images": [self.image_size.fitted(image) for image in images]})

    def process_videos(self, videos: Sequence[Video]) -> Visual:
        frames = [frame for video in videos for frame in video.frames]
        return Visual({"images": frames, "videos": videos}, {"videos": len(videos)})

    def prompt(self, visual: Visual, text: str, system: str | None) -> Prompt:
        videos = visual.layout.get("videos")
        count, kind = (videos, "video") if videos else (len(visual.pixels.get("images", [])), "image")
        marked_up = self.markup(count, text, system, kind)
        prompt = Prompt([], visual, marked_up, awaited_marker(marked_up) if self.template else "")
        prompt.ids = self._inputs([prompt]).get("input_ids", torch.empty(1, 0))[0].tolist()
        return prompt

    def markup(self, images: int, text: str, system: str | None, kind: str = "image") -> str:
        """The whole prompt, with one placeholder for each image, or for each video if that is the `kind`."""
        text, system = (self.codec.escape(part or "", self.escape_mark) for part in (text, system))
        if self.template is None:
            return self._bare_placeholder * images + "\n".join(filter(None, [system, text]))
        turns = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
        try:
            marked_up = self.template.render(
                [*turns, user_turn(text, kind, images)], for_answer=True, think=self._think
            )
        except Exception as error:
            raise UsageError(f"The model's chat template refuses this prompt: {describe(error)}") from error
        if system.strip() not in marked_up:
            raise UsageError(
                "This model's chat template drops a system prompt. Put that text in -p instead of --system."
            )
        return marked_up + self._opening

    @cached_property
    def _bare_placeholder(self) -> str:
        """The image placeholder for a prompt without a template. Empty if the processor adds it, as BLIP-2's does."""
        placeholder = str(getattr(self.processor, "image_token", None) or "")
        if not placeholder or not callable(self.processor):
            return placeholder
        with self._processor_lock, suppress(ValueError):  # a processor that needs the placeholder may raise
            ids = self.processor(text=["a"], images=[[Image.new("RGB", (64, 64))]])["input_ids"][0]
            if self.tokenizer.convert_tokens_to_ids(placeholder) in ids:
                return ""
        return placeholder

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
        """The processor's output for the prompts, which must be all about images or all about videos."""
        texts, options = [prompt.text for prompt in prompts], dict[str, Any](return_tensors="pt")
        if videos := [video for prompt in prompts for video in prompt.visual.pixels.get("videos", ())]:
            options |= video_arguments(self.processor, videos, self.image_size)
        elif images := [prompt.visual.pixels["images"] for prompt in prompts if prompt.visual.pixels]:
            options |= {"images": images if self.nests_images else list(chain(*images)), **self.image_size.options}
        if not self.lacks_start_token(texts[0]):
            options["add_special_tokens"] = False
        if len(prompts) > 1:  # an encoder counts its positions from the left
            options |= {"padding": True, "padding_side": "right" if self.config.is_encoder_decoder else "left"}
        with self._processor_lock:
            return self.processor(text=texts if any(texts) else None, **options)


def _needs_timm(config: Mapping[str, Any]) -> bool:
    return (
        config.get("model_type") == "gemma3n" or (config.get("vision_config") or {}).get("model_type") == "timm_wrapper"
    )


def is_timed(video: Video) -> bool:
    """Whether the video has timestamps and several frames. A single frame is treated as an image."""
    return video.times is not None and len(video.frames) > 1


def video_arguments(processor: Any, videos: Sequence[Video], size: ImageSize) -> dict[str, Any]:
    """The processor's arguments for frames that are already sampled. It mutates the metadata, so that is built anew."""
    return {
        "videos": [_stacked(video) for video in videos],
        "video_metadata": [_metadata(video) for video in videos],
        "do_sample_frames": False,
        **size.video_options(processor.video_processor, max(len(video.frames) for video in videos)),
    }


def _stacked(video: Video) -> Any:
    """The frames as one array, all at the first frame's size, since a recording can change its size midway."""
    return np.stack([np.asarray(frame.convert("RGB").resize(video.frames[0].size)) for frame in video.frames])


def _metadata(video: Video) -> Any:
    """transformers assumes a constant frame rate, so each frame's index is computed from its timestamp at that rate."""
    from transformers.video_utils import VideoMetadata

    numbers = [round(time * video.rate) for time in video.times or ()]
    total, (width, height) = numbers[-1] + 1, video.frames[0].size
    return VideoMetadata(total, video.rate, width, height, total / video.rate, frames_indices=numbers)
