"""`mmtool.core.profile`."""

import os
import shlex
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from mmtool.core.compute.backends.devices import device_names, is_absent_gpu
from mmtool.core.compute.gpus import gpu_named
from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.memory import Budget
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import flag_of, require
from mmtool.core.flags.caption import EngineFlags, LocalCaptionFlags
from mmtool.core.flags.common import HardwareFlags, ListingFlags, ModelFlags
from mmtool.core.flags.declaration import Flags
from mmtool.core.flags.embed import EmbedFlags, ImageFlags
from mmtool.core.flags.profile import ProfileFlags, ProfilingFlags, ServingFlags
from mmtool.core.flags.segment import MappingFlags, SegmentFlags
from mmtool.core.loading.checkpoint import Checkpoint, ModelChoice
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.embed_family import EmbedFamily
from mmtool.core.registry.family import Family
from mmtool.core.registry.presets import preset_of
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import Segmenter
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.naming import expanded
from mmtool.core.sources.source import Files
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.layout import layout_of
from mmtool.core.table.spec import Evolution
from mmtool.core.tasks.caption.engines.backend import ENGINES, most_images, plain_paths
from mmtool.core.tasks.caption.settings import CaptionSettings, caption_flags
from mmtool.core.tasks.profile.captioner import CaptionProfiler
from mmtool.core.tasks.profile.encoder import EmbedProfiler
from mmtool.core.tasks.profile.meters import Stopwatch
from mmtool.core.tasks.profile.result import Profile, check_replaceable, claimed, write_profile
from mmtool.core.tasks.profile.segmenter import SegmentProfiler
from mmtool.core.tasks.profile.serving.model import is_language_model
from mmtool.core.tasks.profile.serving.profiler import ServingProfiler, is_format_name
from mmtool.core.tasks.segment.settings import SegmentSettings

_APPLICABLE: dict[str, tuple[type[Flags], ...]] = {
    "caption": (LocalCaptionFlags, EngineFlags, ListingFlags),
    "segment": (ModelFlags, HardwareFlags, MappingFlags, ListingFlags),
    "embed": (ModelFlags, HardwareFlags, ImageFlags, ListingFlags),
    "serve": (ModelFlags, HardwareFlags, ServingFlags),
}


