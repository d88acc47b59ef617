"""Adaptive average pooling on any device. MPS has it only for sizes that divide."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class AdaptiveAveragePool(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self._side = side

    def forward(self, maps: Tensor) -> Tensor:
        if maps.is_cpu:
            return functional.adaptive_avg_pool2d(maps, self._side)
        down, across = (functional.adaptive_avg_pool1d(torch.eye(old), self._side).to(maps) for old in maps.shape[2:])
        return down.T @ maps @ across
