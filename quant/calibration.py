"""From the settings to a finished output folder."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from mmtool.core.compute.backends.coding import FORMATS, code_bytes
from mmtool.core.compute.hardware import PrecisionTraits, resolve_precision
from mmtool.core.errors import MmtoolError, require
from mmtool.core.loading.checkpoint import model_aliases, model_settings
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.registry import find_checkpoint
from mmtool.core.storage.names import digest
from mmtool.core.table import migrations
from mmtool.core.table.spec import Evolution, check_settings
from mmtool.quant.data.batches import Batcher
from mmtool.quant.data.joining import joined_length
from mmtool.quant.data.records import Reader
from mmtool.quant.data.samples import Collector, Sample
from mmtool.quant.evaluation import evaluate
from mmtool.quant.output import exports
from mmtool.quant.output.folder import OutputFolder
from mmtool.quant.output.plot import write_plot
from mmtool.quant.output.tables import compared_scales, read_ranges, write_scales, write_stats
from mmtool.quant.recommending import calibration_helps, mixtures, recommendation, vllm_caches
from mmtool.quant.rope import UNKNOWN
from mmtool.quant.settings import CalibrationSettings, Scheme
from mmtool.quant.statistics import LayerStatistics
from mmtool.quant.streaming.layers import CHOSEN, SCALE_ONE, LayerByLayer, begin, statistics_of
from mmtool.quant.streaming.model import StreamedModel
from mmtool.quant.streaming.replay import Replayer
from mmtool.quant.streaming.sizing import Sizing
from mmtool.quant.streaming.workspace import Progress, Workspace
from mmtool.quant.target_model import TargetModel
from mmtool.quant.vllm_caches import VllmCache

log = logging.getLogger(__name__)

Report = dict[str, Any]


def calibrate_into(folder: OutputFolder, settings: CalibrationSettings, on_layer: Callable[[int, int], None]) -> Report:
    """A calibration that is already finished is only exported."""
    checkpoint = find_checkpoint(settings.model, CaptionFamily, folder.stored)  # type: ignore[type-abstract]
    target = TargetModel(checkpoint, settings.data.detail, settings.data.max_pixels)
    exports.check_model(settings.engines, target, settings.scheme, settings.tensor_parallel)
    reader = Reader(settings.selection, settings.data.text_column, target.family is not None, settings.null)
    collector = Collector(target, reader, settings.data)
    chosen, held_out = collector.split(settings.sources or _packaged(target), settings.held_out)
    traits = PrecisionTraits.of(checkpoint.config)
    footer: Report = {
        "format_version": _version(settings.scheme),
        "command": "calibrate-kv",
        **model_settings(checkpoint, folder.stored),
        "precision": resolve_precision(settings.hardware, (folder.stored or {}).get("precision"), lambda: traits),
        **asdict(settings.scheme),
        **settings.data.settings(),
        "compare": settings.compare,
        "sources": digest(*(sample.identity for sample in chosen)),
        "eval": None if settings.held_out is None else digest(*(sample.identity for sample in held_out)),
    }
    upgraded = partial(Evolution(aliases=model_aliases(checkpoint)).upgraded, wanted=footer)
    if folder.stored is not None:
        flags = {name: value for name, value in footer.items() if name != "format_version"}
        stored = {name: upgraded(folder.stored).get(name) for name in flags}
        samples = {name: flags[name] for name in ("sources", "eval") if flags[name] and stored[name]}
        check_settings(stored | samples, flags, folder.path)
        require(
            stored == flags,
            f"{folder.path} was made from other samples. Name the same sources and any --eval again, "
            "or use another output or --overwrite.",
        )
    report: Report | None = folder.report
    if report is None:
        begun = folder.progress and migrations.upgraded(folder.progress.settings, folder.path)
        progress = folder.progress if begun and upgraded(begun) == footer else None
        progress, measured, variants = _calibrate(
            target, settings, footer, folder.path, (chosen, held_out), progress, on_layer
        )
        folder.discard_results()
        report = {**footer, "packaged_samples": not settings.sources, "skipped": collector.problems, **measured}
        report |= _write_results(folder.path, footer, target, settings, progress, variants)
    else:
        log.info("This calibration is already finished.")
    if settings.compare:
        report = report | recommendation(report, settings.max_kl)
    if report != folder.report:
        folder.write_report(report)
    Workspace(folder.path).clear()
    for engine in settings.engines:
        log.info("Exported and checked %s.", _export(report, target, settings, folder.path).write(engine, folder.path))
    return report


def _version(scheme: Scheme) -> int:
    return migrations.ROTATED_CACHE_FORMAT if scheme.is_rotated else migrations.STATIC_CACHE_FORMAT


@torch.no_grad()
def _calibrate(
    target: TargetModel,
    settings: CalibrationSettings,
    footer: Report,
    output: Path,
    samples: tuple[Sequence[Sample], Sequence[Sample]],
    progress: Progress | None,
    on_layer: Callable[[int, int], None],
) -> tuple[Progress, Report, dict[str, Report]]:
    """Also returns the report's entries that are common to all schemes, and each variant's scores."""
    runtime, (chosen, held_out) = settings.hardware.runtime(footer["precision"]), samples
    log.info("Reading %s layer by layer (%s on %s).", target.checkpoint.name, runtime.precision, runtime.device)
    streamed = target.open(runtime)
    sizing = Sizing(streamed, target.text_config, settings.hardware)
    sizing.rows(max(2, *(len(sample.ids) for sample in [*chosen, *held_out])))
    replayer, workspace = Replayer(streamed), Workspace(output, runtime.device)
    emulated = vllm_caches(settings, target) if held_out else []
    if progress is None:
        batcher, start = Batcher(streamed, replayer, target.family, settings.data, sizing), []
        with suppress(MmtoolError):  # token ids need no tokenizer
            start = target.start_tokens if len(held_out) > 1 else []
        length = joined_length(max(len(sample.ids) for sample in chosen), target.context)
        splits = {"calibration": batcher.batches(chosen), "held-out": batcher.with_joined(held_out, length, start)}
        progress = begin(workspace, footer, {**splits})
    if not progress.next:
        progress.emulated = [cache.name for cache in emulated]
    emulated = [cache for cache in emulated if cache.name in progress.emulated]
    schemes = {CHOSEN: settings.scheme, **settings.others}
    fp8 = settings.scheme if settings.scheme.format == "fp8" else Scheme()
    vllm_scheme = fp8 if exports.takes_scales(target.checkpoint) else None
    layers = LayerByLayer(streamed, replayer, schemes, target.latent_size, workspace, progress, emulated, vllm_scheme)
    layers.run(on_layer)
    progress.longest = progress.longest or progress.tokens["calibration"] // len(chosen)
    modules = {layer: _stored_name(streamed, module) for layer, module in replayer.attention.items()}
    for layer, source in target.shared_layers.items():
        inner = streamed.names[replayer.attention[source]].removeprefix(f"{streamed.names[streamed.layers[source]]}.")
        modules[layer] = _stored_name(streamed, streamed.layers[layer].get_submodule(inner))
    measured = {
        "calibration": {"samples": len(chosen), "tokens": progress.tokens["calibration"]},
        "held_out": {"samples": len(held_out), "tokens": progress.tokens["held-out"]},
        "calibrated_length": progress.longest,
        "attention_modules": {str(layer): modules[layer] for layer in sorted(modules)},
    }
    if not held_out:
        return progress, measured, {}
    scores_of = partial(evaluate, replayer, workspace, progress, at_once=sizing.scored_positions)
    common, variants = scores_of([*progress.clipped, *(cache.name for cache in emulated)])
    if settings.compare and (mixed := list(mixtures(emulated, variants, settings.max_kl))):
        log.info("Trying more bits for some layers, or for the keys, in the formats over --max-kl.")
        layers.run_further(mixed, on_layer)
        variants |= scores_of([cache.name for cache in mixed])[1]
        emulated += mixed
    entries = [_emulated_entry(cache, progress, vllm_scheme is not None) | variants[cache.name] for cache in emulated]
    return progress, measured | common | ({"vllm": entries} if entries else {}), variants


def _emulated_entry(cache: VllmCache, progress: Progress, has_scales: bool) -> Report:
    shapes = {layer: [low.shape for low, _ in pair] for layer, pair in progress.ranges.items()}
    size = sum(cache.token_bytes(layer, own) for layer, own in shapes.items())
    values = sum(math.prod(shape) for own in shapes.values() for shape in own)
    return {
        **asdict(cache),
        "exact_layers": list(cache.exact_layers),
        "flags": cache.flags,
        "needs_export": has_scales and cache.format == "fp8",
        "bits_per_value": round(8 * size / values, 3),
        "cache_bytes_per_token": size,
    }


def _write_results(
    output: Path,
    footer: Report,
    target: TargetModel,
    settings: CalibrationSettings,
    progress: Progress,
    variants: Mapping[str, Report],
) -> Report:
    """Write the tables and the plot. Returns the report's entries for the schemes."""
    layers = {layer: statistics_of(progress, layer, target.latent_size) for layer in progress.ranges}
    if any(UNKNOWN in statistics.ropes for statistics in layers.values()):
        log.warning(
            "This model's rotary embedding is of an unknown kind, so its keys are not centred. That costs accuracy."
        )
    # One set of angles serves all layers, unless the model has a RoPE for each type of layer.
    by_type = set(target.layer_types) & set(getattr(target.text_config, "rope_parameters", None) or ())
    widths = {target.layer_types[n] if by_type else "": width for n, width in progress.turning.items() if width}
    schemes, comparison, report = {CHOSEN: settings.scheme, **settings.others}, [], Report()
    for name, scheme in schemes.items():
        sizes = scheme_sizes(scheme, layers, 2 * sum(widths.values()), progress.longest)
        scheme_settings = {"format_version": _version(scheme), **asdict(scheme), "calibrated_length": progress.longest}
        file = "scales.parquet" if name == CHOSEN else compared_scales(name)
        write_scales(output / file, {**footer, **scheme_settings, **sizes}, scheme, layers, target.shared_layers)
        report = report or sizes | variants.get(name, {})
        if settings.compare:
            comparison.append(compared(scheme, sizes | variants[name], exports.engines_for(target, scheme), file))
    ranges = {layer: statistics.ranges for layer, statistics in layers.items()}
    write_stats(output / "stats.parquet", footer, ranges)
    curves = {str(scheme): variants[name]["kl_by_position"] for name, scheme in schemes.items() if name in variants}
    write_plot(output / "ranges.png", ranges, curves, progress.longest)
    if SCALE_ONE in variants:
        report["scale_one"] = variants[SCALE_ONE]
        report["calibration_helps"] = calibration_helps(report)
    return report | ({"comparison": comparison} if comparison else {})


