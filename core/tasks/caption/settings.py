"""The flags of `mmtool caption`, parsed and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.sources.links import Links
from mmtool.core.sources.source import Source
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.staging import fetched
from mmtool.core.storage.urls import admit, is_url
from mmtool.core.tasks.caption.columns import ExtraColumns
from mmtool.core.tasks.caption.intake import Intake
from mmtool.core.tasks.caption.labels import label_types
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.server.client import Server
from mmtool.core.tasks.caption.sidecars import Sidecars

if TYPE_CHECKING:
    from mmtool.core.engine.quantized_cache import CacheFormat


@dataclass(frozen=True)
class DatasetOptions:
    image_columns: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    split: str | None = None
    subset: str | None = None
    links: Links = field(default_factory=Links)


@dataclass(frozen=True)
class CaptionSettings:
    model: ModelChoice
    hardware: Hardware
    generation: GenerationOptions
    dataset: DatasetOptions
    schema: AnswerSchema | None = None
    kv_cache: CacheFormat | None = None
    saves_features: bool = False
    sidecars: Sidecars | None = None
    server: Server | None = None
    intake: Intake = field(default_factory=Intake)

    def __post_init__(self) -> None:
        require(
            not self.sidecars or len(self.generation.prompt) == 1,
            "--sidecar holds one caption, so it takes one prompt.",
        )
        if self.sidecars:
            self.sidecars.check_hints(self.intake.hints)
        if self.generation.choices:
            require(not self.schema, "--schema does not apply with --choices.")
            require(not self.kv_cache, "--kv-cache does not apply with --choices.")
        if self.intake.clip_seconds:
            others: dict[str, object] = {"--sidecar": self.sidecars, "--save-features": self.saves_features}
            for flag, value in (others | {"--fetch-urls": self.dataset.links.fetch}).items():
                require(not value, f"{flag} does not apply with --clip-seconds.")
        if self.server:
            local_only = {
                "--save-features": self.saves_features,
                "--kv-cache": self.kv_cache,
                "--revision": self.model.revision,
                "--memory": self.hardware.memory,
            }
            for flag, value in local_only.items():
                require(not value, f"{flag} does not apply with --server.")
            automatic = self.hardware.precision == self.hardware.device == "auto"
            require(automatic, "--device and --precision do not apply with --server.")

    def extra_columns(self, sources: Sequence[Source]) -> ExtraColumns:
        optional = label_types(self.generation.choices) | self.intake.columns
        return ExtraColumns(self.dataset.keep, sources, self.schema.types if self.schema else {}, optional)


def open_kv_cache(folder: AnyPath | None) -> CacheFormat | None:
    """The formats live in `mmtool.quant`, which this package finds as it finds families."""
    if is_url(folder):
        url = admit(str(folder)).rstrip("/")
        folder = fetched(url if url.endswith(".parquet") else f"{url}/scales.parquet")
        require(fs.is_file(folder), f"There is no calibration at {url}.")
    return None if folder is None else entry_points(group="mmtool.kv_caches")["calibrated"].load()(folder)
