"""Held-out samples joined into one sequence, to score a cache past the length that it was calibrated at."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmtool.quant.streaming.replay import Batch

LEAST_LENGTH = 3072
_BY_POSITION = ("input_ids", "inputs_embeds", "per_layer_inputs", "visual_pos_masks")
"""The decoder's arguments that are (rows, positions, ...)."""


def joined_length(calibrated: int, context: int | None) -> int:
    return min(max(2 * calibrated, LEAST_LENGTH), context or 1 << 30)


def joined_ids(samples: Sequence[list[int]], length: int, start: list[int]) -> tuple[list[int], list[int]]:
    """The joined tokens, and each token's sample index. Only the first sample keeps the `start` tokens."""
    ids: list[int] = []
    owners: list[int] = []
    for number, sample_ids in enumerate(samples):
        sample_ids = sample_ids[len(start) :] if ids and sample_ids[: len(start)] == start else sample_ids
        ids, owners = ids + sample_ids, owners + [number] * len(sample_ids)
        if len(ids) >= length:
            break
    return ids[:length], owners[:length]


def joined_batch(batches: Sequence[Batch]) -> Batch | None:
    """Join single-row batches that hold images. None if the model builds its mask before the decoder, like Gemma 3."""
    try:
        call = {name: _joined(name, [batch.call[name] for batch in batches]) for name in batches[0].call}
    except (KeyError, ValueError):
        return None
    owners = [
        n if position >= batch.first_scored else -1
        for n, batch in enumerate(batches)
        for position in range(len(batch.ids[0]))
    ]
    return Batch(call, [[token for batch in batches for token in batch.ids[0]]], 0, owners)


def _joined(name: str, values: list[Any]) -> Any:
    first = values[0]
    if first is None or isinstance(first, bool | int | str):
        return first
    if name in _BY_POSITION or (name == "attention_mask" and isinstance(first, Tensor) and first.ndim == 2):
        return torch.cat(values, dim=1)
    if name == "position_ids":
        for index in range(1, len(values)):
            values[index] = values[index] + values[index - 1].amax() + 1
        return torch.cat(values, dim=-1)
    if name == "deepstack_visual_embeds":
        return [torch.cat(level) for level in zip(*values, strict=True)]
    raise ValueError(name)
