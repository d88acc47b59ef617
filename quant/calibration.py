"""From the settings to a finished output folder."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from mmtool.core.compute.precision import PrecisionTraits, overflows_float16, resolve_precision
from mmtool.core.loading.checkpoint import model_aliases, model_settings
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.resolving import find_checkpoint
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import FORMAT_VERSION, Evolution, check_settings
from mmtool.quant.data.batches import Batcher
from mmtool.quant.data.records import Reader
from mmtool.quant.data.samples import Collector, Sample
from mmtool.quant.evaluation import evaluate
from mmtool.quant.output import exports
from mmtool.quant.output.folder import OutputFolder
from mmtool.quant.output.plot import write_plot
from mmtool.quant.output.tables import Ranges, read_ranges, write_tables
from mmtool.quant.settings import ADDED_SETTINGS, CalibrationSettings
from mmtool.quant.streaming.layers import LayerByLayer, begin, ranges_of
from mmtool.quant.streaming.model import StreamedModel
from mmtool.quant.streaming.replay import Replayer
from mmtool.quant.streaming.sizing import Sizing
from mmtool.quant.streaming.workspace import Progress, Workspace
from mmtool.quant.target_model import TargetModel

log = logging.getLogger(__name__)


def calibrate_into(
    folder: OutputFolder, settings: CalibrationSettings, on_layer: Callable[[int, int], None]
) -> dict[str, Any]:
    """Returns the report. A calibration that is already finished is only exported."""
    checkpoint = find_checkpoint(settings.model, CaptionFamily, folder.stored)  # type: ignore[type-abstract]
    if folder.stored is not None:
        settings = replace(settings, data=replace(settings.data, video=folder.stored.get("video", "frames")))
    target = TargetModel(checkpoint, settings.data.detail, settings.data.max_pixels)
    heads = getattr(target.text_config, "num_key_value_heads", None) or target.text_config.num_attention_heads
    exports.check_model(settings.engines, checkpoint, heads, settings.tensor_parallel)
    reader = Reader(settings.selection, settings.data.text_column, target.family is not None, settings.null)
    collector = Collector(target, reader, settings.data)
    chosen, unseen = collector.split(settings.sources or _packaged(target), settings.held_out)
    traits = PrecisionTraits(overflows_float16=overflows_float16(checkpoint.config))
    footer: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "command": "calibrate-kv",
        **model_settings(checkpoint, folder.stored),
        "precision": resolve_precision(settings.hardware, (folder.stored or {}).get("precision"), lambda: traits),
        **asdict(settings.scheme),
        **settings.data.settings(),
        "sources": digest(*(sample.identity for sample in chosen)),
        "eval": None if settings.held_out is None else digest(*(sample.identity for sample in unseen)),
    }
    upgraded = partial(
        Evolution(added_settings=ADDED_SETTINGS, aliases=model_aliases(checkpoint)).upgraded, wanted=footer
    )
    if folder.stored is not None:
        check_settings({name: upgraded(folder.stored).get(name) for name in footer}, footer, folder.path)
    report: dict[str, Any] | None = folder.report
    if report is None:
        progress = folder.progress if folder.progress and upgraded(folder.progress.settings) == footer else None
        splits = {"calibration": chosen, "held-out": unseen}
        ranges, findings = _calibrate(target, settings, footer, folder.path, splits, progress, on_layer)
        report = {**footer, "packaged_samples": not settings.sources, "skipped": collector.problems, **findings}
        folder.discard_results()
        write_tables(folder.path, footer, settings.scheme, ranges)
        write_plot(folder.path / "ranges.png", ranges)
        folder.write_report(report)
    else:
        log.info("This calibration is already finished.")
    Workspace(folder.path).clear()
    prefixes = {int(layer): name for layer, name in report["attention_modules"].items()}
    finished = exports.Export(checkpoint, settings.scheme, read_ranges(folder.path), prefixes, settings.tensor_parallel)
    for engine in settings.engines:
        log.info("Exported and checked %s.", finished.write(engine, folder.path))
    return report


@torch.no_grad()
def _calibrate(
    target: TargetModel,
    settings: CalibrationSettings,
    footer: dict[str, Any],
    output: Path,
    splits: Mapping[str, Sequence[Sample]],
    progress: Progress | None,
    on_layer: Callable[[int, int], None],
) -> tuple[Ranges, dict[str, Any]]:
    """Returns each layer's ranges, and the report's measured entries."""
    runtime, bits = settings.hardware.runtime(footer["precision"]), settings.scheme.bits
    log.info("Reading %s layer by layer (%s on %s).", target.checkpoint.name, runtime.precision, runtime.device)
    streamed = target.open(runtime)
    sizing = Sizing(streamed, target.text_config, settings.hardware)
    sizing.rows(max(2, *(len(sample.ids) for samples in splits.values() for sample in samples)))
    replayer, workspace = Replayer(streamed), Workspace(output, runtime.device)
    if progress is None:
        batcher = Batcher(streamed, replayer, target.family, settings.data, sizing)
        progress = begin(workspace, footer, {name: batcher.batches(own) for name, own in splits.items()})
    LayerByLayer(streamed, replayer, settings.scheme, workspace, progress).run(on_layer)
    ranges = ranges_of(progress)
    values = sum(seen.low.numel() for pair in ranges.values() for seen in pair)
    findings = {
        "calibration": {"samples": len(splits["calibration"]), "tokens": progress.tokens["calibration"]},
        "held_out": {"samples": len(splits["held-out"]), "tokens": progress.tokens["held-out"]},
        "bits_per_value": bits,
        "cache_bytes_per_token": values * bits // 8,
        "cache_bytes_per_token_16_bit": values * 2,
        "attention_modules": {str(n): _stored_name(streamed, module) for n, module in replayer.attention.items()},
    }
    if splits["held-out"]:
        findings |= evaluate(replayer, workspace, progress, sizing.scored_positions)
    return ranges, findings


def _packaged(target: TargetModel) -> list[str]:
    log.warning("This runs on a few packaged samples. Real calibration needs your own data: name it as a source.")
    return [str(files("mmtool.samples") / name) for name in (["text", "photos"] if target.family else ["text"])]


def _stored_name(streamed: StreamedModel, module: torch.nn.Module) -> str:
    """The module's name in the checkpoint's files, which can differ from its place in transformers' model."""
    own = streamed.names[module]
    for name in streamed.weights.under(own):
        if (key := streamed.weights.stored.get(name, "")).endswith(ending := name.removeprefix(own)):
            return key.removesuffix(ending)
    return own
