"""What every model trained with TerraTorch shares: its task, bands, classes, normalisation and weights file."""

import math
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mmtool.core.compute.backends import host
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import MmtoolError, describe
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.fingerprint import weights_folder
from mmtool.core.rasters.band_names import LEAST_LANDSAT_COUNT, OPTICAL
from mmtool.core.registry.segment_family import SegmentFamily, TileInput
from mmtool.core.storage import fs
from mmtool.models.prithvi.config import TaskConfig

BURN_SCARS = "ibm-nasa-geospatial/Prithvi-EO-2.0-300M-BurnScars"
_BURN_SCARS_FILE, _BURN_SCARS_BYTES = "Prithvi_EO_V2_300M_BurnScars.pt", 1_297_798_380
_PATTERNS = ("*.pt", "*.ckpt", "*.pth", "*.safetensors", "*.bin")


class TerraTorchTrained(SegmentFamily):
    runtime: Runtime

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return TaskConfig.parse(config) is not None

    def __init__(self, checkpoint: Checkpoint, trained_with: tuple[int, ...] | None = None) -> None:
        super().__init__(checkpoint, trained_with)
        self.config = config = _with_data_section(checkpoint)
        if config.task != "SemanticSegmentationTask":
            raise MmtoolError(
                f"{checkpoint.name} is a {config.task}. `mmtool segment` runs semantic segmentation only."
            )
        try:
            self.bands, self.layout, self.frames = config.bands, config.file_bands, config.frames
            self.class_names = config.class_names
            means, stds = config.statistics(checkpoint.name)
            scale = float(config.data.get("constant_scale") or 1)
        except (KeyError, TypeError, ValueError) as error:
            raise MmtoolError(f"The config of {checkpoint.name} lacks or misstates {describe(error)}.") from error
        is_before_1_2 = trained_with is not None and trained_with < (1, 2)
        self.band_major = bool(config.data.get("temporal_channel_major", is_before_1_2))
        self.trained_with_coords = bool(config.data.get("use_metadata"))
        # The means show the scale of the training data. Means between 1.5 and 300 are 8-bit images, not reflectance.
        typical = max(means) or (max(stds) if max(stds) > 300 else 0)  # a transform may only divide by 10000
        unit = 1 if 0 < typical <= 1.5 else 10000 if typical > 300 else None
        if unit is None or not set(self.bands) <= OPTICAL:
            unit, self.raw_scale = 1, scale
        elif not any(math.isclose(unit / scale, in_files) for in_files in (1, 10000)):  # such as 8 bits over 255
            self.raw_scale = scale / unit
        elif min(means) / unit > LEAST_LANDSAT_COUNT / 10000:
            self.raw_scale, self.least_value = scale / unit, 0.5
        self.means, self.stds = [mean / unit for mean in means], [std / unit for std in stds]


def batched(tiles: Sequence[TileInput], runtime: Runtime) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Pixels, dates and locations on the device."""
    dates = [tile.dates for tile in tiles if tile.dates is not None]
    locations = [tile.location for tile in tiles if tile.location is not None]
    return (
        runtime.send(torch.stack([tile.pixels for tile in tiles])).to(runtime.dtype),
        runtime.send(torch.stack(dates)) if dates else None,
        runtime.send(torch.stack(locations)) if locations else None,
    )


def _with_data_section(checkpoint: Checkpoint) -> TaskConfig:
    """The hub's config.json may leave out the data section that the YAML beside it has."""
    config = TaskConfig.parse(checkpoint.config)
    assert config is not None
    for other in map(TaskConfig.parse, [] if config.data else checkpoint.yaml_configs()):
        if other and other.data:
            return replace(config, data=other.data, is_flood=other.is_flood)
    return config


def read_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    path = _weights_file(checkpoint)
    try:
        name = fs.local_path(path)
        if path.suffix == ".safetensors":
            stored = load_file(name)
        else:  # only the zip format can be mapped
            stored = torch.load(name, "cpu", weights_only=True, mmap=zipfile.is_zipfile(name))
    except pickle.UnpicklingError as error:
        raise MmtoolError(
            f"{path} is damaged, or holds Python objects besides tensors, which could run code when loaded.\n"
            "If you trust it, save its `state_dict` alone to a new file."
        ) from error
    except Exception as error:
        raise MmtoolError(f"Cannot read the weights in {path}: {describe(error)}") from error
    state = stored.get("state_dict", stored) if isinstance(stored, Mapping) else None
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise MmtoolError(f"{path} holds no state dict.")
    # Beside the model, a Lightning task stores its loss's class weights.
    model_state = {
        key.removeprefix("model."): value for key, value in state.items() if not key.startswith("criterion.")
    }
    return {key.replace("_timm_module.", ""): value for key, value in model_state.items()}


def is_published_unet(checkpoint: Checkpoint) -> bool:
    """Whether this is the burn-scars model or a local copy of it. It was trained with TerraTorch before 1.1.1."""
    if not checkpoint.is_local:
        return checkpoint.name == BURN_SCARS
    with suppress(MmtoolError):  # `profile` needs no weights
        path = _weights_file(checkpoint)
        return path.name == _BURN_SCARS_FILE or fs.size(path) == _BURN_SCARS_BYTES
    return False


def fill(network: nn.Module, state: Mapping[str, Tensor], name: str) -> None:
    """Assign the tensors to the network. A missing, unexpected or misshapen tensor is an error."""
    expected = network.state_dict()
    shared = [key for key in expected if key in state]
    problems = {
        "lack": [key for key in expected if key not in state],
        "hold, beyond those expected,": [key for key in state if key not in expected],
        "have another shape for": [key for key in shared if state[key].shape != expected[key].shape],
    }
    mismatches = [f"{verb} {len(keys)} tensors, such as {keys[0]}" for verb, keys in problems.items() if keys]
    if mismatches:
        raise MmtoolError(f"The weights of {name} do not fit its config. They {'; '.join(mismatches)}.")
    network.load_state_dict(state, assign=True)
    host.note_mapped(network.parameters())


def _weights_file(checkpoint: Checkpoint) -> Path:
    if checkpoint.is_local and fs.is_file(checkpoint.name):
        return Path(checkpoint.name)
    for pattern in _PATTERNS:
        paths = fs.matching(weights_folder(checkpoint.fetch(pattern)), pattern)
        if len(paths) > 1:
            raise MmtoolError(
                f"{checkpoint.name} holds several weight files, such as {paths[0]} and {paths[1].name}.\n"
                "Name one with -m, and its config with --config."
            )
        if paths:
            return paths[0]
    raise MmtoolError(f"{checkpoint.name} holds no weights: no {', '.join(_PATTERNS)}.")
