"""What int8 is calibrated and proved on. It is fixed, so that no result depends on a user's other items."""

import io
from collections.abc import Sequence
from importlib.resources import files

import torch
from PIL import Image
from torch import Tensor

from mmtool.core.compute.backends.base import Backend
from mmtool.core.engine.kv_cache import SlotCache
from mmtool.core.flags.caption import DEFAULT_PROMPT
from mmtool.core.registry.caption_family import TunedFamily
from mmtool.core.registry.inputs import Prompt
from mmtool.core.storage import fs

CALIBRATION_PHOTO = "astronaut.png"
CALIBRATION_ANSWER = (
    ' Two children in red coats feed ducks beside a frozen pond. Behind them, a wooden sign reads "Park closes at 6",'
    " and an old man walks his dog past the bare trees.\n\nThe light is soft, so it is probably late afternoon."
)
PROOF_PHOTOS = ("coffee.png", "chelsea.png", "rocket.jpg")
_PROOF_PROMPTS = (DEFAULT_PROMPT, "Describe this image in detail.")
_PROOF_TOKENS = 32


def sample_photo(name: str) -> Image.Image:
    return Image.open(io.BytesIO(fs.read_bytes(str(files("mmtool.samples") / "photos" / name)))).convert("RGB")


def answer_logits(family: TunedFamily, backend: Backend, followed: Sequence[Tensor] | None) -> list[Tensor]:
    """The logits along each answer about the proof's photos: a greedy answer, or else that of `followed`."""
    logits: list[Tensor] = []
    for name in PROOF_PHOTOS:
        family.encode([visual := family.process_images([sample_photo(name)])])
        for prompt in (family.prompt(visual, text, None) for text in _PROOF_PROMPTS):
            answer = followed[len(logits)].argmax(-1).tolist() if followed else None
            if answer and family.attends_to_trees:  # one pass, where each step would read all the weights again
                branches = [tuple(answer[:length]) for length in range(len(answer))]
                logits.append(torch.cat(list(family.continuations([prompt], branches))))
            else:
                logits.append(_by_steps(family, backend, prompt, answer))
    return logits


def _by_steps(family: TunedFamily, backend: Backend, prompt: Prompt, answer: list[int] | None) -> Tensor:
    prefilled, cache = family.prefill([prompt]), SlotCache(backend)
    cache.admit(prefilled.states, 1, len(prompt.ids) + _PROOF_TOKENS)
    logits = [prefilled.logits]
    for index in range(len(answer) - 1 if answer else _PROOF_TOKENS - 1):
        token = answer[index] if answer else int(logits[-1].argmax())
        if token in family.stop_tokens:
            break
        cache.advance()
        logits.append(family.step(torch.tensor([token]), torch.tensor(prefilled.next_positions) + index, cache))
    return torch.cat(logits)
