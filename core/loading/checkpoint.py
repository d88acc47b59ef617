"""Finding a model by hub id or folder, and fetching its files only when they are needed."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mmtool.core.errors import MmtoolError, UsageError, describe, engine_command, require
from mmtool.core.loading.config_files import read_config
from mmtool.core.loading.fingerprint import fingerprint, sampled_fingerprint
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_CONFIGS = ("config.json", ADAPTER_CONFIG)
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.yaml", "*.yml"]
_GGUF = re.compile(r"[-_.]gguf(:\w+)?$", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, on disk or on the hub."""

    name: str
    """The hub id, or the absolute path."""
    revision: str
    """The hub's commit, or a fingerprint of the local files."""
    trust_remote_code: bool = False
    given_config: Mapping[str, Any] | None = field(default=None, hash=False)
    """Overrides the checkpoint's config."""

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.name)

    @property
    def base(self) -> "Checkpoint":
        """The model without any adapter."""
        return self

    @property
    def adapter(self) -> "Checkpoint | None":
        """The files of a PEFT adapter that is merged into the base on loading."""
        return None

    @property
    def config(self) -> Mapping[str, Any]:
        """config.json or, where there is none, the YAML that describes the model."""
        if self.given_config is not None:
            return self.given_config
        if self.is_local and fs.is_file(self.name):
            raise UsageError(f"{self.name} is a single file. Name its folder; for `segment`, you can add --config.")
        path = self.fetch(*_CONFIGS) / "config.json"
        return (not fs.exists(path) and next(self.yaml_configs(), None)) or read_config(path)

    def yaml_configs(self) -> Iterator[Mapping[str, Any]]:
        if self.given_config is None:
            for path in fs.matching(self.fetch("*.yaml", "*.yml"), "*.y*ml"):
                if "model" in (config := read_config(path)):
                    yield config

    def small_files(self) -> Path:
        """The folder, with everything but the weights."""
        return self.fetch(*_SMALL_FILES, *(["*.py"] if self.trust_remote_code else []))

    def with_weights(self) -> Path:
        self.small_files()
        folder = self.fetch("model*.safetensors")
        return folder if fs.matching(folder, "*.safetensors") else self.fetch("*.safetensors", "pytorch_model*.bin")

    def fetch(self, *patterns: str) -> Path:
        """A local folder with the top-level files that match."""
        if self.is_local:
            return Path(fs.local_path(self.name))
        from huggingface_hub import snapshot_download

        if patterns not in self._fetched:
            with hub_errors(self.name, self.revision):
                self._fetched[patterns] = snapshot_download(
                    self.name, revision=self.revision, allow_patterns=list(patterns), ignore_patterns="*/*"
                )
        return Path(self._fetched[patterns])

    @cached_property
    def _fetched(self) -> dict[tuple[str, ...], str]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """A cluster's worker fetches into its own cache."""
        return {name: value for name, value in vars(self).items() if name != "_fetched"}


@dataclass(frozen=True)
class AdaptedCheckpoint(Checkpoint):
    """An adapter's name with its base's files. The revision joins both revisions, so every check covers both."""

    parts: tuple[Checkpoint, ...] = ()

    @classmethod
    def of(cls, adapter: Checkpoint, base: Checkpoint) -> "AdaptedCheckpoint":
        return cls(adapter.name, f"{adapter.revision}+{base.revision}", base.trust_remote_code, parts=(adapter, base))

    @property
    def base(self) -> Checkpoint:
        return self.parts[1]

    @property
    def adapter(self) -> Checkpoint:
        return self.parts[0]

    def fetch(self, *patterns: str) -> Path:
        return self.base.fetch(*patterns)


