"""An outside family, written against the public API alone. It "captions" an image with its first pixel's colour.

The config may hold `seconds`, the time an image takes; `log`, a file that records each load and each image seen;
`hurry`, a file whose presence cancels `seconds`; `pids`, a file of the processes that loaded it; and `dies_on`, a
colour that kills the process. What follows "say " in a prompt is added to the caption.
"""

import os
import time

import torch

from mmtool.core import CaptionFamily, Prompt, Visual

END = 256


class Swatch(CaptionFamily):
    useful_side = 8
    stop_tokens = frozenset([END])

    @classmethod
    def accepts(cls, config):
        return config.get("model_type") == "swatch"

    def load(self, runtime):
        self.config = self.checkpoint.config
        self.record(str(os.getpid()), "pids")
        self.record("load")

    def process_images(self, images):
        return Visual(layout={"colours": " ".join("#" + bytes(image.getpixel((0, 0))).hex() for image in images)})

    def tokenize(self, text):
        return list(text.encode())

    def detokenize(self, tokens):
        return bytes(tokens).decode(errors="replace")

    def prompt(self, visual, text, system):
        return Prompt(self.tokenize(visual.layout.get("colours", "") + text), visual, text)

    def encode(self, visuals):
        for visual in visuals:
            self.record(visual.layout["colours"])
            if visual.layout["colours"] == self.config.get("dies_on"):
                os._exit(1)
            time.sleep(0 if os.path.exists(self.config.get("hurry", "")) else self.config.get("seconds", 0))

    def generate(self, prompts, choose):
        answers = [
            self.tokenize(prompt.visual.layout["colours"] + prompt.text.partition("say ")[2]) for prompt in prompts
        ]
        for step in range(max(map(len, answers)) + 1):
            wanted = torch.tensor([answer[step] if step < len(answer) else END for answer in answers])
            if all(token is None for token in choose(torch.nn.functional.one_hot(wanted, END + 1) * 50.0)):
                return

    def record(self, line, where="log"):
        if where in self.config:
            with open(self.config[where], "a") as log:
                log.write(line + "\n")
