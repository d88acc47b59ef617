"""Prithvi's encoder by itself: a pretrained one, or that of a segmentation model."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from mmtool.core.compute.memory import WeightBytes, layer_working_bytes
from mmtool.core.compute.runtime import Runtime
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.rasters.band_names import SIX_BANDS
from mmtool.core.registry.embed_family import SceneEncoder
from mmtool.core.registry.segment_family import TileInput
from mmtool.models.prithvi.encoder import Encoder, EncoderSizes
from mmtool.models.prithvi.family import Prithvi, move_all_but_blocks, sample_tile
from mmtool.models.prithvi.network import padded
from mmtool.models.prithvi.trained import batched, fill, read_weights

_HOW_IT_READS = (
    *("bands", "frames", "layout", "band_major", "means", "stds"),
    *("raw_scale", "least_value", "trained_with_coords"),
)


class PrithviEncoder(SceneEncoder):
    """A tile's embedding is the mean of its patches, after the last block and its norm."""

    offers_int8: ClassVar[bool] = True

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return Prithvi.accepts(config) or bool(_pretraining(config))

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if stated := _pretraining(checkpoint.config):
            sizes = {field.name: stated[field.name] for field in fields(EncoderSizes) if field.name in stated}
            sizes.update(patch_size=stated["patch_size"][-1], bands=len(SIX_BANDS))
            self._sizes = EncoderSizes(**sizes)
            # Its config lists B02 to B07, which are Landsat's numbers for these, and not Sentinel-2's.
            self.bands = SIX_BANDS
            self.means, self.stds = ([value / 10000 for value in stated[name]] for name in ("mean", "std"))
        else:
            tuned = Prithvi(checkpoint)
            self._sizes = tuned.network.encoder.sizes
            vars(self).update({name: getattr(tuned, name) for name in _HOW_IT_READS})
        self.dimensions, self.takes_coords = self._sizes.embed_dim, bool(self._sizes.coords_encoding)

    def load(self, runtime: Runtime) -> None:
        self._runtime, self._encoder = runtime, self._empty_encoder()
        state = read_weights(self.checkpoint).items()
        state_of_encoder = {key.removeprefix("encoder."): value for key, value in state if key.startswith("encoder.")}
        fill(self._encoder, state_of_encoder, self.checkpoint.name)
        del state, state_of_encoder
        move_all_but_blocks(self._encoder, self._encoder, runtime)
        self._encoder.fuse(runtime, self.positions(self.process_raster(self.dummy_input())))

    def embed(self, views: Sequence[TileInput]) -> Tensor:
        groups = [views] if self._runtime.backend.batches_views else [[view] for view in views]
        return torch.cat([self._embed_batch(*batched(group, self._runtime)) for group in groups])

    def predict_samples(self, followed: Sequence[Tensor] | None) -> list[Tensor]:
        return [self.embed([sample_tile(self)])]

    def positions(self, processed: TileInput) -> int:
        _, frames, height, width = processed.pixels.shape
        return 1 + frames * -(-height // self._sizes.patch_size) * -(-width // self._sizes.patch_size)

    def weight_bytes(self, runtime: Runtime) -> WeightBytes:
        encoder, size = self._empty_encoder(), runtime.dtype.itemsize
        blocks = sum(tensor.numel() for tensor in encoder.blocks.parameters())
        others = sum(tensor.numel() for tensor in encoder.state_dict().values()) - blocks
        resident = others * size + blocks * (1 if runtime.precision == "int8" else size)
        return WeightBytes(resident, resident + 4 * blocks // self._sizes.depth)

    def working_bytes(self, processed: TileInput, runtime: Runtime) -> int:
        mlp = int(self.dimensions * self._sizes.mlp_ratio)
        return layer_working_bytes(self.positions(processed), self.dimensions, mlp, runtime.dtype.itemsize)

    def _embed_batch(self, pixels: Tensor, dates: Tensor | None, location: Tensor | None) -> Tensor:
        for axis in -2, -1:
            pixels, _ = padded(pixels, axis, self._sizes.patch_size, on_both_sides=True)
        patches: Tensor = self._encoder(pixels, dates, location, [self._sizes.depth - 1])[0]
        return patches.float().reshape(len(pixels), self.frames, self.dimensions, -1).mean((1, 3))

    def _empty_encoder(self) -> Encoder:
        with torch.device("meta"):
            return Encoder(self._sizes, recomputes_positions=False)


def _pretraining(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The sizes and statistics that a pretrained model's config states. Empty for any other config."""
    stated = config.get("pretrained_cfg")
    is_prithvi = str(config.get("architecture")).startswith("prithvi") and isinstance(stated, Mapping)
    needed = {"embed_dim", "depth", "num_heads", "patch_size", "mean", "std"}
    return stated if stated and is_prithvi and needed <= stated.keys() else {}