@ProfileFlags.keywords_of
def profile(
    sources: AnyPath | Iterable[AnyPath] = (), output: AnyPath | None = "profile.parquet", **keywords: Any
) -> Profile:
    """Predict and measure a job's memory and speed, by batch size. With no sources, for worst-case dummy input.

    Each keyword is the `mmtool profile` flag of the same name. For a language model, or with
    `context`, `concurrency`, `tensor_parallel` or `vllm_args`, it sizes a deployment instead.
    """
    for name in keywords:
        require(name in ProfileFlags.declared(), f"{flag_of(name)} does not apply to a profile.")
    if gpu := gpu_named(keywords["gpu"]) if keywords.get("gpu") else None:
        is_alone = keywords.get("device", "auto") in ("auto", "cuda") and keywords.get("memory") is None
        require(is_alone, "--gpu stands for --device and --memory, so leave those out.")
        keywords |= {"estimate": True, "device": "cuda", "memory": f"{gpu.gib}GiB"}
    if preset := preset_of(keywords.get("model")):
        keywords["model"] = preset.model
    flags = ProfileFlags.from_keywords(keywords)
    estimate, trace = flags.estimate, flags.trace
    job_keywords = {name: value for name, value in keywords.items() if name not in ProfilingFlags.declared()}
    named = [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    named = [os.fspath(name) for name in expanded(named)]
    for name in named:
        if name != "-" and "://" not in name:
            Files(os.path.expanduser(name))
    require(not (estimate and trace), "--estimate runs nothing, so there is nothing for --trace.")
    layout = None if output is None else layout_of(output)
    guard = OutputGuard([layout, trace])
    guard.check(*map(os.path.expanduser, named))
    if flags.engine in ENGINES:
        return _for_engine(_applicable(job_keywords, "caption"), named, guard)
    with claimed(layout, flags.overwrite) as stored:
        choice, hardware = (
            ModelChoice(flags.model, flags.revision, flags.trust_remote_code, flags.config),
            replace(Hardware.parse(flags), proof="never" if estimate else "if it fits"),
        )
        checkpoint = registry.find(choice, Family)  # type: ignore[type-abstract]
        command = _command_for(checkpoint, flags)
        job_keywords = {"model": flags.model} | _applicable(job_keywords, command)
        if gpu or (estimate and is_absent_gpu(hardware.device)):
            require(
                hardware.memory, "To estimate for a GPU that is not here, name it with --gpu, or give its --memory."
            )
            require(hardware.precision != "int8", "--precision int8 is for CPUs.")
            hardware = replace(hardware, on_remote_gpus=True, remote_bfloat16=not gpu or gpu.has_bfloat16)
        profiler: CaptionProfiler | SegmentProfiler | EmbedProfiler | ServingProfiler
        if command == "serve":
            require(not named, "A deployment is sized by --context and --concurrency, and takes no sources.")
            profiler = ServingProfiler(checkpoint, hardware, ServingFlags.within(flags), gpu)
            settings, evolution, listing = profiler.settings, Evolution(), None
        else:
            if command == "caption":
                captioning = replace(CaptionSettings.of(caption_flags(job_keywords)), hardware=hardware)
                profiler = CaptionProfiler(captioning, named, flags.null, keywords.get("frames", 1), guard)
            elif command == "embed":
                profiler = EmbedProfiler(EmbedFlags.from_keywords(job_keywords), hardware, named, guard)
            else:
                segmenting = replace(SegmentSettings.of(SegmentFlags.from_keywords(job_keywords)), hardware=hardware)
                profiler = SegmentProfiler(segmenting, named, flags.null, guard)
            spec, listing = profiler.task.tables[0], profiler.listing
            settings, evolution = dict(spec.settings), spec.evolution
        footer, precision = (
            {**settings, "command": "profile", "of": command, "estimate": estimate},
            settings["precision"],
        )
        # What `auto` means may differ between machines and releases, and the same command must still work.
        same = {"precision": precision} if hardware.precision == "auto" else {}
        same |= {name: footer.get(name) for name in ("kernels", "stop_on_loop") if name not in keywords}
        check_replaceable(stored and {**evolution.upgraded(stored, footer), **same}, footer, layout)
        if hardware.on_remote_gpus:
            first, *others = map(torch.device, device_names(hardware.device))
            runtime = Runtime(first, precision, tuple(others))
        else:
            runtime = hardware.runtime(precision)
        budget = hardware.memory if estimate and hardware.memory else Budget.of(hardware, runtime.backend).total
        result = Profile(
            checkpoint.name, runtime.precision, gpu.name if gpu else runtime.device_names, estimate, budget
        )
        watch = Stopwatch(runtime.backend)
        with listing.items() if listing else nullcontext() as listed:
            profiler.run(listed and islice(listed, flags.limit), runtime, watch, result)
        if result.recommended and command != "serve":
            words, advised = (
                ["mmtool", command, *(named or ["SOURCE"])],
                job_keywords | {"batch_size": result.recommended},
            )
            result.command = ProfileFlags.command_line(words, advised)
        if trace is not None:
            watch.write_trace(Path(trace).expanduser())
        if layout:
            write_profile(layout, footer, result)
    return result


def _for_engine(keywords: dict[str, Any], named: list[str], guard: OutputGuard) -> Profile:
    """An engine sizes itself, so nothing is measured or stored. It need not be installed."""
    settings = CaptionSettings.of(flags := caption_flags(keywords))
    sources, choice = settings.open(named, guard, null=flags.null).sources if named else [], settings.engine
    assert choice
    engine = ENGINES[choice.name](choice, settings.model, settings.hardware, settings.generation, None)
    images = most_images(engine, settings.inputs, plain_paths(sources))
    command = shlex.join([*map("=".join, engine.devices().items()), *engine.command(images)])
    return Profile(engine.checkpoint.name, flags.precision, flags.device, True, 0, engine_command=command)


def _applicable(keywords: dict[str, Any], command: str) -> dict[str, Any]:
    """A flag of another command is refused, unless it has its default."""
    names, defaults = {name for group in _APPLICABLE[command] for name in group.declared()}, ProfileFlags()
    purpose = "sizing a deployment" if command == "serve" else f"profiling `{command}`"
    for name, value in keywords.items():
        require(name in names or value == getattr(defaults, name), f"{flag_of(name)} does not apply to {purpose}.")
    return {name: value for name, value in keywords.items() if name in names}


def _command_for(checkpoint: Checkpoint, flags: ProfileFlags) -> str:
    def is_for(base: type[Family]) -> bool:
        return any(family.accepts(checkpoint.config) for family in registry.families(base).values())

    if is_for(Segmenter):  # type: ignore[type-abstract]
        return "segment"
    if is_for(EmbedFamily) and not is_for(CaptionFamily):  # type: ignore[type-abstract]
        return "embed"
    asking = flags.context, flags.concurrency, flags.tensor_parallel, flags.vllm_args
    is_asked = any(value is not None for value in asking) or is_format_name(flags.kv_cache)
    is_text_only = not is_for(CaptionFamily) and is_language_model(checkpoint.config)  # type: ignore[type-abstract]
    return "serve" if is_asked or is_text_only else "caption"
