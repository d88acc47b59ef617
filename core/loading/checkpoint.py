"""Finding a model by hub id or folder, and fetching its files only when they are needed."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mmtool.core.errors import MmtoolError, UsageError, describe, require
from mmtool.core.loading.config_files import read_config
from mmtool.core.sources.items import digest
from mmtool.core.table.spec import Footer

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.yaml", "*.yml"]
_MODEL_FILES = re.compile(r".*\.(json|jinja|model|ya?ml|safetensors|bin|pt|pth|ckpt|py)|merges\.txt|vocab\.txt")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The hub id, or the absolute path."""
    revision: str
    """The hub's commit, or a fingerprint of the local files."""
    trust_remote_code: bool = False
    given_config: Mapping[str, Any] | None = field(default=None, hash=False)
    """Takes the place of the checkpoint's own."""

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.name)

    @property
    def config(self) -> Mapping[str, Any]:
        """config.json or, where there is none, the YAML that describes the model."""
        if self.given_config is not None:
            return self.given_config
        if self.is_local and os.path.isfile(self.name):
            raise UsageError(f"{self.name} is a single file. Name its folder; for `segment`, you can add --config.")
        path = self.fetch("config.json") / "config.json"
        return (not path.exists() and next(self.yaml_configs(), None)) or read_config(path)

    def yaml_configs(self) -> Iterator[Mapping[str, Any]]:
        if self.given_config is None:
            for path in sorted(self.fetch("*.yaml", "*.yml").glob("[!.]*.y*ml")):
                if "model" in (config := read_config(path)):
                    yield config

    def small_files(self) -> Path:
        """The folder, with everything but the weights."""
        return self.fetch(*_SMALL_FILES, *(["*.py"] if self.trust_remote_code else []))

    def with_weights(self) -> Path:
        self.small_files()
        folder = self.fetch("model*.safetensors")
        return folder if any(folder.glob("*.safetensors")) else self.fetch("*.safetensors", "pytorch_model*.bin")

    def fetch(self, *patterns: str) -> Path:
        """The folder, with the top-level files that match."""
        if self.is_local:
            return Path(self.name)
        from huggingface_hub import snapshot_download

        if patterns not in self._fetched:
            with _hub_errors(self.name, self.revision):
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
class ModelChoice:
    """What the user asked for."""

    model: str | os.PathLike[str]
    revision: str | None = None
    trust_remote_code: bool = False
    config: str | os.PathLike[str] | None = None

    def find(self, stored: Footer | None = None) -> Checkpoint:
        """A resumed run keeps the commit that it began with, and asks the hub nothing."""
        if self.config is None:
            return self._locate(stored)
        path = Path(self.config).expanduser()
        require(path.is_file(), f"No such file for --config: {path}.")
        return replace(self._locate(stored), given_config=read_config(path))

    def _locate(self, stored: Footer | None) -> Checkpoint:
        name, stored = os.fspath(self.model), stored or {}
        path = Path(name).expanduser()
        if name and path.exists():
            require(self.revision is None, f"--revision applies to hub models, and {name} is on disk.")
            return Checkpoint(str(path.resolve()), _fingerprint(path), self.trust_remote_code)
        if not _HUB_ID.fullmatch(name):
            raise UsageError(
                f"The model {name!r} is not found: it is neither a folder nor a hub id such as owner/name."
            )
        if stored.get("model") == name and self.revision in (None, stored["revision"]):
            return Checkpoint(name, stored["revision"], self.trust_remote_code)
        from huggingface_hub import errors, hf_hub_download, snapshot_download

        with _hub_errors(name, self.revision):
            try:
                commit = Path(hf_hub_download(name, "config.json", revision=self.revision)).parent.name
            except errors.RemoteEntryNotFoundError:
                folder = Path(snapshot_download(name, revision=self.revision, allow_patterns=["*.yaml", "*.yml"]))
                if self.config is None and not any(folder.glob("*.y*ml")):
                    raise
                commit = folder.name
        return Checkpoint(name, commit, self.trust_remote_code)


def model_settings(checkpoint: Checkpoint, stored: Footer | None) -> dict[str, str]:
    """The footer's entries for the model. The same files in another folder are the same model."""
    moved = stored is not None and stored.get("revision") == checkpoint.revision
    settings = {"model": stored["model"] if stored and moved else checkpoint.name, "revision": checkpoint.revision}
    if checkpoint.given_config is not None:
        settings["config"] = digest(json.dumps(checkpoint.given_config, sort_keys=True, default=str))
    return settings


def _fingerprint(path: Path) -> str:
    """Small files count whole; weights by their size and 256 evenly spread samples, which takes milliseconds."""
    files = sorted(p for p in path.iterdir() if _MODEL_FILES.fullmatch(p.name)) if path.is_dir() else [path]
    hasher = hashlib.sha256()
    for file in filter(Path.is_file, files):
        size = file.stat().st_size
        hasher.update(str(size).encode())
        with file.open("rb") as stream:
            if size <= 16 << 20:
                hasher.update(stream.read())
                continue
            for offset in range(0, size, size // 256):
                hasher.update(os.pread(stream.fileno(), 4096, offset))
    return f"local-{hasher.hexdigest()[:32]}"


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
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
