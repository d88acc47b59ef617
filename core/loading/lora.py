"""Merging a PEFT adapter into its base model's weights, a tensor at a time: LoRA, rsLoRA and DoRA."""

import math
import re
from collections import defaultdict
from collections.abc import Container

import torch
from safetensors.torch import load_file
from torch import Tensor

from mmtool.core.errors import MmtoolError, describe
from mmtool.core.loading.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint
from mmtool.core.loading.config_files import read_config
from mmtool.core.loading.weights import Renamer
from mmtool.core.storage import fs

_KEY = re.compile(r"(?P<module>.+?)\.(?P<part>lora_\w+?)(?:\.default)?(?P<ending>\.weight|\.bias)?")
_PARTS = ({"lora_A", "lora_B"}, {"lora_A", "lora_B", "lora_magnitude_vector"}, {"lora_embedding_A", "lora_embedding_B"})
_UNSUPPORTED = (
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
    "use_qalora",
    "use_bdlora",
    "trainable_token_indices",
)
_CHANGES_THE_BASE = re.compile(r"pissa.*|olora|corda|loftq|lora_ga")
"""Initialisations that subtract from the base weights. The adapter's files do not hold that change."""


class Adapter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        """`checkpoint` holds the adapter's files, not the base model's."""
        self._checkpoint = checkpoint
        self._config = config = read_config(checkpoint.small_files() / ADAPTER_CONFIG)
        if (kind := str(config.get("peft_type"))) != "LORA":
            raise self._refusal(f"it is of the type {kind}, and not LoRA")
        if used := [name for name in _UNSUPPORTED if config.get(name)]:
            raise self._refusal(f"it uses {used[0]}")
        if _CHANGES_THE_BASE.fullmatch(start := str(config.get("init_lora_weights")).lower()):
            raise self._refusal(f"it was begun with {start}, which changes the base model too")
        self._parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._modules: dict[str, str] = {}

    def bind(self, rename: Renamer, model_names: Container[str]) -> list[str]:
        """Read the adapter's tensors. Returns the names of the model's tensors that they change, which must exist."""
        for key, tensor in self._read().items():
            if ".original_module." in key or ".modules_to_save." in key:  # further copies of a saved module's biases
                continue
            key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            match = _KEY.fullmatch(key)
            target = f"{match['module']}.{'bias' if match['ending'] == '.bias' else 'weight'}" if match else key
            name, is_converted = rename(target)
            if is_converted or name not in model_names:
                raise self._refusal(f"its base model has no tensor {target}")
            self._parts[name][match["part"] if match else "whole"] = tensor
            self._modules[name] = target.rpartition(".")[0]
        if not self._parts:
            raise self._refusal("it holds no tensors")
        return list(self._parts)

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """A new tensor in float32, or `weight` itself if the adapter leaves it alone."""
        if name not in self._parts:
            return weight
        parts = {part: tensor.float() for part, tensor in self._parts[name].items()}
        result = parts.pop("whole", weight).float()  # PEFT's modules_to_save
        try:
            if result.shape != weight.shape:
                raise ValueError(f"it has the shape {tuple(result.shape)}, and the base's {tuple(weight.shape)}")
            if name.endswith(".bias") and set(parts) == {"lora_B"}:
                rank = len(self._parts[name.removesuffix("bias") + "weight"]["lora_A"])
                return result + parts["lora_B"] * self._scaling(name, rank)
            return self._with_update(name, result, parts) if parts else result
        except (ValueError, KeyError, RuntimeError) as error:
            raise self._refusal(f"its {name} does not fit ({describe(error)})") from error

    def _with_update(self, name: str, weight: Tensor, parts: dict[str, Tensor]) -> Tensor:
        if set(parts) not in _PARTS:
            raise ValueError(f"it has {', '.join(sorted(parts))}")
        is_table = "lora_embedding_A" in parts
        down, up = (parts[f"lora_embedding_{half}" if is_table else f"lora_{half}"] for half in "AB")
        is_transposed = is_table or self._config.get("fan_in_fan_out")
        rows = (weight.T if is_transposed else weight).flatten(1)  # a convolution's kernel counts as its inputs
        rows = torch.addmm(rows, up.flatten(1), down.flatten(1), alpha=self._scaling(name, len(down)))
        if (magnitude := parts.get("lora_magnitude_vector")) is not None:
            rows *= magnitude.reshape(-1, 1) / rows.norm(dim=1, keepdim=True)
        return rows.T.contiguous() if is_transposed else rows.view(weight.shape)

    def _scaling(self, name: str, rank: int) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        overrides = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", self._modules[name]))
        alpha: float = next(overrides, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _read(self) -> dict[str, Tensor]:
        for name in ADAPTER_WEIGHTS:
            if fs.exists(path := self._checkpoint.fetch(name) / name):
                try:
                    if path.suffix == ".safetensors":
                        return load_file(fs.local_path(path))
                    return dict(torch.load(fs.local_path(path), "cpu", weights_only=True))
                except Exception as error:
                    raise MmtoolError(f"Cannot read the weights in {path}: {describe(error)}") from error
        raise MmtoolError(f"The adapter {self._checkpoint.name} has no {ADAPTER_WEIGHTS[0]}.")

    def _refusal(self, reason: str) -> MmtoolError:
        return MmtoolError(
            f"The adapter {self._checkpoint.name} cannot be merged: {reason}.\n"
            "Check its base_model_name_or_path, or merge it with PEFT's merge_and_unload and name the saved model."
        )
