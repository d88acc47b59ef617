"""Scoring choices by teacher forcing, in place of generating."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmtool.core.compute.runtime import Runtime
from mmtool.core.engine.kv_cache import SlotCache
from mmtool.core.engine.spellings import Edges, SpellingTrie, Tokens
from mmtool.core.registry.caption_family import CaptionFamily, Choose, TunedFamily, fallback_reason
from mmtool.core.registry.inputs import Prompt


class Scorer:
    def __init__(self, family: CaptionFamily, runtime: Runtime, trie: SpellingTrie) -> None:
        self._family, self._runtime, self._trie = family, runtime, trie
        branches = list(trie.branches)
        self._longest = [*(branch for branch, after in pairwise(branches) if after[:-1] != branch), branches[-1]]
        """The branches that are not a prefix of another. Feeding these visits every branch."""

    @torch.inference_mode()
    def score(self, prompts: Sequence[Prompt], batch: int) -> list[NDArray[np.float64]]:
        """Each choice's log-probability, for each prompt about one encoded visual."""
        family = self._family
        if isinstance(family, TunedFamily) and family.attends_to_trees:
            prompt_edges = self._by_tree_attention(family, prompts)
        else:
            prompt_edges = [self._by_forcing(prompt, batch) for prompt in prompts]
        return [self._trie.logprobs(edges) for edges in prompt_edges]

    def _by_tree_attention(self, family: TunedFamily, prompts: Sequence[Prompt]) -> list[Edges]:
        branches = list(self._trie.branches)
        edges: list[list[float]] = []
        for logits in family.continuations(prompts, branches):
            edges += self._following(logits, [branches[(len(edges) + n) % len(branches)] for n in range(len(logits))])
        return [dict(zip(branches, edges[at:], strict=False)) for at in range(0, len(edges), len(branches))]

    def _by_forcing(self, prompt: Prompt, batch: int) -> Edges:
        """Teacher forcing with one row for each of the longest branches, fed token by token."""
        edges: dict[Tokens, Sequence[float]] = {}
        for start in range(0, len(self._longest), batch):
            forced = self._longest[start : start + batch]
            choose = self._forcing(forced, edges)
            if isinstance(self._family, TunedFamily) and not fallback_reason(self._family):
                self._step_through(self._family, prompt, forced, choose)
            else:
                self._family.generate([prompt] * len(forced), choose)
        # A branch may be missing, because a family can end an answer by its own stopping rule.
        return {branch: edges.get(branch, [-np.inf] * len(tokens)) for branch, tokens in self._trie.branches.items()}

    def _forcing(self, forced: list[Tokens], edges: dict[Tokens, Sequence[float]]) -> Choose:
        depths = iter(range(1 << 30))

        def choose(logits: Tensor) -> list[int | None]:
            depth = next(depths)
            rows = {branch[:depth]: row for row, branch in enumerate(forced) if depth <= len(branch)}
            if rows:
                edges.update(zip(rows, self._following(logits[list(rows.values())], list(rows)), strict=True))
            return [branch[depth] if depth < len(branch) else None for branch in forced]

        return choose

    def _step_through(self, family: TunedFamily, prompt: Prompt, forced: list[Tokens], choose: Choose) -> None:
        """Prefill once, copy the cache to every row, and decode the forced tokens."""
        rows, prefilled, cache = len(forced), family.prefill([prompt]), SlotCache(self._runtime.backend)
        states = [(keys.expand(rows, -1, -1, -1), values.expand(rows, -1, -1, -1)) for keys, values in prefilled.states]
        depth, tokens = max(map(len, forced)), choose(prefilled.logits.expand(rows, -1))
        cache.admit(states, rows, len(prompt.ids) + depth)
        for position in range(prefilled.next_positions[0], prefilled.next_positions[0] + depth):
            cache.advance()
            inputs = self._runtime.send(torch.tensor([[token or 0 for token in tokens], [position] * rows]))
            tokens = choose(family.step(inputs[0], inputs[1], cache))

    def _following(self, logits: Tensor, branches: list[Tokens]) -> list[list[float]]:
        wanted = [self._trie.branches[branch] for branch in branches]
        pairs = torch.tensor([(row, token) for row, tokens in enumerate(wanted) for token in tokens])
        rows, tokens = self._runtime.send(pairs).T
        values = iter(logits.float().log_softmax(dim=-1)[rows, tokens].tolist())
        return [[next(values) for _ in next_tokens] for next_tokens in wanted]
