"""Packing token sequences that share their beginnings into one row, for tree attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class TokenTree:
    tokens: Tensor
    depths: Tensor
    """Each token's depth in the tree, from 0."""
    ancestors: Tensor
    """See `PromptBatch`."""
    ends: Tensor
    """Where each sequence's last token is."""


def pack(sequences: Sequence[tuple[int, ...]]) -> TokenTree:
    nodes: dict[tuple[int, int], int] = {}
    """Node indexes, keyed by (parent, token). A parent comes before its children."""
    ends = []
    for sequence in sequences:
        node = -1
        for token in sequence:
            node = nodes.setdefault((node, token), len(nodes))
        ends.append(node)
    ancestors = torch.eye(len(nodes), dtype=torch.bool)
    rows = ancestors.numpy()
    for (parent, _), node in nodes.items():
        if parent >= 0:
            rows[node] |= rows[parent]
    return TokenTree(torch.tensor([token for _, token in nodes]), ancestors.sum(1) - 1, ancestors, torch.tensor(ends))
