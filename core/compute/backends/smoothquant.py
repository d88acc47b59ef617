"""SmoothQuant: moving per-channel scale from a layer's inputs into its weights, so that both quantize well."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_SAMPLED_OUTPUTS = 128


def smoothquant(examples: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each input channel's mean, and its factor by SmoothQuant with a migration strength of 0.5, on RMS values.

    The mean leaves out massive activations: a few positions can be hundreds of times larger than the rest.
    """
    sizes = examples.norm(dim=1)
    mean = examples[sizes <= 3 * sizes.median()].mean(0)
    step = sum(map(len, weights)) // _SAMPLED_OUTPUTS | 1
    of_weights = torch.cat([weight[::step] for weight in weights]).float().square().sum(0)
    of_inputs = nn.functional.normalize(examples - mean).square().sum(0)
    ratio = (of_weights + 0.01 * of_weights.mean() + 1e-30) / (of_inputs + 0.01 * of_inputs.mean() + 1e-30)
    return mean, (ratio / ratio.median()).pow(0.25)
