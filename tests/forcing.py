"""A tuned family's logits along given tokens, through the same prefill and steps as a real run."""

import torch
from PIL import Image

from mmtool.core import CaptionFamily
from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.kv_cache import SlotCache
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.registry import registry


def loaded_family(model, precision):
    checkpoint = ModelChoice(model).find()
    family = registry.family_for(checkpoint, CaptionFamily)(checkpoint, "low")
    family.load(Hardware("cpu").runtime(precision))
    return family


@torch.inference_mode()
def forced_logits(family, path, tokens):
    """(rows, steps) tokens after a prompt about one image -> (rows, 1 + steps, vocabulary)."""
    visual = family.process_images([Image.open(path).convert("RGB")])
    family.encode([visual])
    prompt, cache = family.prompt(visual, "What is this?", None), SlotCache(family.runtime.backend)
    prefilled = family.prefill([prompt] * len(tokens))
    cache.admit(prefilled.states, len(tokens), len(prompt.ids) + tokens.shape[1])
    logits = [prefilled.logits]
    for step, column in enumerate(tokens.T):
        cache.advance()
        logits.append(family.step(column, torch.tensor(prefilled.next_positions) + step, cache))
    return torch.stack(logits, dim=1).float()
