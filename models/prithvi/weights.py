"""Reading a Lightning checkpoint without running any code in it."""

import pickle
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mmtool.core.compute.backends import host
from mmtool.core.errors import MmtoolError, describe
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.fingerprint import weights_folder
from mmtool.core.storage import fs

BURN_SCARS = "ibm-nasa-geospatial/Prithvi-EO-2.0-300M-BurnScars"
_BURN_SCARS_FILE, _BURN_SCARS_BYTES = "Prithvi_EO_V2_300M_BurnScars.pt", 1_297_798_380
_PATTERNS = ("*.pt", "*.ckpt", "*.pth", "*.safetensors", "*.bin")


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
