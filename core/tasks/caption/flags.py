"""The keywords that `caption`, `Captioner` and `profile` share, and the settings that they stand for."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, TypedDict

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.options import GenerationOptions, several
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.defaults import DEFAULT_PROMPT, DEFAULT_SERVER_TIMEOUT
from mmtool.core.sources.links import Links
from mmtool.core.sources.prompts import placeholders
from mmtool.core.storage.fs import AnyPath
from mmtool.core.tasks.caption.intake import Intake
from mmtool.core.tasks.caption.labels import parse_choices
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.server.client import Server
from mmtool.core.tasks.caption.server.dialect import parse_server_options
from mmtool.core.tasks.caption.settings import CaptionSettings, DatasetOptions, open_kv_cache
from mmtool.core.tasks.caption.sidecars import Sidecars


class CaptioningFlags(TypedDict, total=False):
    """Those that do not concern a table."""

    revision: str | None
    trust_remote_code: bool
    prompt: str | Iterable[str]
    system: str | None
    max_new_tokens: int
    think: bool
    detail: str
    max_pixels: int | None
    temperature: float
    top_p: float
    seed: int
    repetition_penalty: float | None
    whole_sentences: bool
    stop_on_loop: bool | None
    choices: AnyPath | Iterable[str] | None
    frames: int
    pad: bool
    schema: AnyPath | Mapping[str, Any] | None
    include: str | Iterable[str]
    exclude: str | Iterable[str]
    min_size: int | None
    exif: bool
    clip_seconds: float | None
    split: str | None
    subset: str | None
    image_column: str | Iterable[str]
    fetch_urls: bool
    allow_private_urls: bool
    kv_cache: AnyPath | None
    server_timeout: float
    server_option: Mapping[str, Any] | str | Iterable[str]
    device: str
    precision: str
    batch_size: int | str
    memory: int | str | None


def settings_of(
    model: AnyPath,
    flags: CaptioningFlags,
    *,
    server: str | None = None,
    keep: str | Iterable[str] = (),
    saves_features: bool = False,
    sidecars: Sidecars | None = None,
) -> CaptionSettings:
    links = Links(flags.get("fetch_urls", False), flags.get("allow_private_urls", False))
    require(links.fetch or not links.allow_private, "--allow-private-urls needs --fetch-urls.")
    request_fields = parse_server_options(flags.get("server_option", ()))
    require(server or not request_fields, "--server-option needs --server.")
    generation, schema = _generation(flags), flags.get("schema")
    timeout = flags.get("server_timeout", DEFAULT_SERVER_TIMEOUT)
    return CaptionSettings(
        ModelChoice(model, flags.get("revision"), flags.get("trust_remote_code", False)),
        Hardware.parse(
            flags.get("device", "auto"),
            flags.get("precision", "auto"),
            flags.get("batch_size", "auto"),
            flags.get("memory"),
        ),
        generation,
        DatasetOptions(
            several(flags.get("image_column", ())), several(keep), flags.get("split"), flags.get("subset"), links
        ),
        schema=None if schema is None else AnswerSchema(schema),
        kv_cache=open_kv_cache(flags.get("kv_cache")),
        saves_features=saves_features,
        sidecars=sidecars,
        server=None if server is None else Server(server, timeout, request_fields),
        intake=Intake(
            tuple(placeholders(generation.prompt)),
            several(flags.get("include", ())),
            several(flags.get("exclude", ())),
            flags.get("min_size"),
            flags.get("exif", False),
            flags.get("clip_seconds"),
        ),
    )


def _generation(flags: CaptioningFlags) -> GenerationOptions:
    names = {own.name for own in fields(GenerationOptions)}
    given: dict[str, Any] = {name: value for name, value in flags.items() if name in names}
    given["prompt"], given["system"] = several(flags.get("prompt", DEFAULT_PROMPT)), flags.get("system") or None
    given["choices"] = parse_choices(flags.get("choices"))
    return GenerationOptions(**given)
