"""The flags of `mmtool caption`, parsed and checked, and the sources opened with them."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import UsageError, require
from mmtool.core.flags.caption import CaptionFlags, EngineFlags, SamplingFlags
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.presets import preset_of
from mmtool.core.sources.datasets.features import StoredFeatures
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.prompts import placeholders
from mmtool.core.sources.source import Source
from mmtool.core.storage import fs
from mmtool.core.storage.cache import fetched
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import admit, is_url
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.caption.columns import ExtraColumns
from mmtool.core.tasks.caption.engines.backend import ENGINES
from mmtool.core.tasks.caption.engines.engine import EngineChoice
from mmtool.core.tasks.caption.labels import label_types, parse_choices
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.server.backend import ON_A_SERVER, UNCONFIRMED
from mmtool.core.tasks.caption.server.client import Server
from mmtool.core.tasks.caption.server.dialect import parse_server_options
from mmtool.core.tasks.caption.sidecars import Sidecars
from mmtool.core.tasks.inputs import InputSettings, with_stored_keep

if TYPE_CHECKING:
    from mmtool.core.engine.quantized_cache import CacheFormat

log = logging.getLogger(__name__)


def caption_flags(keywords: Mapping[str, Any], footer: Footer | None = None) -> CaptionFlags:
    """Recorded flags that are left out come from the table's `footer`, unless a flag that is given rules them out."""
    stored = {**footer, **(footer.get(UNCONFIRMED) or {})} if footer else {}
    keywords = _with_preset(keywords, stored)
    if stored.get("revision") == ON_A_SERVER and not keywords.get("server"):
        require("model" in keywords, "A server made this table. Add --server, or a model with -m.")
    if keywords.get("server"):
        stored["engine"] = None
    elif keywords.get("engine", stored.get("engine")) not in ENGINES:
        stored["server_option"] = None
    elif stored.get("engine") and stored["engine"] == keywords.get("engine", stored["engine"]):
        keywords = {"precision": stored["precision"], **keywords}
    if keywords.get("temperature") == 0:
        stored |= dict.fromkeys(SamplingFlags.declared())
    if keywords.get("choices") or stored.get("choices"):
        stored["stop_on_loop"] = False
    if keywords.get("redo") and stored.get("kv_cache") and not keywords.get("kv_cache"):
        log.warning("The table does not say where its --kv-cache is, so these rows are made without one.")
    return CaptionFlags.from_keywords(keywords if keywords.get("redo") else with_stored_keep(keywords, stored), stored)


def _with_preset(keywords: Mapping[str, Any], stored: Footer) -> Mapping[str, Any]:
    """The preset's settings are defaults, unless the table was made by its model and so has its own."""
    if not (preset := preset_of(keywords.get("model"))):
        return keywords
    is_served = keywords.get("server") or keywords.get("engine") == "vllm"
    defaults = {**preset.flags, **({"server_option": preset.request_fields} if is_served else {})}
    return {**({} if stored.get("model") == preset.model else defaults), **keywords, "model": preset.model}


