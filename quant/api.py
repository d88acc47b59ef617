"""`mmtool.quant.calibrate_kv`."""

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.options import GenerationOptions, several
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.defaults import DEFAULT_CAPTION_MODEL, DEFAULT_FRAMES, DEFAULT_PROMPT
from mmtool.core.registry.registry import registry
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.naming import HUB_PREFIX, expanded
from mmtool.core.sources.prompts import placeholders
from mmtool.core.sources.source import Files
from mmtool.core.storage.fs import AnyPath
from mmtool.quant.calibration import calibrate_into
from mmtool.quant.output import exports
from mmtool.quant.output.folder import check_apart, output_folder
from mmtool.quant.output.remote import staged
from mmtool.quant.settings import (
    DEFAULT_ANSWER_TOKENS,
    DEFAULT_EVAL_SAMPLES,
    DEFAULT_MAX_KL,
    DEFAULT_SAMPLES,
    DEFAULT_SEQ_LEN,
    CalibrationSettings,
    DataOptions,
    choose_scheme,
)


def calibrate_kv(
    sources: AnyPath | Iterable[AnyPath] = (),
    output: AnyPath = "kv-calibration",
    *,
    model: AnyPath = DEFAULT_CAPTION_MODEL,
    revision: str | None = None,
    trust_remote_code: bool = False,
    format: str = "fp8",
    granularity: str | None = None,
    symmetric: bool | None = None,
    samples: int = DEFAULT_SAMPLES,
    seq_len: int = DEFAULT_SEQ_LEN,
    eval: AnyPath | Iterable[AnyPath] = (),
    no_eval: bool = False,
    eval_samples: int = DEFAULT_EVAL_SAMPLES,
    compare: bool = False,
    max_kl: float = DEFAULT_MAX_KL,
    prompt: str | Iterable[str] = DEFAULT_PROMPT,
    max_new_tokens: int = DEFAULT_ANSWER_TOKENS,
    detail: str = "low",
    max_pixels: int | None = None,
    frames: int = DEFAULT_FRAMES,
    split: str | None = None,
    subset: str | None = None,
    text_column: str | None = None,
    image_column: str | Iterable[str] = (),
    export: str | Iterable[str] = (),
    tensor_parallel: int = 1,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | str = "auto",
    memory: int | str | None = None,
    null: bool = False,
    overwrite: bool = False,
    on_layer: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Calibrate KV-cache scales into a folder, or finish an earlier run into it. Returns report.json's content.

    Each keyword is the `mmtool calibrate-kv` flag of the same name. `on_layer` gets the layers done and their total.
    """
    engines, prompts = several(export), several(prompt)
    scheme = choose_scheme(format, granularity, symmetric, engines)
    exports.check_scheme(engines, scheme, tensor_parallel)
    GenerationOptions(
        prompts, max_new_tokens=max_new_tokens, detail=detail, frames=frames, max_pixels=max_pixels
    )  # checks
    held_out = _checked(eval)
    require(not (held_out and no_eval), "Give --eval or --no-eval, not both.")
    settings = CalibrationSettings(
        model=ModelChoice(model, revision, trust_remote_code),
        hardware=Hardware.parse(device, precision, batch_size, memory),
        scheme=scheme,
        data=DataOptions(
            samples, seq_len, eval_samples, prompts, max_new_tokens, detail, frames, text_column, max_pixels
        ),
        selection=Selection(
            several(image_column), tuple(placeholders(prompts)), split, subset, registry.decodable_files()
        ),
        sources=_checked(sources),
        held_out=None if no_eval else held_out,
        null=null,
        engines=engines,
        tensor_parallel=tensor_parallel,
        compare=compare,
        max_kl=max_kl,
    )
    is_remote = "://" in os.fspath(output)
    require(
        not is_remote or "vllm" not in engines, "--export vllm links to the model's files, so it needs a local folder."
    )
    with staged(os.fspath(output)) if is_remote else nullcontext(Path(output).expanduser()) as path:
        check_apart(path, [*settings.sources, *held_out], model)
        with output_folder(path, overwrite) as folder:
            return calibrate_into(folder, settings, on_layer or (lambda *_: None))


def _checked(sources: AnyPath | Iterable[AnyPath]) -> tuple[str, ...]:
    names = [os.path.expanduser(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    names = [os.fspath(name) for name in expanded(names)]
    return tuple(name if name == "-" or name.startswith(HUB_PREFIX) else Files(name).path for name in names)
