"""Scoring the held-out samples under each cache, against the exact one."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from mmtool.quant.streaming.replay import Batch, Replayer
from mmtool.quant.streaming.workspace import Progress, Workspace

_WORTHWHILE = 0.8
"""Sets of samples differ by about a fifth in KL, so a smaller gain is no gain."""


def evaluate(replayer: Replayer, workspace: Workspace, progress: Progress, at_once: int) -> dict[str, Any]:
    """The report's entries."""
    variants = list(progress.clipped)
    sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    positions = predicted = 0
    for number in range(progress.batches["held-out"]):
        batch = Batch(**workspace.get(f"inputs/held-out-{number}"))
        hidden = {
            name: workspace.get(f"{progress.next}/{name}-{number}")[:, batch.first_scored :].flatten(0, 1)
            for name in ["exact", *variants]
        }
        targets = torch.tensor([token for row in batch.ids for token in [*row[batch.first_scored + 1 :], -1]])
        positions, predicted = positions + len(targets), predicted + int((targets >= 0).sum())
        for part in (slice(start, start + at_once) for start in range(0, len(targets), at_once)):
            exact = replayer.logits(hidden["exact"][part]).float().log_softmax(-1)
            sums["exact"]["loss"] += _loss(exact, targets[part])
            for name in variants:
                other = replayer.logits(hidden[name][part]).float().log_softmax(-1)
                sums[name]["loss"] += _loss(other, targets[part])
                sums[name]["same"] += int((other.argmax(-1) == exact.argmax(-1)).sum())
                sums[name]["kl"] += float(other.neg_().add_(exact).mul_(exact.exp()).nan_to_num_(0).sum(-1).sum())

    def perplexity(name: str) -> float | None:
        return math.exp(min(sums[name]["loss"] / predicted, 700)) if predicted else None

    def scores(name: str) -> dict[str, Any]:
        clipped = [{"layer": layer, "keys": k, "values": v} for layer, (k, v) in progress.clipped[name].items()]
        means = {"kl": sums[name]["kl"] / positions, "top1_agreement": sums[name]["same"] / positions}
        return means | {"perplexity": perplexity(name), "clipped": clipped}

    report = scores("calibrated")
    report |= {"exact_perplexity": perplexity("exact"), "scored_positions": positions}
    if "scale_one" in variants:
        report["scale_one"] = scores("scale_one")
        report["calibration_helps"] = report["kl"] < _WORTHWHILE * report["scale_one"]["kl"]
    return report


def _loss(log_probabilities: Tensor, targets: Tensor) -> float:
    targets = targets.to(log_probabilities.device)
    return float(torch.nn.functional.nll_loss(log_probabilities, targets, ignore_index=-1, reduction="sum"))
