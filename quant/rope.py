"""Undoing and redoing the rotary position embedding (RoPE), in whichever way a model lays it out."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

NONE, UNKNOWN = "none", "unknown"
"""RoPE names for a tensor that is not rotated, and for one that is rotated in an unrecognised way."""
_TOLERANCE = 0.03


@dataclass(frozen=True)
class Rope:
    pairing: str
    """Which channels are rotated as a pair: one from each of the rotated part's `halves`, or `neighbours`."""
    table: str
    """How the model's cosines list each frequency: in both `halves`, as two `neighbours`, or `once`."""

    @classmethod
    def named(cls, name: str) -> "Rope | None":
        return None if name in (NONE, UNKNOWN) else cls(*name.split("/"))

    def angles(self, embeddings: Any) -> Tensor:
        """(rows, 1, positions, turning channels): the cosines, then the sines. They are cached, and so in float16."""
        parts = (embeddings.real, embeddings.imag) if isinstance(embeddings, Tensor) else embeddings
        width = parts[0].shape[-1]
        once = {"halves": slice(width // 2), "neighbours": slice(None, None, 2), "once": slice(None)}[self.table]
        return torch.cat([part[..., once] for part in parts], dim=-1).half().unsqueeze(-3)

    def turned(self, states: Tensor, angles: Tensor, *, back: bool = False) -> Tensor:
        """Apply RoPE, or with `back` its exact inverse, even where the model scales its angles, as YaRN does."""
        width, (cos, sin) = angles.shape[-1], angles.float().chunk(2, dim=-1)
        if back:
            square = (cos * cos + sin * sin).clamp_(min=1e-12)
            cos, sin = cos / square, -sin / square
        if self.pairing == "halves":
            first, second = states[..., : width // 2], states[..., width // 2 : width]
            return torch.cat([first * cos - second * sin, second * cos + first * sin, states[..., width:]], dim=-1)
        first, second = states[..., :width:2], states[..., 1:width:2]
        pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=-1)
        return torch.cat([pairs.flatten(-2), states[..., width:]], dim=-1)


def at_rest(embeddings: Any) -> Any:
    """Position embeddings for the identity rotation."""
    if isinstance(embeddings, Tensor):
        return torch.ones_like(embeddings)
    return torch.ones_like(embeddings[0]), torch.zeros_like(embeddings[1])


def rope_between(still: Tensor, turned: Tensor, embeddings: Any) -> str:
    """Name the RoPE layout by comparing what a layer cached with `at_rest(embeddings)` and with `embeddings`."""
    still, turned = still.float(), turned.float()
    if torch.equal(still, turned):
        return NONE
    errors = {UNKNOWN: _TOLERANCE * float((turned - still).norm()) + 0.01 * float(turned.norm())}
    for pairing, table in product(("halves", "neighbours"), ("halves", "neighbours", "once")):
        rope = Rope(pairing, table)
        angles = rope.angles(embeddings)
        if angles.ndim == 4 and angles.shape[-2] == still.shape[-2] and angles.shape[-1] <= still.shape[-1]:
            errors[f"{pairing}/{table}"] = float((rope.turned(still, angles) - turned).norm())
    return min(errors, key=errors.__getitem__)
