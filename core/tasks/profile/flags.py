"""The keywords of `caption` and `segment` that `profile` takes, and the settings that they stand for."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import flag_of, require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.defaults import DEFAULT_TILE
from mmtool.core.storage.fs import AnyPath
from mmtool.core.tasks.caption.flags import CaptioningFlags, settings_of
from mmtool.core.tasks.caption.settings import CaptionSettings
from mmtool.core.tasks.profile.serving.profiler import ServingOptions
from mmtool.core.tasks.segment.labels import Labels
from mmtool.core.tasks.segment.options import SegmentOptions, band_list
from mmtool.core.tasks.segment.outputs import Outputs
from mmtool.core.tasks.segment.refinements import Refinements
from mmtool.core.tasks.segment.settings import SegmentSettings


class CaptionFlags(CaptioningFlags, total=False):
    null: bool
    limit: int | None
    keep: str | Iterable[str]
    save_features: AnyPath | None
    prefix: str
    suffix: str
    overwrite_sidecars: bool


class SegmentFlags(TypedDict, total=False):
    revision: str | None
    trust_remote_code: bool
    device: str
    precision: str
    batch_size: int | str
    memory: int | str | None
    null: bool
    limit: int | None
    config: AnyPath | None
    terratorch_version: str | None
    masks: AnyPath
    bands: str | Iterable[str | int] | None
    scale: float | None
    offset: float | None
    tile: int
    overlap: int | None
    coords: bool | None
    probabilities: bool
    polygons: AnyPath | None
    preview: bool
    labels: AnyPath | None
    cloud_mask: AnyPath | bool | None
    aoi: AnyPath | Sequence[float] | None
    baseline: AnyPath | None
    threshold: str | float | None
    min_area: float | None
    allow_remote_vrt: bool
    allow_private_urls: bool
    zones: AnyPath | None


class ServingFlags(TypedDict, total=False):
    context: int | None
    concurrency: int | None
    tensor_parallel: int | None


_ON_BY_DEFAULT = ("cloud_mask", "coords", "stop_on_loop")
_FOR_SERVING = {"revision", "trust_remote_code", "device", "precision", "batch_size", "memory", "kv_cache"}


class ProfileFlags(CaptionFlags, SegmentFlags, ServingFlags, total=False):
    """Which of them apply depends on the model."""


def check_flags(flags: ProfileFlags, command: str) -> None:
    known = (CaptionFlags if command == "caption" else SegmentFlags).__optional_keys__
    known = ServingFlags.__optional_keys__ | _FOR_SERVING if command == "serve" else known
    purpose = "sizing a deployment" if command == "serve" else f"profiling `{command}`"
    for name in flags:
        require(name in known, f"{flag_of(name)} does not apply to {purpose}.")


def model_of(model: AnyPath, flags: ProfileFlags) -> ModelChoice:
    return ModelChoice(model, flags.get("revision"), flags.get("trust_remote_code", False), flags.get("config"))


def hardware_of(flags: ProfileFlags) -> Hardware:
    device, precision = flags.get("device", "auto"), flags.get("precision", "auto")
    return Hardware.parse(device, precision, flags.get("batch_size", "auto"), flags.get("memory"))


def caption_settings(model: ModelChoice, hardware: Hardware, flags: CaptionFlags) -> CaptionSettings:
    sidecar_flags = flags.get("prefix") or flags.get("suffix") or flags.get("overwrite_sidecars")
    require(not sidecar_flags, "--prefix, --suffix and the like need --sidecar, and a profile writes none.")
    saves_features = flags.get("save_features") is not None
    settings = settings_of(model.model, flags, keep=flags.get("keep", ()), saves_features=saves_features)
    if settings.generation.choices:  # scoring costs about as much as an answer of one token
        settings = replace(settings, generation=replace(settings.generation, choices=(), max_new_tokens=1))
    return replace(settings, hardware=hardware)


def segment_settings(model: ModelChoice, hardware: Hardware, flags: SegmentFlags) -> SegmentSettings:
    options = SegmentOptions(
        bands=band_list(flags.get("bands")),
        scale=flags.get("scale"),
        offset=flags.get("offset"),
        tile=flags.get("tile", DEFAULT_TILE),
        overlap=flags.get("overlap"),
        coords=flags.get("coords"),
        terratorch_version=flags.get("terratorch_version"),
    )
    labels = flags.get("labels")
    return SegmentSettings(
        model,
        hardware,
        options,
        Outputs(os.path.expanduser(flags.get("masks", "masks"))),
        Refinements.parse(
            flags.get("cloud_mask"),
            flags.get("aoi"),
            flags.get("baseline"),
            flags.get("threshold"),
            flags.get("min_area"),
            flags.get("allow_remote_vrt", False),
        ),
        labels=None if labels is None else Labels(os.path.expanduser(labels)),
        allow_private_urls=flags.get("allow_private_urls", False),
    )


def serving_options(flags: ProfileFlags) -> ServingOptions:
    return ServingOptions(
        flags.get("context"), flags.get("concurrency"), flags.get("tensor_parallel"), flags.get("kv_cache")
    )


def command_line(command: str, sources: list[str], flags: Mapping[str, object]) -> str:
    words = ["mmtool", command, *(sources or ["SOURCE"])]
    for name, value in flags.items():
        if name == "bands" and isinstance(value, Iterable):
            value = ",".join(band_list(value))
        if name == "choices" and isinstance(value, list | tuple):
            value = ",".join(f'"{choice}"' if "," in choice else choice for choice in value)
        if name == "aoi" and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if name == "schema" and isinstance(value, Mapping):
            value = json.dumps(value, ensure_ascii=False)
        if name == "cloud_mask" and value is True:
            continue
        if name in _ON_BY_DEFAULT and value is False:
            name, value = f"no_{name}", True
        for one in value if isinstance(value, list | tuple) else [value]:
            if one is not None and one is not False:
                words += [flag_of(name)] if one is True else [flag_of(name), str(one)]
    return shlex.join(words)
