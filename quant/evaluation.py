"""Scoring the held-out samples under each cache, against the exact one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import stdtrit

from mmtool.core.compute.backends.host import release_freed_memory
from mmtool.quant.streaming.layers import EXACT, stored_state
from mmtool.quant.streaming.replay import Batch, Replayer
from mmtool.quant.streaming.workspace import Progress, Workspace

Column = NDArray[Any]

_FIRST_EDGE = 128
_NAMED_LAYERS = 3


@dataclass(frozen=True)
class Scored:
    """A row for each position that was scored."""

    positions: Column
    samples: Column
    is_joined: Column
    has_target: Column
    losses: dict[str, Column]
    divergences: dict[str, Column]
    agreements: dict[str, Column]
    """These three are keyed by cache variant."""


def evaluate(
    replayer: Replayer, workspace: Workspace, progress: Progress, names: Sequence[str], at_once: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The report's entries that are common to all variants, and each variant's own."""
    scored = _score(replayer, workspace, progress, [EXACT, *names], at_once)
    is_unjoined, reach = ~scored.is_joined, int(scored.positions.max()) + 1
    common = {
        "exact_perplexity": _perplexity(scored, EXACT),
        "scored_positions": int(is_unjoined.sum()),
        "scored_length": reach,
        "joined_length": reach if scored.is_joined.any() else None,
        "scored_past_calibration": reach > 1.25 * progress.longest,
    }
    return common, {name: _entries(scored, name, progress) for name in names}


def mean_and_interval(values: Column, samples: Column) -> tuple[float, list[float] | None]:
    """The mean over positions, and its 95% interval by Student's t.

    Samples vary independently, and positions do not.
    """
    mean, (_, owners) = float(values.mean()), np.unique(samples, return_inverse=True)
    residuals = np.bincount(owners, values - mean) / len(values)
    if (count := len(residuals)) < 2:
        return mean, None
    margin = float(stdtrit(count - 1, 0.975)) * math.sqrt(count / (count - 1) * float(residuals @ residuals))
    return mean, [max(0.0, mean - margin), mean + margin]


def _entries(scored: Scored, name: str, progress: Progress) -> dict[str, Any]:
    def over(rows: Column) -> tuple[float | None, list[float] | None]:
        return mean_and_interval(scored.divergences[name][rows], scored.samples[rows]) if rows.any() else (None, None)

    (kl, interval), (kl_joined, joined_interval) = over(~scored.is_joined), over(scored.is_joined)
    # Use the joined sequence at every position that it reaches, and single samples only beyond its end.
    is_new = scored.is_joined | (scored.positions > scored.positions[scored.is_joined].max(initial=-1))
    reach = int(scored.positions.max()) + 1
    edges = [0, *(edge for power in range(24) if (edge := _FIRST_EDGE << power) * 1.1 < reach), reach]
    spans = [
        (start, stop, is_new & (scored.positions >= start) & (scored.positions < stop))
        for start, stop in pairwise(edges)
    ]
    errors = progress.errors.get(name, {})
    shares = [{"layer": layer, "share": error / (sum(errors.values()) or 1)} for layer, error in errors.items()]
    return {
        "kl": kl,
        "kl_interval": interval,
        "kl_p99": float(np.percentile(scored.divergences[name][~scored.is_joined], 99)),
        "kl_joined": kl_joined,
        "kl_joined_interval": joined_interval,
        "kl_by_position": [
            {
                "start": start,
                "stop": stop,
                "positions": int(rows.sum()),
                **dict(zip(("kl", "interval"), over(rows), strict=True)),
            }
            for start, stop, rows in spans
            if rows.any()
        ],
        "top1_agreement": float(scored.agreements[name][~scored.is_joined].mean()),
        "perplexity": _perplexity(scored, name),
        "clipped": [{"layer": n, "keys": k, "values": v} for n, (k, v) in progress.clipped.get(name, {}).items()],
        "layer_errors": shares,
        "costliest_layers": [
            share["layer"] for share in sorted(shares, key=lambda share: -share["share"])[:_NAMED_LAYERS]
        ],
    }


def _perplexity(scored: Scored, name: str) -> float | None:
    losses = scored.losses[name][scored.has_target & ~scored.is_joined]
    return math.exp(min(float(losses.mean()), 700)) if len(losses) else None


def _score(replayer: Replayer, workspace: Workspace, progress: Progress, names: list[str], at_once: int) -> Scored:
    first_sample = 0
    facts: list[Column] = []
    figures: dict[str, list[torch.Tensor]] = {name: [] for name in names}
    for number in range(progress.batches["held-out"]):
        batch = Batch(**workspace.get(f"inputs/held-out-{number}"))
        rows, positions = np.indices((len(batch.ids), len(batch.ids[0])))
        samples = np.array([batch.samples]) if batch.samples else rows + first_sample
        targets = np.array([[*ids[1:], -1] for ids in batch.ids])
        is_scored = (positions >= batch.first_scored) & (samples >= 0)
        facts.append(
            np.stack([positions, samples, np.full_like(rows, bool(batch.samples)), targets >= 0])[:, is_scored]
        )
        first_sample += len(batch.ids)
        states = {
            name: stored_state(workspace, f"{progress.next}/{name}-{number}").hidden.flatten(0, 1) for name in names
        }
        for part in torch.split(torch.from_numpy(np.flatnonzero(is_scored)), at_once):
            release_freed_memory()  # the small results that are kept would pin the large blocks around them
            exact, device = None, states[EXACT].device
            target_ids = torch.from_numpy(targets.ravel()[part.numpy()].clip(0)).to(device)[:, None]
            for name in names:
                log_probs = replayer.logits(states[name][part.to(device)]).float().log_softmax(-1)
                exact = log_probs if exact is None else exact
                loss, agrees = -log_probs.gather(1, target_ids)[:, 0], log_probs.argmax(-1) == exact.argmax(-1)
                divergence = (
                    torch.zeros_like(loss)
                    if name == EXACT
                    else log_probs.neg_().add_(exact).mul_(exact.exp()).nan_to_num_(0).sum(-1)
                )
                figures[name].append(torch.stack([loss, divergence, agrees.float()]).cpu())
    positions, samples, is_joined, has_target = np.concatenate(facts, axis=1)
    joined = {name: torch.cat(parts, dim=1).double().numpy() for name, parts in figures.items()}
    by_variant = ({name: stacked[row] for name, stacked in joined.items()} for row in range(3))
    return Scored(positions, samples, is_joined.astype(bool), has_target.astype(bool), *by_variant)
