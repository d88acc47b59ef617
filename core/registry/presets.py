"""Presets: a caption model under a short name, with the settings that it was trained for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any

PRESET_ENTRY_POINTS = "mmtool.presets"


@dataclass(frozen=True)
class Preset:
    model: str
    """The hub id. Naming that has the same effect as the short name."""
    flags: Mapping[str, Any]
    """Defaults for keywords of `caption`."""
    reads_documents: bool = False
    request_fields: Mapping[str, Any] = field(default_factory=dict)
    """The default of `server_option`, where a server or vLLM runs the model."""


def preset_of(model: object) -> Preset | None:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    return _presets().get(name)


@cache
def _presets() -> dict[str, Preset]:
    by_name = {point.name: point.load() for point in entry_points(group=PRESET_ENTRY_POINTS)}
    return by_name | {preset.model: preset for preset in by_name.values()}
