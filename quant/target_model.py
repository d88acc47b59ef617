"""The model under calibration, before any weight is read: a language model, or a captioning family's."""

import logging
from functools import cached_property

from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import MmtoolError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.pretrained import load_config, load_part
from mmtool.core.loading.text_codec import TextCodec
from mmtool.core.registry.caption_family import CaptionFamily, TransformersFamily, apply_max_pixels
from mmtool.core.registry.registry import registry
from mmtool.core.storage.names import printable
from mmtool.quant.chat import Chat
from mmtool.quant.streaming.model import StreamedModel, refusal

log = logging.getLogger(__name__)

_UNFIT = {
    "is_encoder_decoder": "it is an encoder-decoder model",
    "cross_attention_layers": "it caches images by cross attention",
}


class TargetModel:
    def __init__(self, checkpoint: Checkpoint, detail: str, max_pixels: int | None = None) -> None:
        self.checkpoint = checkpoint
        self.family = _family(checkpoint, detail)
        if self.family:
            apply_max_pixels(self.family, max_pixels)
        elif max_pixels:
            log.warning("--max-pixels changes nothing: this model takes no images.")
        self.config = self.family.config if self.family else load_config(checkpoint)
        self.text_config = self.config.get_text_config(decoder=True)
        for name, reason in _UNFIT.items():
            if getattr(self.config, name, None) or getattr(self.text_config, name, None):
                raise refusal(checkpoint, reason)
        if not hasattr(self.text_config, "num_attention_heads"):
            raise refusal(checkpoint, "it has no attention, and so no KV cache")
        self.context: int | None = getattr(self.text_config, "max_position_embeddings", None)
        self.vocabulary: int = self.text_config.vocab_size
        self.latent_size: int | None = getattr(self.text_config, "kv_lora_rank", None)
        self.layer_types: list[str] = getattr(self.text_config, "layer_types", None) or []

    @property
    def head_size(self) -> int:
        config = self.text_config.per_layer_config[0]
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    @property
    def shared_layers(self) -> dict[int, int]:
        """Maps each layer that reuses keys and values to their source: the last layer of its type that stores them."""
        modes = list(enumerate(getattr(self.text_config, "kv_sharing_modes", None) or ()))
        sources = {self.layer_types[layer]: layer for layer, mode in modes if mode == "store"}
        return {layer: sources[self.layer_types[layer]] for layer, mode in modes if mode == "reuse"}

    @cached_property
    def codec(self) -> TextCodec:
        """Token ids need no tokenizer, so it is loaded only for text."""
        from transformers import AutoTokenizer

        return TextCodec(self.family.tokenizer if self.family else load_part(AutoTokenizer, self.checkpoint))

    @cached_property
    def start_tokens(self) -> list[int]:
        marked, bare = (self.codec.encode("a", add_special_tokens=special) for special in (True, False))
        return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    def tokenize(self, text: str) -> list[int]:
        return self.codec.encode(self.codec.escape(printable(text)))

    def chat(self, chat: Chat) -> list[int]:
        chat = chat.escaped(self.codec.escape)
        if self.family and getattr(self.family.processor, "chat_template", None):
            return self.codec.encode(chat.rendered(self.family.processor))
        if self.codec.tokenizer.chat_template:
            return self.codec.encode(chat.rendered(self.codec.tokenizer))
        return self.start_tokens + self.codec.encode(chat.as_text())

    def open(self, runtime: Runtime) -> StreamedModel:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        if self.family is None:
            return StreamedModel(AutoModelForCausalLM, self.checkpoint, self.config, runtime)
        streamed = StreamedModel(AutoModelForImageTextToText, self.checkpoint, self.family.network_config(), runtime)
        self.family.adopt(streamed.model, runtime)
        return streamed


def _family(checkpoint: Checkpoint, detail: str) -> TransformersFamily | None:
    config = checkpoint.config
    for family in registry.families(CaptionFamily).values():  # type: ignore[type-abstract]
        if family.accepts(config):
            if not issubclass(family, TransformersFamily):
                raise refusal(checkpoint, "its family does not offer its layers")
            return family(checkpoint, detail)
    if "model_type" not in config:
        raise MmtoolError(f"{checkpoint.name} is not a language model, so it has no KV cache.")
    return None
