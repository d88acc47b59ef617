"""The whole segmentation network, built from a config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends.ops import Ops
from mmtool.models.layers.convolutions import replace_convolutions
from mmtool.models.prithvi.config import TaskConfig
from mmtool.models.prithvi.decoders import Fcn, Pyramid, UNet, UperNet
from mmtool.models.prithvi.encoder import Encoder, EncoderSizes

_SIZES = {"tiny": (192, 12, 3, 16), "100": (768, 12, 12, 16), "300": (1024, 24, 16, 16), "600": (1280, 32, 16, 14)}
_BACKBONE = re.compile(r"(?:terratorch_)?prithvi_(?:eo_v[12]|vit)_(tiny|100|300|600)(_tl)?")
_SIZE_NAMES = ("embed_dim", "depth", "num_heads", "patch_size", "img_size", "mlp_ratio", "coords_encoding")
_HARMLESS = {"pretrained", "pretrained_cfg_overlay", "ckpt_path", "drop_path", "drop_path_rate", "pretrained_bands"}
_KNOWN_OPTIONS = {
    "backbone": {*_SIZE_NAMES, *_HARMLESS, "bands", "in_chans", "num_frames", "coords_scale_learn"},
    "head": {"channel_list", "dropout"},
    "UperNetDecoder": {"channels", "pool_scales", "align_corners", "scale_modules"},
    "UNetDecoder": {"channels"},
    "FCNDecoder": {"channels", "num_convs", "in_index"},
}
_PYRAMID = "LearnedInterpolateToPyramidal"
_NECKS = re.compile(rf"(S?R|RS)( {_PYRAMID})?")


@dataclass(frozen=True)
class VersionQuirks:
    """How TerraTorch's versions compute differently from the same weights. The defaults match the latest version."""

    recomputes_positions: bool = False
    unet_doubles_last: bool = False
    pads_both_sides: bool = True

    @classmethod
    def of(cls, version: tuple[int, ...] | None) -> "VersionQuirks":
        return cls() if version is None else cls(version < (0, 99, 8), version < (1, 1, 1), version >= (1, 2))


def unsupported(config: TaskConfig) -> str | None:
    """The first part of the config that this network does not build."""
    arguments = config.model_args
    backbone, decoder = str(arguments.get("backbone")), str(arguments.get("decoder")).removeprefix("terratorch_")
    if (factory := config.task_args.get("model_factory", "EncoderDecoderFactory")) != "EncoderDecoderFactory":
        return f"the model factory {factory}"
    if not _BACKBONE.fullmatch(backbone):
        return f"the backbone {backbone}"
    if not decoder.endswith("Decoder") or decoder not in _KNOWN_OPTIONS:
        return f"the decoder {decoder}"
    for part, kind in ("backbone", "backbone"), ("decoder", decoder), ("head", "head"):
        if unknown := sorted(k for k, v in config.options(part).items() if v and k not in _KNOWN_OPTIONS[kind]):
            return f"the option {part}_{unknown[0]}"
    letters = {"SelectIndices": "S", "ReshapeTokensToImage": "R"}
    necks = [str(neck.get("name")) for neck in arguments.get("necks") or []]
    if not _NECKS.fullmatch("".join(letters.get(name, f" {name}") for name in necks)):
        return f"the necks {', '.join(necks) or '(none)'}"
    extras = {"peft_config": None, "aux_decoders": None, "rescale": True}
    return next(
        (f"the option {name}" for name, default in extras.items() if arguments.get(name, default) != default), None
    )


def encoder_sizes(config: TaskConfig) -> EncoderSizes:
    size, with_coordinates = _BACKBONE.findall(config.model_args["backbone"])[0]
    sizes: dict[str, Any] = dict(zip(_SIZE_NAMES, _SIZES[size], strict=False))
    sizes["coords_encoding"] = ("time", "location") if with_coordinates else ()
    for name, value in config.options("backbone").items():
        if name in _SIZE_NAMES and value is not None:
            sizes[name] = value[-1] if name in ("patch_size", "img_size") and isinstance(value, list) else value
    return EncoderSizes(bands=len(config.bands), num_frames=config.frames, **sizes)