@dataclass(frozen=True)
class ModelChoice:
    """What the user asked for."""

    model: AnyPath
    revision: str | None = None
    trust_remote_code: bool = False
    config: AnyPath | None = None

    def find(self, stored: Mapping[str, Any] | None = None) -> Checkpoint:
        """A resumed run keeps the commit that it began with, and asks the hub nothing."""
        if self.config is None:
            return self._with_any_base(stored or {})
        path = Path(self.config).expanduser()
        require(fs.is_file(path), f"No such file for --config: {path}.")
        return replace(self._locate(stored), given_config=read_config(path))

    def _with_any_base(self, stored: Mapping[str, Any]) -> Checkpoint:
        model_revision, _, base_revision = str(stored.get("revision")).partition("+")
        model = self._locate({**stored, "revision": model_revision})
        is_resumed = model.revision == model_revision
        if (is_resumed and not model.is_local and not base_revision) or not fs.is_folder(
            folder := model.fetch(*_CONFIGS)
        ):
            return model
        if not fs.exists(folder / ADAPTER_CONFIG):
            return model
        if fs.exists(folder / "config.json") and fs.matching(model.fetch("model*.safetensors"), "model*.safetensors"):
            return AdaptedCheckpoint.of(model, model)  # as transformers treats a folder that holds both
        config = read_config(folder / ADAPTER_CONFIG)
        name = str(config.get("base_model_name_or_path") or "")
        nearby = (str(path) for path in (Path(name).expanduser(), folder / name) if name and fs.is_folder(path))
        place = next(nearby, None)
        choice = ModelChoice(place or name, None if place else config.get("revision"), self.trust_remote_code)
        try:
            if is_resumed and not place and base_revision and not base_revision.startswith("local-"):
                return AdaptedCheckpoint.of(model, Checkpoint(name, base_revision, self.trust_remote_code))
            return AdaptedCheckpoint.of(model, choice._locate(None))
        except MmtoolError as error:
            raise type(error)(
                f"{error}\nIt is the base of the adapter {model.name}. To name another, change "
                f"base_model_name_or_path in {ADAPTER_CONFIG}."
            ) from error

    def _locate(self, stored: Mapping[str, Any] | None) -> Checkpoint:
        name, stored = os.fspath(self.model), stored or {}
        path = Path(name).expanduser()
        is_gguf = (
            bool(fs.matching(path, "*.gguf")) and not fs.exists(path / "config.json") if fs.is_folder(path) else None
        )
        if is_gguf or (is_gguf is None and _GGUF.search(name)):
            raise MmtoolError(f"{name} is in GGUF, which llama.cpp runs: {engine_command(name, 'llama.cpp')}")
        if name and fs.exists(path):
            require(self.revision is None, f"--revision applies to hub models, and {name} is on disk.")
            return Checkpoint(fs.real_path(path), fingerprint(path), self.trust_remote_code)
        if not _HUB_ID.fullmatch(name):
            raise UsageError(
                f"The model {name!r} is not found: it is neither a folder nor a hub id such as owner/name."
            )
        if stored.get("model") == name and self.revision in (None, stored["revision"]):
            return Checkpoint(name, stored["revision"], self.trust_remote_code)
        from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

        with hub_errors(name, self.revision):
            try:
                commit = Path(hf_hub_download(name, "config.json", revision=self.revision)).parent.name
            except errors.EntryNotFoundError as error:
                if not (isinstance(error, errors.RemoteEntryNotFoundError) or constants.HF_HUB_OFFLINE):
                    raise
                others = [ADAPTER_CONFIG, "*.yaml", "*.yml"]
                folder = Path(snapshot_download(name, revision=self.revision, allow_patterns=others))
                if self.config is None and not any(fs.matching(folder, pattern) for pattern in others):
                    raise
                commit = folder.name
        return Checkpoint(name, commit, self.trust_remote_code)


def revisions_of(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Every name under which outputs may have recorded these weights."""
    if checkpoint.adapter or not checkpoint.is_local:
        return (checkpoint.revision,)
    return checkpoint.revision, sampled_fingerprint(Path(checkpoint.name))


def model_settings(checkpoint: Checkpoint, stored: Mapping[str, Any] | None) -> dict[str, str]:
    """The footer's entries for the model. The same files in another folder are the same model."""
    moved = stored is not None and stored.get("revision") in revisions_of(checkpoint)
    settings = {"model": stored["model"] if stored and moved else checkpoint.name, "revision": checkpoint.revision}
    if checkpoint.given_config is not None:
        settings["config"] = digest(json.dumps(checkpoint.given_config, sort_keys=True, default=str))
    return settings


def model_aliases(checkpoint: Checkpoint) -> dict[str, tuple[str, ...]]:
    """For `Evolution`: the other ways in which a footer may have recorded this model."""
    return {"revision": revisions_of(checkpoint)}


@contextmanager
def hub_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise MmtoolError(explain_hub_error(error, f"model {name}", revision)) from error


def explain_hub_error(error: BaseException, what: str, revision: str | None = None) -> str:
    from huggingface_hub import constants, errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return f"The {what} is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"The {what} has no revision {revision!r}. Check --revision."
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return f"The {what} has no config.json, so mmtool cannot tell what it is."
    if status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
        return (
            f"The {what} is not found on disk or on the hub{f' (HTTP {status})' if status else ''}. "
            "Check the name; if it is private, run `hf auth login` or set HF_TOKEN."
        )
    if constants.HF_HUB_OFFLINE:
        return f"The {what} is not in the cache, and HF_HUB_OFFLINE keeps mmtool offline. Unset it, or name a folder."
    if isinstance(cause, OSError) and cause.filename:
        return f"Cannot store the {what} in {constants.HF_HUB_CACHE}: {describe(cause)}."
    return (
        f"The {what} is not in the cache, and the hub cannot be reached ({describe(cause)}).\n"
        "If this machine is offline, name a folder that holds it."
    )
