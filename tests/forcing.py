"""A tuned family's logits along given tokens, through the same prefill and steps as a real run."""

from functools import partial

import torch
from PIL import Image

from mmtool.core import CaptionFamily
from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.quantized_cache import slot_cache
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.registry import registry


def loaded_family(model, precision):
    checkpoint = ModelChoice(model).find()
    family = registry.family_for(checkpoint, CaptionFamily)(checkpoint, "low")
    family.load(Hardware("cpu").runtime(precision))
    return family


@torch.inference_mode()
def forced_logits(family, path, tokens, stored_as=None):
    """(rows, steps) tokens after a prompt about one image -> (rows, 1 + steps, vocabulary)."""
    visual = family.process_images([Image.open(path).convert("RGB")])
    family.encode([visual])
    prompt, cache = family.prompt(visual, "What is this?", None), slot_cache(family.runtime.backend, stored_as)
    prefilled = family.prefill([prompt] * len(tokens))
    cache.turn_by(lambda: family.rotary(prefilled.positions))
    cache.admit(prefilled.states, len(tokens), len(prompt.ids) + tokens.shape[1])
    logits = [prefilled.logits]
    for step, column in enumerate(tokens.T):
        cache.advance()
        positions = torch.tensor(prefilled.next_positions) + step
        cache.turn_by(partial(family.rotary, positions[:, None]))
        logits.append(family.step(column, positions, cache))
    return torch.stack(logits, dim=1).float()