class Network(nn.Module):
    def __init__(self, config: TaskConfig, quirks: VersionQuirks) -> None:
        super().__init__()
        sizes = encoder_sizes(config)
        self.quirks = quirks
        self.encoder = Encoder(sizes, quirks.recomputes_positions)
        necks: dict[str, Mapping[str, Any]] = {neck["name"]: neck for neck in config.model_args["necks"]}
        self.kept = [range(sizes.depth)[i] for i in necks.get("SelectIndices", {}).get("indices", range(sizes.depth))]
        widths = [sizes.embed_dim * sizes.num_frames] * len(self.kept)
        options = config.options("decoder")
        neck = nn.ModuleDict()
        if options.pop("scale_modules", False) or _PYRAMID in necks:
            neck[str(len(necks) - (_PYRAMID in necks))] = pyramid = Pyramid(widths)
            widths = pyramid.widths
        name = config.model_args["decoder"].removeprefix("terratorch_")
        options = {key: value for key, value in options.items() if key in _KNOWN_OPTIONS[name]}
        self.decoder: UNet | UperNet | Fcn
        if name == "UNetDecoder":
            self.decoder = UNet(widths, options["channels"], quirks.unet_doubles_last)
        else:
            self.decoder = UperNet(widths, **options) if name == "UperNetDecoder" else Fcn(widths, **options)
        channels = [self.decoder.width, *(config.options("head").get("channel_list") or [])]
        hidden = [nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU()) for a, b in pairwise(channels)]
        last = nn.Conv2d(channels[-1], len(config.class_names), 1)
        self.head = nn.ModuleDict({"head": nn.Sequential(nn.Sequential(*hidden), nn.Identity(), last)})
        self.neck = neck

    def forward(self, pixels: Tensor, dates: Tensor | None = None, location: Tensor | None = None) -> Tensor:
        """(batch, bands, frames, height, width) -> (batch, classes, height, width)."""
        height, width = pixels.shape[-2:]
        padding = 2 * self.encoder.sizes.patch_size, self.quirks.pads_both_sides
        pixels, top = padded(pixels, -2, *padding)
        pixels, left = padded(pixels, -1, *padding)
        maps = self.encoder(pixels, dates, location, self.kept)
        maps = [feature_map.contiguous(memory_format=torch.channels_last) for feature_map in maps]
        for neck in self.neck.values():
            maps = neck(maps)
        coarse = self.head["head"](self.decoder(maps))
        logits = functional.interpolate(coarse.float().contiguous(), pixels.shape[-2:], mode="bilinear")
        return logits[..., top : top + height, left : left + width]

    def quantize_convolutions(self, ops: Ops) -> None:
        """The classifier and UperNet's pyramid pooling stay in float: int8 would add error there for little speed."""
        parts: list[nn.Module] = [self.decoder]
        if isinstance(decoder := self.decoder, UperNet):
            decoder.shares, decoder.fpn_bottleneck[0] = decoder.bottleneck_shares(), nn.Identity()
            parts = [decoder.lateral_convs, decoder.fpn_convs, decoder.shares]
        for part in self.neck, *parts, self.head.get_submodule("head.0"):
            replace_convolutions(part, ops)


def padded(pixels: Tensor, axis: int, multiple: int, on_both_sides: bool) -> tuple[Tensor, int]:
    """Pad by reflection. Unlike torch's padding, this also works for a scene smaller than the padding."""
    size = pixels.shape[axis]
    if not (extra := -size % multiple):
        return pixels, 0
    before = extra // 2 if on_both_sides else 0
    order = np.pad(np.arange(size), (before, extra - before), "reflect")
    return pixels.index_select(axis, torch.from_numpy(order).to(pixels.device)), before