@dataclass(frozen=True)
class CaptionSettings:
    model: ModelChoice
    hardware: Hardware
    generation: GenerationOptions
    inputs: InputSettings
    schema: AnswerSchema | None
    kv_cache: CacheFormat | None
    saves_features: bool
    sidecars: Sidecars | None
    server: Server | None
    engine: EngineChoice | None

    @classmethod
    def of(cls, flags: CaptionFlags, sidecars: Sidecars | None = None, *, adds_exif: bool = False) -> CaptionSettings:
        request_fields = parse_server_options(flags.server_option)
        EngineFlags.within(flags).check_values()
        engine = None
        if flags.engine and flags.engine in ENGINES:
            words = split_words(flags.engine_args, "--engine-args")
            engine = EngineChoice(flags.engine, words, flags.kv_cache, flags.server_timeout, request_fields)
        require(engine or not flags.engine_args, "--engine-args needs --engine vllm or --engine llama.cpp.")
        require(flags.server or engine or not request_fields, "--server-option needs --server or --engine.")
        choices = () if flags.choices == () else parse_choices(flags.choices)
        inputs = InputSettings.within(flags, placeholders=tuple(placeholders(flags.prompt)), adds_exif=adds_exif)
        preset = preset_of(flags.model)
        return cls(
            ModelChoice(flags.model, flags.revision, flags.trust_remote_code),
            Hardware.parse(flags),
            GenerationOptions.within(flags, system=flags.system or None, choices=choices),
            replace(inputs, reads_documents=bool(preset and preset.reads_documents)),
            None if flags.schema is None else AnswerSchema(flags.schema),
            open_kv_cache(flags.kv_cache),
            flags.save_features is not None,
            sidecars,
            None if flags.server is None else Server(flags.server, flags.server_timeout, request_fields),
            engine,
        )

    def __post_init__(self) -> None:
        if self.sidecars:
            require(len(self.generation.prompt) == 1, "--sidecar holds one caption, so it takes one prompt.")
            self.sidecars.check_hints(self.inputs.hints)
        if self.generation.choices:
            _refuse_with("--choices", {"--schema": self.schema, "--kv-cache": self.kv_cache})
        if self.inputs.clip_seconds:
            outputs = {"--sidecar": self.sidecars, "--save-features": self.saves_features}
            _refuse_with("--clip-seconds", {**outputs, "--fetch-urls": self.inputs.fetch_urls})
        if self.engine:
            others = {"--server": self.server, "--save-features": self.saves_features, "--memory": self.hardware.memory}
            _refuse_with("--engine", others)
        if self.server:
            local_only = {"--save-features": self.saves_features, "--kv-cache": self.kv_cache}
            _refuse_with(
                "--server", {**local_only, "--revision": self.model.revision, "--memory": self.hardware.memory}
            )
            automatic = self.hardware.precision == self.hardware.device == "auto"
            require(automatic, "--device and --precision do not apply with --server.")

    def open(
        self, named: Sequence[AnyPath | Source], guard: OutputGuard, *, null: bool = False, lazily: bool = False
    ) -> Listing:
        listing = self.inputs.open(named, guard, null=null, lazily=lazily)
        if self.sidecars:
            for path in (source.location for source in listing.sources if source.location):
                is_sidecar = self.sidecars.would_replace(path)
                require(
                    not is_sidecar, f"The source {path} has the name of an image's sidecar. Choose another --sidecar."
                )
            require(any(source.holds_files for source in listing.sources), "--sidecar needs images that are files.")
        return listing

    def extra_columns(self, sources: Sequence[Source]) -> ExtraColumns:
        optional = label_types(self.generation.choices) | self.inputs.columns
        return ExtraColumns(self.inputs.keep, sources, self.schema.types if self.schema else {}, optional)


def stored_features(sources: Sequence[Source]) -> list[StoredFeatures]:
    return [source for source in sources if isinstance(source, StoredFeatures)]


def open_kv_cache(folder: AnyPath | None) -> CacheFormat | None:
    """The formats live in `mmtool.quant`, which this package finds as it finds families."""
    if is_url(folder):
        url = admit(str(folder)).rstrip("/")
        folder = fetched(url if url.endswith(".parquet") else f"{url}/scales.parquet")
        require(fs.is_file(folder), f"There is no calibration at {url}.")
    return None if folder is None else entry_points(group="mmtool.kv_caches")["calibrated"].load()(folder)


def split_words(arguments: str | Sequence[str], flag: str) -> tuple[str, ...]:
    """A text is split as a shell would, and nothing in it is expanded or run."""
    try:
        return tuple(shlex.split(arguments) if isinstance(arguments, str) else map(str, arguments))
    except ValueError as error:
        raise UsageError(f"Cannot split {flag} into words: {error}.") from error


def _refuse_with(flag: str, others: Mapping[str, object]) -> None:
    for other, value in others.items():
        require(not value, f"{other} does not apply with {flag}.")
