"""The pyramid neck and the three decoders. Attribute names and places in sequences are the checkpoints' keys.

Each decoder says how wide its output is, and how many values it holds at most for one of the encoder's patches.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends.portable import AdaptiveAveragePool


class Pyramid(nn.Module):
    """Four maps of one size -> 4, 2, 1 and 1/2 times that size."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        first, second, *rest = widths
        self.widths = [first // 4, second // 2, *rest]
        self.fpn1 = nn.Sequential(
            nn.ConvTranspose2d(first, first // 2, 2, 2),
            nn.BatchNorm2d(first // 2),
            nn.GELU(),
            nn.ConvTranspose2d(first // 2, first // 4, 2, 2),
        )
        self.fpn2 = nn.Sequential(nn.ConvTranspose2d(second, second // 2, 2, 2))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [self.fpn1(maps[0]), self.fpn2(maps[1]), maps[2], functional.max_pool2d(maps[3], 2)]


def _unit(inputs: int, outputs: int, kernel: int, names: Sequence[str] = ("conv", "norm", "act")) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(zip(names, (conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)), strict=True)))


class UperNet(nn.Module):
    def __init__(
        self,
        widths: Sequence[int],
        channels: int = 256,
        pool_scales: Sequence[int] = (1, 2, 3, 6),
        align_corners: bool = True,
    ) -> None:
        super().__init__()
        self.width = channels
        self.values_per_patch = 16 * 8 * channels
        self.align_corners = align_corners
        self.psp_modules = nn.ModuleList(
            nn.Sequential(AdaptiveAveragePool(scale), _unit(widths[-1], channels, 1)) for scale in pool_scales
        )
        self.bottleneck = _unit(widths[-1] + len(pool_scales) * channels, channels, 3)
        self.lateral_convs = nn.ModuleList(_unit(width, channels, 1) for width in widths[:-1])
        self.fpn_convs = nn.ModuleList(_unit(channels, channels, 3) for _ in widths[:-1])
        self.fpn_bottleneck = _unit(len(widths) * channels, channels, 3)
        self.shares: nn.ModuleList | None = None
        """If set, these per-level convolutions replace `fpn_bottleneck`'s. See `bottleneck_shares`."""

    def forward(self, maps: list[Tensor]) -> Tensor:
        pooled = [self._like(pool(maps[-1]), maps[-1]) for pool in self.psp_modules]
        running = self.bottleneck(torch.cat([maps[-1], *pooled], dim=1))
        levels = [running]
        for index in reversed(range(len(maps) - 1)):
            running = self.lateral_convs[index](maps[index]) + self._like(running, maps[index])
            levels.insert(0, self.fpn_convs[index](running))
        finest, *coarse = self.shares or self.bottleneck_shares()
        joined = finest(levels[0])
        for level, share in zip(levels[1:], coarse, strict=True):
            joined += self._enlarged_and_summed(share(level), joined.shape[2:])
        _, norm, activation = self.fpn_bottleneck
        result: Tensor = activation(norm(joined))
        return result

    def bottleneck_shares(self) -> nn.ModuleList:
        """Split the last convolution by level. It is linear, so each level's share is computed at that level's size.

        A coarse level's share is a 1 x 1 convolution, with outputs for each of the kernel's nine taps.
        """
        finest, *coarse = torch.split(self.fpn_bottleneck.get_parameter("conv.weight"), self.width, dim=1)
        shares = nn.ModuleList()
        for weight in (
            finest,
            *(level_weight.permute(2, 3, 0, 1).reshape(-1, self.width, 1, 1) for level_weight in coarse),
        ):
            side = weight.shape[2]
            shares.append(share := nn.Conv2d(self.width, len(weight), side, 1, side // 2, bias=False, device="meta"))
            share.weight = nn.Parameter(weight, requires_grad=False)
        return shares

    def _enlarged_and_summed(self, taps: Tensor, size: Sequence[int]) -> Tensor:
        """The same as a resize and a 3 x 3 convolution, but the channels were mixed while the map was still small."""
        down, across = (self._taps(old, new).to(taps) for old, new in zip(taps.shape[2:], size, strict=True))
        mixed = torch.einsum("byxohw->byhxwo", torch.unflatten(taps, 1, (3, 3, -1)))
        wide = across @ mixed.flatten(3, 4).flatten(1, 2)  # (batch, 3 x height, new width, channels)
        return (down @ wide.flatten(2)).view(len(taps), *size, -1).permute(0, 3, 1, 2)

    def _taps(self, old: int, new: int) -> Tensor:
        """(new, 3 x old): the linear resize, shifted by each of the kernel's three places."""
        resize = functional.interpolate(torch.eye(old)[None], new, mode="linear", align_corners=self.align_corners)[0]
        padded = functional.pad(resize, (1, 1))
        return torch.cat([padded[:, shift : shift + new] for shift in range(3)]).T

    def _like(self, source: Tensor, target: Tensor) -> Tensor:
        if source.shape[2:] == target.shape[2:]:
            return source
        return functional.interpolate(source, target.shape[2:], mode="bilinear", align_corners=self.align_corners)


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int], channels: Sequence[int], doubles_last: bool) -> None:
        super().__init__()
        self.width = channels[-1]
        self.values_per_patch = 16 * 2 * (channels[-3] + widths[0]) + 64 * doubles_last * sum(channels[-2:])
        self.doubles_last = doubles_last
        skips = [*widths[-2::-1], 0]
        inputs = [width + skip for width, skip in zip([widths[-1], *channels[:-1]], skips, strict=True)]
        blocks = nn.ModuleList(
            nn.Sequential(OrderedDict(conv1=_unit(wide, narrow, 3, "012"), conv2=_unit(narrow, narrow, 3, "012")))
            for wide, narrow in zip(inputs, channels, strict=True)
        )
        self.decoder = nn.ModuleDict({"blocks": blocks})

    def forward(self, maps: list[Tensor]) -> Tensor:
        running, *skips = maps[::-1]
        for index, block in enumerate(self.decoder["blocks"].children()):
            if index < len(skips):
                running = torch.cat([functional.interpolate(running, skips[index].shape[2:]), skips[index]], dim=1)
            elif self.doubles_last:
                running = functional.interpolate(running, scale_factor=2)
            running = block(running)
        return running


class ChannelNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.ln = nn.LayerNorm(channels, eps=1e-6)

    def forward(self, maps: Tensor) -> Tensor:
        normed: Tensor = self.ln(maps.permute(0, 2, 3, 1))
        return normed.permute(0, 3, 1, 2)


class Fcn(nn.Module):
    def __init__(self, widths: Sequence[int], channels: int = 256, num_convs: int = 4, in_index: int = -1) -> None:
        super().__init__()
        self.width = channels
        self.values_per_patch = 4**num_convs * 4 * channels
        self.in_index = in_index
        self.convs = nn.Sequential(
            *(
                nn.Sequential(
                    nn.ConvTranspose2d(inputs, channels, 2, 2),
                    nn.Conv2d(channels, channels, 3, padding=1),
                    ChannelNorm(channels),
                    nn.GELU(),
                )
                for inputs in [widths[in_index], *[channels] * (num_convs - 1)]
            )
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        decoded: Tensor = self.convs(maps[self.in_index])
        return decoded
