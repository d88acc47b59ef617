"""A loaded family's logits along given answers, through the same prefill and steps as a real run."""

import io

import torch

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.kv_cache import SlotCache
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.media.images import read_picture
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.registry import registry


def load(model, precision, device="cpu"):
    checkpoint = ModelChoice(model).find()
    family = registry.family_for(checkpoint, CaptionFamily)(checkpoint, "low")
    family.load(Hardware(device).runtime(precision))
    return family


def visuals_of(family, photos):
    visuals = [
        family.process_images([read_picture(io.BytesIO(path.read_bytes()), family.useful_side).image])
        for path in photos
    ]
    for visual in visuals:
        family.encode([visual])
    return visuals


def log_probabilities(family, visuals, text, length, forced=None):
    """(images, length, vocabulary), following `forced` tokens or else its own greedy ones."""
    prefilled = family.prefill([family.prompt(visual, text, None) for visual in visuals])
    cache, positions = SlotCache(family.runtime.backend), torch.tensor(prefilled.next_positions)
    cache.admit(prefilled.states, len(visuals), int(positions.max()) + length)
    steps = [prefilled.logits.log_softmax(-1)]
    for index in range(length - 1):
        cache.advance()
        tokens = steps[-1].argmax(-1) if forced is None else forced[:, index]
        steps.append(family.step(tokens, positions + index, cache).log_softmax(-1))
    return torch.stack(steps, dim=1)


def divergences(exact, other, stop_tokens):
    """KL at each position up to and including an answer's stop token."""
    stops = torch.isin(exact.argmax(-1), torch.tensor(sorted(stop_tokens))).long()
    return torch.stack([(p.exp() * (p - q)).sum(-1) for p, q in zip(exact, other, strict=True)])[
        stops.cumsum(1) - stops == 0
    ]
