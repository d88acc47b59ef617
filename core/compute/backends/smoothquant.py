"""SmoothQuant: moving per-channel scale from a layer's inputs into its weights, so that both quantize well."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_SAMPLED_OUTPUTS = 128


def smoothquant(examples: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each input channel's mean, and its factor by SmoothQuant with a migration strength of 0.5, on RMS values.

    The mean leaves out massive activations: a few positions can be hundreds of times larger than the rest.
    """
    norms = examples.norm(dim=1)
    mean = examples[norms <= 3 * norms.median()].mean(0)
    step = sum(map(len, weights)) // _SAMPLED_OUTPUTS | 1
    weight_squares = torch.cat([weight[::step] for weight in weights]).float().square().sum(0)
    input_squares = nn.functional.normalize(examples - mean).square().sum(0)
    ratio = (weight_squares + 0.01 * weight_squares.mean() + 1e-30) / (
        input_squares + 0.01 * input_squares.mean() + 1e-30
    )
    return mean, (ratio / ratio.median()).pow(0.25)
