"""Loading through transformers, with its silent failures made loud."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import safe_open
from torch.nn.modules.module import register_module_parameter_registration_hook

from mmtool.core.compute.backends import host
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import MmtoolError, describe
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.storage import fs


def load_part(loader: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """A config, tokenizer or processor."""
    folder = checkpoint.small_files()
    with _explained(checkpoint):
        return loader.from_pretrained(folder, trust_remote_code=checkpoint.trust_remote_code, **options)


def load_model(loader: Any, checkpoint: Checkpoint, config: Any, runtime: Runtime) -> Any:
    folder = checkpoint.with_weights()
    with _explained(checkpoint):
        model, report = loader.from_pretrained(
            folder,
            config=config,
            dtype=runtime.dtype,
            trust_remote_code=checkpoint.trust_remote_code,
            weights_only=True,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):  # transformers would fill these with random numbers
            raise MmtoolError(f"The weights of {checkpoint.name} lack {len(missing)} tensors, such as {missing[0]}.")
        host.note_mapped(model.parameters())
        return model.to(runtime.device).eval()


def empty_model(loader: Any, checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Any:
    """With its parameters on the meta device, and its buffers, which no file holds, computed as usual."""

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
    """transformers has no error class for that, but raises it in one place."""
    from transformers.dynamic_module_utils import resolve_trust_remote_code

    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is resolve_trust_remote_code.__code__ for frame, _ in frames)


def stored_precision(checkpoint: Checkpoint) -> str | None:
    """The one floating-point type that the safetensors files hold, if they have just one. A config can misstate it."""
    kinds = set()
    with _explained(checkpoint):
        for path in fs.matching(checkpoint.with_weights(), "*.safetensors"):
            with safe_open(fs.local_path(path), "pt") as file:
                kinds |= {file.get_slice(name).get_dtype() for name in list(file.keys())}
    floats = {kind for kind in kinds if "F" in kind}
    return {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}.get(floats.pop()) if len(floats) == 1 else None
