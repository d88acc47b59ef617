"""`mmtool.core.profile`."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Unpack

import torch

from mmtool.core.compute.backends.devices import device_names, is_absent_gpu
from mmtool.core.compute.memory import Budget
from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.defaults import DEFAULT_CAPTION_MODEL
from mmtool.core.registry.family import Family
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import Segmenter
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.naming import expanded
from mmtool.core.sources.source import Files
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.layout import layout_of
from mmtool.core.table.spec import Evolution
from mmtool.core.tasks.profile.captioner import CaptionProfiler
from mmtool.core.tasks.profile.flags import (
    ProfileFlags,
    ServingFlags,
    caption_settings,
    check_flags,
    command_line,
    hardware_of,
    model_of,
    segment_settings,
    serving_options,
)
from mmtool.core.tasks.profile.meters import Stopwatch
from mmtool.core.tasks.profile.result import Profile
from mmtool.core.tasks.profile.segmenter import SegmentProfiler
from mmtool.core.tasks.profile.serving.model import is_language_model
from mmtool.core.tasks.profile.serving.profiler import ServingProfiler, is_format_name
from mmtool.core.tasks.profile.table import check_replaceable, claimed, write_profile


def profile(
    sources: AnyPath | Iterable[AnyPath] = (),
    output: AnyPath | None = "profile.parquet",
    *,
    model: AnyPath = DEFAULT_CAPTION_MODEL,
    estimate: bool = False,
    trace: AnyPath | None = None,
    overwrite: bool = False,
    **options: Unpack[ProfileFlags],
) -> Profile:
    """Predict and measure a job's memory and speed, by batch size. With no sources, for worst-case dummy input.

    `options` are the keywords of `caption` or `segment`, whichever runs the model. For a language model, or with
    `context`, `concurrency` or `tensor_parallel`, it sizes a deployment instead.
    """
    named = [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    named = [os.fspath(name) for name in expanded(named)]
    for name in named:
        if name != "-" and "://" not in name:
            Files(os.path.expanduser(name))
    require(not (estimate and trace), "--estimate runs nothing, so there is nothing for --trace.")
    layout = None if output is None else layout_of(output)
    guard = OutputGuard([layout, trace])
    guard.check(*map(os.path.expanduser, named))
    with claimed(layout, overwrite) as stored:
        choice, hardware = model_of(model, options), hardware_of(options)
        checkpoint = registry.find(choice, Family)  # type: ignore[type-abstract]
        command = _command_for(checkpoint, options)
        check_flags(options, command)
        if estimate and is_absent_gpu(hardware.device):
            require(hardware.memory, "To estimate for a GPU that is not here, give its size with --memory.")
            require(hardware.precision != "int8", "--precision int8 is for CPUs.")
            hardware = replace(hardware, on_remote_gpus=True)
        profiler: CaptionProfiler | SegmentProfiler | ServingProfiler
        if command == "serve":
            require(not named, "A deployment is sized by --context and --concurrency, and takes no sources.")
            profiler = ServingProfiler(checkpoint, hardware, serving_options(options))
            settings, evolution, listing = profiler.settings, Evolution(), None
        else:
            null, frames = options.get("null", False), options.get("frames", 1)
            if command == "caption":
                profiler = CaptionProfiler(caption_settings(choice, hardware, options), named, null, frames, guard)
            else:
                profiler = SegmentProfiler(segment_settings(choice, hardware, options), named, null, guard)
            spec, listing = profiler.task.tables[0], profiler.listing
            settings, evolution = dict(spec.settings), spec.evolution
        footer, precision = (
            {**settings, "command": "profile", "of": command, "estimate": estimate},
            settings["precision"],
        )
        # What `auto` means may differ between machines and releases, and the same command must still work.
        same = {"precision": precision} if hardware.precision == "auto" else {}
        same |= {name: footer.get(name) for name in ("kernels", "stop_on_loop") if name not in options}
        check_replaceable(stored and {**evolution.upgraded(stored, footer), **same}, footer, layout)
        if hardware.on_remote_gpus:
            first, *others = map(torch.device, device_names(hardware.device))
            runtime = Runtime(first, precision, tuple(others))
        else:
            runtime = hardware.runtime(precision)
        budget = hardware.memory if estimate and hardware.memory else Budget.of(hardware, runtime.backend).total
        found = Profile(checkpoint.name, runtime.precision, runtime.device_names, estimate, budget)
        watch = Stopwatch(runtime.backend)
        with listing.items() if listing else nullcontext() as listed:
            profiler.run(listed and islice(listed, options.get("limit")), runtime, watch, found)
        if found.recommended and command != "serve":
            found.command = command_line(command, named, {"model": model, **options, "batch_size": found.recommended})
        if trace is not None:
            watch.write_trace(Path(trace).expanduser())
        if layout:
            write_profile(layout, footer, found)
    return found


def _command_for(checkpoint: Checkpoint, options: ProfileFlags) -> str:
    def is_for(base: type[Family]) -> bool:
        return any(family.accepts(checkpoint.config) for family in registry.families(base).values())

    if is_for(Segmenter):  # type: ignore[type-abstract]
        return "segment"
    is_asked = options.keys() & ServingFlags.__optional_keys__ or is_format_name(options.get("kv_cache"))
    is_text_only = not is_for(CaptionFamily) and is_language_model(checkpoint.config)  # type: ignore[type-abstract]
    return "serve" if is_asked or is_text_only else "caption"
