"""`mmtool.quant.calibrate_kv`."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.prompts import placeholders
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice, model_settings
from mmtool.core.sources.datasets.hugging_face import HUB_PREFIX
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.items import digest
from mmtool.core.sources.source import Files
from mmtool.core.table.spec import FORMAT_VERSION, check_settings
from mmtool.core.tasks.caption.settings import DEFAULT_FRAMES, DEFAULT_MODEL, DEFAULT_PROMPT, CaptionOptions, several
from mmtool.quant.calibration import Calibration
from mmtool.quant.data.records import Reader
from mmtool.quant.data.samples import Collector
from mmtool.quant.output import exports
from mmtool.quant.output.folder import output_folder
from mmtool.quant.output.tables import read_ranges
from mmtool.quant.settings import (
    DEFAULT_ANSWER_TOKENS,
    DEFAULT_EVAL_SAMPLES,
    DEFAULT_SAMPLES,
    DEFAULT_SEQ_LEN,
    DataOptions,
    Scheme,
)
from mmtool.quant.streaming.workspace import Workspace
from mmtool.quant.target_model import Subject

log = logging.getLogger(__name__)

AnyPath = str | os.PathLike[str]


def calibrate_kv(
    sources: AnyPath | Iterable[AnyPath] = (),
    output: AnyPath = "kv-calibration",
    *,
    model: AnyPath = DEFAULT_MODEL,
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
    prompt: str | Iterable[str] = DEFAULT_PROMPT,
    max_new_tokens: int = DEFAULT_ANSWER_TOKENS,
    detail: str = "low",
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
    finest = "tensor" if format == "fp8" or "aphrodite" in engines else "channel"
    scheme = Scheme(format, granularity or finest, format == "fp8" if symmetric is None else symmetric)
    exports.check_scheme(engines, scheme, tensor_parallel)
    CaptionOptions(prompts, max_new_tokens=max_new_tokens, detail=detail, frames=frames)
    options = DataOptions(samples, seq_len, eval_samples, prompts, max_new_tokens, detail, frames, text_column)
    hardware = Hardware.parse(device, precision, batch_size, memory)
    require(precision != "int8", "Calibration needs the model's own activations, so --precision int8 does not apply.")
    named, held_out = _checked(sources), _checked(eval)
    require(not (held_out and no_eval), "Give --eval or --no-eval, not both.")
    with output_folder(Path(output).expanduser(), overwrite) as folder:
        subject = Subject(ModelChoice(model, revision, trust_remote_code).find(folder.stored), detail)
        text = subject.text_config
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        exports.check_model(engines, subject.checkpoint.config, heads, tensor_parallel)
        selection = Selection(several(image_column), tuple(placeholders(prompts)), split, subset)
        collector = Collector(subject, Reader(selection, text_column, subject.family is not None, null), options)
        chosen, unseen = collector.split(named or _packaged(subject), None if no_eval else held_out)
        settings = {
            "format_version": FORMAT_VERSION,
            "command": "calibrate-kv",
            **model_settings(subject.checkpoint, folder.stored),
            "precision": hardware.settle_precision((folder.stored or {}).get("precision")),
            **asdict(scheme),
            **options.settings(),
            "sources": digest(*(sample.identity for sample in chosen)),
            "eval": None if no_eval else digest(*(sample.identity for sample in unseen)),
        }
        if folder.stored is not None:
            check_settings({name: folder.stored.get(name) for name in settings}, settings, folder.path)
        if (report := folder.report) is None:
            notes = {"packaged_samples": not named, "skipped": collector.problems}
            calibration = Calibration(subject, scheme, options, hardware, settings)
            report = calibration.run(
                folder, {"calibration": chosen, "held-out": unseen}, notes, on_layer or (lambda *_: None)
            )
        else:
            log.info("This calibration is already finished.")
        Workspace(folder.path).clear()
        prefixes = {int(layer): name for layer, name in report["attention_modules"].items()}
        finished = exports.Export(subject.checkpoint, scheme, read_ranges(folder.path), prefixes, tensor_parallel)
        for engine in engines:
            log.info("Exported and checked %s.", finished.write(engine, folder.path))
    return report


def _checked(sources: AnyPath | Iterable[AnyPath]) -> list[str]:
    names = [os.path.expanduser(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    return [name if name == "-" or name.startswith(HUB_PREFIX) else Files(name).path for name in names]


def _packaged(subject: Subject) -> list[str]:
    log.warning("This runs on a few packaged samples. Real calibration needs your own data: name it as a source.")
    return [str(files("mmtool.samples") / name) for name in (["text", "photos"] if subject.family else ["text"])]
