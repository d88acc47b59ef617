"""Prithvi-EO in plain torch."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mmtool.core.compute.backends import host
from mmtool.core.compute.memory import WeightBytes, layer_working_bytes
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import MmtoolError, describe
from mmtool.core.flags.common import DEFAULT_SEGMENT_MODEL
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.rasters.band_names import SIX_BANDS
from mmtool.core.registry.segment_family import SceneReader, TileInput
from mmtool.core.storage import fs
from mmtool.models.prithvi.config import TaskConfig
from mmtool.models.prithvi.decoders import UNet
from mmtool.models.prithvi.encoder import Encoder
from mmtool.models.prithvi.network import Network, VersionQuirks, unsupported
from mmtool.models.prithvi.trained import BURN_SCARS, TerraTorchTrained, batched, fill, is_published_unet, read_weights

_SAMPLE_SIDE = 320


class Prithvi(TerraTorchTrained):
    offers_int8: ClassVar[bool] = True
    kl_limit: ClassVar[float | None] = 0.001
    presets: ClassVar[Mapping[str, str | Mapping[str, Any]]] = {
        "floods": DEFAULT_SEGMENT_MODEL,
        "burn-scars": BURN_SCARS,
    }

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        parsed = TaskConfig.parse(config)
        return parsed is not None and unsupported(parsed) is None

    def __init__(self, checkpoint: Checkpoint, trained_with: tuple[int, ...] | None = None) -> None:
        super().__init__(checkpoint, trained_with)
        self._quirks = VersionQuirks.of(trained_with)
        if trained_with is None and is_published_unet(checkpoint):
            self._quirks = VersionQuirks(unet_doubles_last=True)
        self.network = self._empty_network()
        if trained_with is None and isinstance(self.network.decoder, UNet) and not self._quirks.unet_doubles_last:
            self.assumed_version = "1.2"
        self.takes_coords = bool(self.network.encoder.sizes.coords_encoding)
        self.trained_with_coords &= self.takes_coords

    def load(self, runtime: Runtime) -> None:
        self.runtime, self.network = runtime, self._empty_network()
        state = read_weights(self.checkpoint)
        for place in self.network.neck:  # older checkpoints keep the pyramid in the decoder
            state = {re.sub(r"^decoder\.(?=fpn[12]\.)", f"neck.{place}.", key): value for key, value in state.items()}
        # Auxiliary heads serve only the training loss.
        fill(self.network, {k: v for k, v in state.items() if not k.startswith("aux_heads.")}, self.checkpoint.name)
        del state
        encoder = self.network.encoder
        move_all_but_blocks(self.network, encoder, runtime)
        if runtime.precision == "int8":
            self.network.quantize_convolutions(runtime.ops)
            host.release_freed_memory()
        encoder.fuse(runtime, self.positions(self.process_raster(self.dummy_input())))

    def predict(self, tiles: Sequence[TileInput]) -> Tensor:
        # A float32 convolution's last bit depends on its batch, and in int8 that can move a rounding.
        groups = [[tile] for tile in tiles] if self.runtime.precision == "int8" else [tiles]
        return torch.cat([self.network(*batched(group, self.runtime)) for group in groups])

    def predict_samples(self, followed: Sequence[Tensor] | None) -> list[Tensor]:
        return [self.predict([sample_tile(self)])[0].flatten(1).T]

    def positions(self, processed: TileInput) -> int:
        _, frames, height, width = processed.pixels.shape
        pair = 2 * self.network.encoder.sizes.patch_size
        return 1 + frames * 4 * -(-height // pair) * -(-width // pair)

    def weight_bytes(self, runtime: Runtime) -> WeightBytes:
        network, size = self._empty_network(), runtime.dtype.itemsize
        count = sum(tensor.numel() for tensor in network.state_dict().values())
        blocks = sum(tensor.numel() for tensor in network.encoder.blocks.parameters())
        floats = sum(tensor.numel() for tensor in network.encoder.state_dict().values()) - blocks
        resident = floats * size + (count - floats) * (1 if runtime.precision == "int8" else size)
        if not runtime.backend.uses_host_memory:
            return WeightBytes(resident, resident)
        mapped = blocks // len(network.encoder.blocks) if runtime.packs else count
        return WeightBytes(resident, resident + 4 * mapped)

    def working_bytes(self, processed: TileInput, runtime: Runtime) -> int:
        sizes, size, tokens = self.network.encoder.sizes, runtime.dtype.itemsize, self.positions(processed)
        width, decoder = sizes.embed_dim, self.network.decoder
        encoding = layer_working_bytes(tokens, width, int(width * sizes.mlp_ratio), size)
        kept = len(self.network.kept) * tokens * width * size
        return kept + max(encoding, tokens // self.frames * (4 * width * self.frames + decoder.values_per_patch) * size)

    def _empty_network(self) -> Network:
        try:
            with torch.device("meta"):
                return Network(self.config, self._quirks)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise MmtoolError(f"The config of {self.checkpoint.name} builds no network: {describe(error)}.") from error


def move_all_but_blocks(network: nn.Module, encoder: Encoder, runtime: Runtime) -> None:
    """Give the network its device and type. The encoder's blocks get theirs as they are fused."""
    network.requires_grad_(False).eval()
    blocks, encoder.blocks = encoder.blocks, nn.ModuleList()
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
            converted = weight.to(runtime.device, runtime.dtype, copy=True, memory_format=layout)
            host.release_pages(weight)
            setattr(module, name, nn.Parameter(converted, requires_grad=False))
    network.to(runtime.device, runtime.dtype)  # the buffers
    encoder.blocks = blocks


def sample_tile(reader: SceneReader) -> TileInput:
    """The sample scene's coast, town and forest. Standardised, its bands are on the scale of any model's input."""
    import rasterio  # every command imports every family

    with rasterio.open(fs.local_path(str(files("mmtool.samples") / "scenes/L7_ETMs.tif"))) as scene:
        counts = torch.from_numpy(scene.read()[:, -_SAMPLE_SIDE:, -_SAMPLE_SIDE:]).float()
    deviations, means = torch.std_mean(counts, (1, 2), keepdim=True)
    order = [SIX_BANDS.index(name) if name in SIX_BANDS else n % len(counts) for n, name in enumerate(reader.bands)]
    return TileInput(((counts - means) / deviations)[order, None].expand(-1, reader.frames, -1, -1))
