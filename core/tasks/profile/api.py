"""`mmtool.core.profile`."""

import inspect
import os
import shlex
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from mmtool.core.compute.hardware import Hardware, Runtime
from mmtool.core.compute.memory import Budget
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.sources.source import Files
from mmtool.core.table.layout import layout_of
from mmtool.core.tasks.caption.api import caption, caption_job
from mmtool.core.tasks.caption.settings import DEFAULT_MODEL
from mmtool.core.tasks.profile.captioner import CaptionProfiler
from mmtool.core.tasks.profile.meters import Stopwatch
from mmtool.core.tasks.profile.result import Profile
from mmtool.core.tasks.profile.segmenter import SegmentProfiler
from mmtool.core.tasks.profile.survey import survey
from mmtool.core.tasks.profile.table import check_replaceable, claimed, write_profile
from mmtool.core.tasks.segment.api import segment, segment_job

AnyPath = str | os.PathLike[str]

_NOT_PROFILED = {"sources", "output", "on_row", "on_progress", "server", "ray", "shard", "sidecar", "report"}


def profile(
    sources: AnyPath | Iterable[AnyPath] = (),
    output: AnyPath | None = "profile.parquet",
    *,
    model: AnyPath = DEFAULT_MODEL,
    estimate: bool = False,
    trace: AnyPath | None = None,
    overwrite: bool = False,
    **options: Any,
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
    with claimed(layout, overwrite) as stored:
        command = _command_for(ModelChoice(model, options.get("revision"), config=options.get("config")))
        arguments = _arguments(command, {"model": model, **options})
        hardware = Hardware.parse(*(arguments[name] for name in ("device", "precision", "batch_size", "memory")))
        absent = estimate and hardware.device.startswith("cuda") and not torch.cuda.is_available()
        if absent:
            require(hardware.memory, "To estimate for a GPU that is not here, give its size with --memory.")
            require(hardware.precision != "int8", "--precision int8 is for CPUs.")
            arguments["precision"] = hardware.precision.replace("auto", "bfloat16")
        task, listing = (caption_job if command == "caption" else segment_job)(named or None, arguments)
        spec = task.tables(None)[0]
        runtime = Runtime(torch.device("cuda"), task.precision) if absent else hardware.runtime(task.precision)
        settings = {**spec.settings, "command": "profile", "of": command, "estimate": estimate}
        check_replaceable(stored, settings, layout)
        budget = hardware.memory if estimate and hardware.memory else Budget.of(hardware, runtime.device).total
        found = Profile(task.checkpoint.name, runtime.precision, str(runtime.device), estimate, budget)
        watch = Stopwatch(runtime.device)
        with listing.items() if listing else nullcontext() as listed:
            items = listed and islice(listed, arguments["limit"])
            if command == "segment":
                SegmentProfiler(task, runtime, items, watch, found).run()  # type: ignore[arg-type]
            else:
                seen = items and survey(items, arguments["frames"])
                CaptionProfiler(task, spec, runtime, seen, options.get("frames", 1), watch, found).run()  # type: ignore[arg-type]
        if found.recommended:
            found.command = _command_line(command, named, {"model": model, **options, "batch_size": found.recommended})
        if trace is not None:
            watch.write_trace(Path(trace).expanduser())
        if layout:
            write_profile(layout, settings, found)
    return found


def _command_for(choice: ModelChoice) -> str:
    checkpoint = registry.find(choice, SegmentFamily)  # type: ignore[type-abstract]
    config, families = checkpoint.config, registry.families(SegmentFamily)  # type: ignore[type-abstract]
    return "segment" if any(family.accepts(config) for family in families.values()) else "caption"


def _arguments(command: str, options: Mapping[str, Any]) -> dict[str, Any]:
    known = inspect.signature(caption if command == "caption" else segment).parameters
    for name in options:
        require(name in known and name not in _NOT_PROFILED, f"{_flag(name)} does not apply to profiling `{command}`.")
    return {name: parameter.default for name, parameter in known.items()} | dict(options)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _command_line(command: str, sources: list[str], options: Mapping[str, Any]) -> str:
    words = ["mmtool", command, *(sources or ["SOURCE"])]
    for name, value in options.items():
        if name == "bands" and not isinstance(value, str | None):
            value = ",".join(map(str, value))
        for one in value if isinstance(value, list | tuple) else [value]:
            if one is not None and one is not False:
                words += [_flag(name)] if one is True else [_flag(name), str(one)]
    return shlex.join(words)
