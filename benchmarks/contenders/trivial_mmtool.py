"""The caption command with a model that answers at once, so that only mmtool's own work is timed."""

import json
import sys
import time

import torch

from mmtool.core import CaptionFamily, Prompt, Visual, caption, register_family


class Trivial(CaptionFamily):
    useful_side = 8
    stop_tokens = frozenset([0])

    @classmethod
    def accepts(cls, config):
        return config.get("model_type") == "trivial"

    def load(self, runtime):
        pass

    def process_images(self, images):
        return Visual()

    def tokenize(self, text):
        return []

    def detokenize(self, tokens):
        return "A picture."

    def prompt(self, visual, text, system):
        return Prompt([], visual)

    def generate(self, prompts, choose):
        choose(torch.zeros(len(prompts), 1))


job, first = json.loads(sys.argv[1]), []
register_family("trivial", Trivial)
summary = caption(
    job["sources"],
    job["output"],
    model=job["model"],
    prompt=job.get("prompt", "Describe."),
    batch_size=64,
    on_row=lambda _: first or first.append(time.time()),
)
print(json.dumps({"first": first and first[0] - job["now"], "processed": summary.processed}))