def _export(report: Report, target: TargetModel, settings: CalibrationSettings, output: Path) -> exports.Export:
    ranges = {
        layer: LayerStatistics(pair, is_latent=pair[0].low.shape == (1, target.latent_size)).ranges_for(settings.scheme)
        for layer, pair in read_ranges(output).items()
    }
    ranges |= {layer: ranges[source] for layer, source in target.shared_layers.items()}
    prefixes = {int(layer): name for layer, name in report["attention_modules"].items()}
    return exports.Export(target.checkpoint, settings.scheme, ranges, prefixes, settings.tensor_parallel)


def _packaged(target: TargetModel) -> list[str]:
    log.warning("This runs on a few packaged samples. Real calibration needs your own data: name it as a source.")
    return [str(files("mmtool.samples") / name) for name in (["text", "photos"] if target.family else ["text"])]


def _stored_name(streamed: StreamedModel, module: torch.nn.Module) -> str:
    """The module's name in the checkpoint's files, which can differ from its place in transformers' model."""
    module_name = streamed.names[module]
    for name in streamed.weights.under(module_name):
        if (key := streamed.weights.stored.get(name, "")).endswith(ending := name.removeprefix(module_name)):
            return key.removesuffix(ending)
    return module_name


def scheme_sizes(
    scheme: Scheme, layers: Mapping[int, LayerStatistics], angle_bytes: int, length: int
) -> dict[str, Any]:
    """The rotated scheme also stores RoPE's angles, and a first token in float32, which `length` tokens share."""
    shapes = [value_range.low.shape for statistics in layers.values() for value_range in statistics.ranges]
    kind, values = FORMATS[scheme.format] if scheme.is_rotated else scheme.format, sum(map(math.prod, shapes))
    size = sum(heads * code_bytes(kind, channels) for heads, channels in shapes) + angle_bytes * scheme.is_rotated
    size += math.ceil(4 * values / length) * scheme.is_rotated
    bits = round(8 * size / values, 3)
    return {"bits_per_value": bits, "cache_bytes_per_token": size, "cache_bytes_per_token_16_bit": 2 * values}


def compared(scheme: Scheme, entries: Mapping[str, Any], engines: list[str], scales: str) -> dict[str, Any]:
    return {**asdict(scheme), **entries, "engines": engines, "scales": scales}
