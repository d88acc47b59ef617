"""An outside tuned family, written against the public API alone. It spells out its image's colour.

It can do that only through the engine's KV cache: the prefill stores the spelling there, and each step attends to the
position that it needs. So a wrong row, position or mask in the cache gives a wrong caption.
"""

from typing import ClassVar

import torch
from torch.nn.functional import one_hot, scaled_dot_product_attention

from mmtool.core import KVCache, Prefilled, Prompt, Runtime, TextSizes, TunedFamily, Visual, WeightBytes

END, WIDTH = 256, 257


def describe_video(family, videos):
    return Visual(layout={"text": f"{len(videos[0].frames)} frames of {videos[0].width} x {videos[0].height}"})


class Echo(TunedFamily):
    presets: ClassVar = {"echo": {"model_type": "echo"}}
    processors: ClassVar = {"video": describe_video}
    stop_tokens = frozenset([END])
    context = WIDTH
    useful_side = 8
    text_sizes = TextSizes(width=WIDTH, layers=1, vocabulary=WIDTH, cached=2 * WIDTH)

    @classmethod
    def accepts(cls, config):
        return config.get("model_type") == "echo"

    def weight_bytes(self, runtime: Runtime):
        return WeightBytes(resident=WIDTH * WIDTH * runtime.dtype.itemsize)

    def load(self, runtime: Runtime):
        self.runtime, self.head = runtime, runtime.linear(runtime.send(50 * torch.eye(WIDTH)))

    def process_images(self, images):
        return Visual(layout={"text": " ".join("#" + bytes(image.getpixel((0, 0))).hex() for image in images)})

    def tokenize(self, text):
        return list(text.encode())

    def detokenize(self, tokens):
        return bytes(tokens).decode()

    def prompt(self, visual, text, system):
        return Prompt([*self.tokenize(visual.layout.get("text", "")), END, *self.tokenize(text)], visual)

    def prefill(self, prompts):
        ids = torch.tensor([prompt.ids for prompt in prompts])
        keys, values = self.heads(torch.arange(ids.shape[1]).expand_as(ids)), self.heads(ids)
        return Prefilled(self.head(values[:, 0, 0]), [(keys, values)], [1] * len(prompts))

    def step(self, tokens, positions, cache: KVCache):
        nothing = torch.zeros_like(self.heads(tokens[:, None]))
        keys, values = cache.update(nothing, nothing, 0)
        query, mask = self.heads(positions[:, None]), cache.mask(self.runtime.dtype)
        return self.head(scaled_dot_product_attention(query, keys, values, mask, scale=100)[:, 0, 0])

    def heads(self, numbers):
        return self.runtime.send(one_hot(numbers, WIDTH)[:, None].to(self.runtime.dtype))
