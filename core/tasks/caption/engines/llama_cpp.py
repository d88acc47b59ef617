"""llama.cpp's command for a job, and the two GGUF files that it runs."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from mmtool.core.compute.backends.devices import is_cpu
from mmtool.core.errors import UsageError, require
from mmtool.core.loading.checkpoint import Checkpoint, ModelChoice, hub_errors
from mmtool.core.loading.fingerprint import fingerprint
from mmtool.core.storage import fs
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.caption.engines.engine import Engine, rounded_context

_IMAGE_TOKENS = {"low": 256, "high": 4096}
"""For a model whose tokens follow the image's size. One that cuts it into tiles takes no limit."""
_TILED_TOKENS = 2560
_PIXELS_A_TOKEN = 32 * 32
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


class LlamaCpp(Engine):
    program = "llama-server"
    installing = "Install it with `brew install llama.cpp`, or from github.com/ggml-org/llama.cpp/releases."
    key_variable = "LLAMA_API_KEY"
    usual_slots = 4
    variables: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("LLAMA_ARG_UI", "LLAMA_ARG_WEBUI", "LLAMA_ARG_CACHE_RAM"), "0"
    )
    """No web page, and no 8 GiB of old prompts. A release that lacks such a flag would refuse it as an argument."""
    _local_files: tuple[Path, Path] | None = None

    def find(self, model: ModelChoice, stored: Footer | None) -> Checkpoint:
        """The model is a .gguf file or its folder, or else a hub id with an optional `:QUANT`."""
        require(self.hardware.precision == "auto", "A GGUF file has its own precision. Leave out --precision.")
        require(self.choice.calibration is None, "llama.cpp takes no --kv-cache. See its --cache-type-k.")
        if fs.exists(path := Path(model.model).expanduser()):
            require(model.revision is None, f"--revision applies to hub models, and {path} is on disk.")
            self._local_files = _local_pair(Path(fs.real_path(path)) if fs.is_folder(path) else path.absolute())
            return Checkpoint(fs.real_path(path), f"local-{digest(*map(fingerprint, self._local_files))}")
        name = os.fspath(model.model)
        is_path = name.endswith(".gguf") or fs.exists(name.partition(":")[0])
        require(not is_path, f"No such file: {name}. On a disk, choose a model by the path of its .gguf file.")
        if stored and stored.get("model") == name and model.revision in (None, stored["revision"]):
            return Checkpoint(name, stored["revision"])
        from huggingface_hub import model_info

        with hub_errors(name, model.revision):
            return Checkpoint(name, str(model_info(name.partition(":")[0], revision=model.revision).sha))

    def arguments(self, images: int) -> list[str]:
        weights, projector = self._local_files or self._downloaded()
        image_tokens = min(_IMAGE_TOKENS[self.options.detail], (self.options.max_pixels or 1 << 30) // _PIXELS_A_TOKEN)
        context = rounded_context(images * max(image_tokens, _TILED_TOKENS) + self.text_tokens())
        words = ["--model", weights, "--mmproj", projector, "--alias", "model", "--parallel", self.slots]
        words += ["--ctx-size", context * self.slots, "--image-max-tokens", image_tokens]
        words += ["--top-k", 0, "--min-p", 0, "--offline"]
        words += ["--device", "none", "--no-mmproj-offload"] * is_cpu(self.hardware.device)
        return list(map(str, words))

    def _downloaded(self) -> tuple[Path, Path]:
        from huggingface_hub import list_repo_files, snapshot_download

        (repository, _, quant), revision = self.checkpoint.name.partition(":"), self.checkpoint.revision
        with hub_errors(repository, revision):
            names = list_repo_files(repository, revision=revision)
        weights, projector = _pair(names, quant, repository)
        patterns = [re.sub(r"-00001-of-", "-*-of-", weights), projector]
        with hub_errors(repository, revision):
            folder = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
        return folder / weights, folder / projector


def _local_pair(path: Path) -> tuple[Path, Path]:
    folder = path if fs.is_folder(path) else path.parent
    names = [name for name in fs.list_folder(folder) if path == folder or name == path.name or _is_projector(name)]
    weights, projector = _pair(names, "", str(path))
    return folder / weights, folder / projector


def _pair(names: Sequence[str], quant: str, place: str) -> tuple[str, str]:
    """The language model's file, and its vision projector's."""
    files = sorted(name for name in names if name.endswith(".gguf") and not _LATER_SHARD.search(name))
    models, projectors = [name for name in files if not _is_projector(name)], list(filter(_is_projector, files))
    require(models, f"{place} has no GGUF model. llama.cpp runs only those; for other weights, use --engine vllm.")
    require(projectors, f"{place} has no mmproj file beside it, without which the model cannot see images.")
    for wanted in [quant] if quant else ["", *_USUAL_QUANTS]:
        fitting = [name for name in models if re.search(rf"{re.escape(wanted)}(-00001-.*)?\.gguf$", name, re.I)]
        if len(fitting) == 1:
            return fitting[0], _projector_for(fitting[0], projectors, place)
    raise UsageError(f"Choose one model of {place}, by its path or as in -m NAME:Q4_K_M: {', '.join(models[:12])}.")


def _projector_for(model: str, projectors: list[str], place: str) -> str:
    """One model's projectors differ only in their type, and the most exact is taken."""
    own = [name for name in projectors if _untyped(name) in _untyped(model)] or projectors
    require(
        len(set(map(_untyped, own))) == 1,
        f"Several models' mmproj files lie beside {place}. Give it a folder of its own.",
    )
    return min(own, key=lambda name: not re.search(r"f(16|32)", name, re.IGNORECASE))


def _untyped(name: str) -> str:
    return re.sub(r"mmproj|model|\.gguf|b?f(16|32)|i?q\d\w*|[\W_]", "", os.path.basename(name).lower())


def _is_projector(name: str) -> bool:
    return "mmproj" in name.lower()
