"""Loading through transformers, with its silent failures turned into errors."""

import copy
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from mmtool.core.compute.backends import host
from mmtool.core.compute.runtime import Runtime
from mmtool.core.compute.split import place
from mmtool.core.errors import MmtoolError, describe
from mmtool.core.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from mmtool.core.loading.lora import Adapter
from mmtool.core.loading.quantization import CONFIG_KEYS, quantization_of, refuse_unless_held
from mmtool.core.loading.weights import StoredWeights, renamer
from mmtool.core.storage import fs

log = logging.getLogger(__name__)


def load_config(checkpoint: Checkpoint) -> Any:
    """The config without quantization. Refuses unsupported schemes and adapters before the weights are fetched."""
    quantization_of(checkpoint)
    if checkpoint.adapter:
        Adapter(checkpoint.adapter)
    return plain_config(checkpoint)


def plain_config(checkpoint: Checkpoint) -> Any:
    """The config without its quantization settings. Does not check that the weights can be loaded."""
    from transformers import AutoConfig

    config = _from_folder(AutoConfig, checkpoint, checkpoint.small_files())
    for part in config, config.get_text_config(decoder=True):
        for key in CONFIG_KEYS:
            vars(part).pop(key, None)
    return config


def load_part(loader: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """Load a tokenizer or a processor, preferring the one saved with the adapter, if any."""
    folder = checkpoint.small_files()
    if checkpoint.adapter and fs.exists((adapter_folder := checkpoint.adapter.small_files()) / "tokenizer_config.json"):
        is_whole = fs.matching(adapter_folder, "*processor_config.json") or not fs.matching(
            folder, "*processor_config.json"
        )
        folder = adapter_folder if is_whole else folder
    return _from_folder(loader, checkpoint, folder, **options)


def _from_folder(loader: Any, checkpoint: Checkpoint, folder: Path, **options: Any) -> Any:
    with _explained(checkpoint):
        return loader.from_pretrained(folder, trust_remote_code=checkpoint.trust_remote_code, **options)


@dataclass(frozen=True)
class _Unread:
    """A lazy tensor. transformers reads a state dict's values by `[...]`, and converts them a few at a time."""

    weights: StoredWeights
    name: str

    def __getitem__(self, _: object) -> Tensor:
        return self.weights.mapped(self.name)


def load_model(loader: Any, checkpoint: Checkpoint, config: Any, runtime: Runtime, **options: Any) -> Any:
    """Load the model, with quantized weights dequantized and any adapter merged. `options` go to its constructor."""
    refuse_unless_held(checkpoint)
    folder = checkpoint.with_weights()
    options |= {"config": config, "dtype": runtime.dtype, "output_loading_info": True}
    options["use_kernels"] = False  # or transformers may fetch code from the hub, and run it
    with _explained(checkpoint):
        weights = StoredWeights(checkpoint)
        # Given the folder, transformers would apply its own quantizers and any adapter stored there.
        if weights.names and (weights.is_quantized or fs.exists(folder / ADAPTER_CONFIG)):
            is_auto = hasattr(loader, "from_config")
            kind = type(empty_model(loader, checkpoint, config, runtime.dtype)) if is_auto else loader
            unread = {name: _Unread(weights, name) for name in weights.names}
            model, report = kind.from_pretrained(None, state_dict=unread, **options)
        elif weights.is_quantized:
            raise MmtoolError(f"{checkpoint.base.name} has no safetensors files, and only those can be dequantized.")
        else:
            remote = checkpoint.trust_remote_code
            model, report = loader.from_pretrained(folder, trust_remote_code=remote, weights_only=True, **options)
        if missing := sorted(report["missing_keys"]):  # transformers would fill these with random numbers
            raise MmtoolError(f"The weights of {checkpoint.name} lack {len(missing)} tensors, such as {missing[0]}.")
        if checkpoint.adapter:
            log.info("Merging the adapter into %s.", checkpoint.base.name)
            _merge(Adapter(checkpoint.adapter), model, set(report["unexpected_keys"]))
        host.note_mapped(model.parameters())
        place(model, runtime.devices)
        return model.eval()


def _merge(adapter: Adapter, model: Any, left_out: set[str]) -> None:
    """`left_out` names the base's tensors for parts that were not built, such as a tower that is not needed."""
    tensors = model.state_dict(keep_vars=True)
    for name in adapter.bind(renamer(model), left_out | set(tensors)):
        if (old := tensors.pop(name, None)) is not None:
            new, (owner, _, attribute) = adapter.merged(name, old.detach()).to(old.dtype), name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)


def empty_model(loader: Any, checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Any:
    """A model with its parameters on the meta device. Its buffers, which no file holds, are computed as usual."""

    def emptied(_: torch.nn.Module, __: str, parameter: torch.nn.Parameter) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with _explained(checkpoint), register_module_parameter_registration_hook(emptied):
        remote = checkpoint.trust_remote_code
        return loader.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=remote).eval()


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except MmtoolError:
        raise
    except Exception as error:
        if _refused_remote_code(error):
            raise MmtoolError(
                f"The model {checkpoint.name} needs to run its own code. If you trust it, add --trust-remote-code."
            ) from error
        raise MmtoolError(f"Cannot load the model {checkpoint.name}: {describe(error)}") from error


def _refused_remote_code(error: Exception) -> bool:
    """Whether transformers refused to run remote code. It has no error class for that, but raises it in one place."""
    from transformers.dynamic_module_utils import resolve_trust_remote_code

    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is resolve_trust_remote_code.__code__ for frame, _ in frames)
