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
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.defaults import DEFAULT_CAPTION_MODEL
from mmtool.core.registry.family import Family
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import Segmenter
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.source import Files
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.layout import layout_of
from mmtool.core.tasks.profile.captioner import CaptionProfiler
from mmtool.core.tasks.profile.flags import (
    ProfileFlags,
    caption_settings,
    check_flags,
    command_line,
    hardware_of,
    model_of,
    segment_settings,
)
from mmtool.core.tasks.profile.meters import Stopwatch
from mmtool.core.tasks.profile.result import Profile
from mmtool.core.tasks.profile.segmenter import SegmentProfiler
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

    `options` are the keywords of `caption` or `segment`, whichever runs the model.
    """
    named = [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    for name in named:
        if name != "-" and "://" not in name:
            Files(os.path.expanduser(name))
    require(not (estimate and trace), "--estimate runs nothing, so there is nothing for --trace.")
    layout = None if output is None else layout_of(output)
    guard = OutputGuard([layout, trace])
    guard.check(*map(os.path.expanduser, named))
    with claimed(layout, overwrite) as stored:
        choice, hardware = model_of(model, options), hardware_of(options)
        command = _command_for(choice)
        check_flags(options, command)
        if estimate and is_absent_gpu(hardware.device):
            require(hardware.memory, "To estimate for a GPU that is not here, give its size with --memory.")
            require(hardware.precision != "int8", "--precision int8 is for CPUs.")
            hardware = replace(hardware, on_remote_gpus=True)
        profiler: CaptionProfiler | SegmentProfiler
        if command == "caption":
            settings = caption_settings(choice, hardware, options)
            profiler = CaptionProfiler(settings, named, options.get("null", False), options.get("frames", 1), guard)
        else:
            profiler = SegmentProfiler(
                segment_settings(choice, hardware, options), named, options.get("null", False), guard
            )
        resolved, spec = profiler.model, profiler.task.tables[0]
        footer = {**spec.settings, "command": "profile", "of": command, "estimate": estimate}
        # What `auto` means may differ between machines and releases, and the same command must still work.
        same = {"precision": footer["precision"]} if hardware.precision == "auto" else {}
        check_replaceable(stored and {**spec.evolution.upgraded(stored, footer), **same}, footer, layout)
        if hardware.on_remote_gpus:
            first, *others = map(torch.device, device_names(hardware.device))
            runtime = Runtime(first, resolved.precision, tuple(others))
        else:
            runtime = hardware.runtime(resolved.precision)
        budget = hardware.memory if estimate and hardware.memory else Budget.of(hardware, runtime.backend).total
        found = Profile(resolved.checkpoint.name, runtime.precision, runtime.device_names, estimate, budget)
        watch = Stopwatch(runtime.backend)
        with profiler.listing.items() if profiler.listing else nullcontext() as listed:
            profiler.run(listed and islice(listed, options.get("limit")), runtime, watch, found)
        if found.recommended:
            found.command = command_line(command, named, {"model": model, **options, "batch_size": found.recommended})
        if trace is not None:
            watch.write_trace(Path(trace).expanduser())
        if layout:
            write_profile(layout, footer, found)
    return found


def _command_for(choice: ModelChoice) -> str:
    checkpoint = registry.find(choice, Family)  # type: ignore[type-abstract]
    config, families = checkpoint.config, registry.families(Segmenter)  # type: ignore[type-abstract]
    return "segment" if any(family.accepts(config) for family in families.values()) else "caption"
