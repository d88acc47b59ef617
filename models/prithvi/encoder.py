"""Prithvi's vision transformer. The attribute names are the checkpoints' keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends.ops import Ops
from mmtool.core.compute.runtime import Runtime
from mmtool.models.layers.encoder import BlockParts, FusedBlock


@dataclass(frozen=True)
class EncoderSizes:
    embed_dim: int
    depth: int
    num_heads: int
    patch_size: int
    bands: int
    num_frames: int = 1
    img_size: int = 224
    mlp_ratio: float = 4
    coords_encoding: Sequence[str] = ()


def sines(places: Tensor, width: int) -> Tensor:
    """(...) -> (..., width): sines, then cosines."""
    rates = 1 / 10000 ** (torch.arange(width // 2, dtype=places.dtype, device=places.device) / (width / 2))
    angles = places[..., None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def position_table(frames: int, rows: int, columns: int, width: int) -> Tensor:
    """(frames, rows, columns, width)."""
    axes = torch.meshgrid([torch.arange(size, dtype=torch.float64) for size in (frames, rows, columns)], indexing="ij")
    return torch.cat([sines(axes[axis], width // 16 * share) for axis, share in ((2, 6), (1, 6), (0, 4))], -1).float()


class Coordinates(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, pairs: Tensor) -> Tensor:
        # In float32 at any precision: bfloat16 cannot tell one year from the next.
        return self.scale * sines(pairs.float(), self.width // 2).flatten(-2).to(self.scale.dtype)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})

    def fused(self, ops: Ops, rows: int) -> FusedBlock:
        linears: dict[str, Any] = {**self.attn, **self.mlp}
        parts = BlockParts(
            self.norm1,
            [linears["qkv"]],
            linears["proj"],
            self.norm2,
            [linears["fc1"]],
            linears["fc2"],
            "gelu",
            self.heads,
        )
        return FusedBlock(parts, ops, rows=rows)

    def forward(self, tokens: Tensor) -> Tensor:
        """For a network that is not loaded through its family, and so not fused."""
        result: Tensor = self.fused(Ops(tokens.dtype), 0)(tokens)
        return result


class Encoder(nn.Module):
    pos_embed: Tensor

    def __init__(self, sizes: EncoderSizes, recomputes_positions: bool) -> None:
        super().__init__()
        width, patch = sizes.embed_dim, (1, sizes.patch_size, sizes.patch_size)
        self.sizes = sizes
        self.recomputes_positions = recomputes_positions
        self.side = sizes.img_size // sizes.patch_size
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.register_buffer("pos_embed", torch.zeros(1, 1 + sizes.num_frames * self.side**2, width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv3d(sizes.bands, width, patch, patch)})
        self.temporal_embed_enc = Coordinates(width) if "time" in sizes.coords_encoding else None
        self.location_embed_enc = Coordinates(width) if "location" in sizes.coords_encoding else None
        hidden = int(width * sizes.mlp_ratio)
        self.blocks = nn.ModuleList(Block(width, sizes.num_heads, hidden) for _ in range(sizes.depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, pixels: Tensor, dates: Tensor | None, location: Tensor | None, kept: list[int]) -> list[Tensor]:
        """(batch, bands, frames, height, width) -> the `kept` blocks' outputs, as (batch, frames x width, h, w)."""
        patches = self.patch_embed["proj"](pixels).permute(0, 2, 3, 4, 1)  # (batch, frames, h, w, width)
        grid = patches.shape[1:4]
        patches = patches + self._positions(*grid)
        if self.temporal_embed_enc and dates is not None:
            patches = patches + self.temporal_embed_enc(dates)[:, :, None, None]
        if self.location_embed_enc and location is not None:
            patches = patches + self.location_embed_enc(location)[:, None, None, None]
        first = (self.cls_token + self.pos_embed[:, :1]).expand(len(pixels), -1, -1)
        tokens, states = torch.cat([first, patches.flatten(1, 3)], dim=1), {}
        for index, block in enumerate(self.blocks[: max(kept) + 1]):
            tokens = block(tokens)
            if index in kept:
                states[index] = self.norm(tokens) if index == len(self.blocks) - 1 else tokens
        return [states[index][:, 1:].unflatten(1, grid).permute(0, 1, 4, 2, 3).flatten(1, 2) for index in kept]

    def fuse(self, runtime: Runtime, rows: int) -> None:
        """Fuse one block at a time, so that no weight is held twice."""
        ops = runtime.ops
        for index in range(len(self.blocks)):
            self.blocks[index] = cast(Block, self.blocks[index]).to(runtime.device).fused(ops, rows)

    def _positions(self, frames: int, rows: int, columns: int) -> Tensor:
        table = self.pos_embed[0, 1:].view(-1, self.side, self.side, self.sizes.embed_dim)
        if (frames, rows, columns) == table.shape[:3]:
            return table
        if self.recomputes_positions:
            return position_table(frames, rows, columns, table.shape[-1]).to(table)
        if frames != len(table):
            table = position_table(frames, self.side, self.side, table.shape[-1]).to(table.device)
        resized = functional.interpolate(
            table.float().permute(0, 3, 1, 2), (rows, columns), mode="bicubic", align_corners=True
        )
        return resized.permute(0, 2, 3, 1).to(self.pos_embed.dtype)
