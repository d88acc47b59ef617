"""Fingerprinting a local model by its files' content, so that a resumed run notices changed weights."""

import hashlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from mmtool.core.storage import fs
from mmtool.core.storage.cache import read_cached, write_cached
from mmtool.core.storage.content import file_sha256

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt)")
_MODEL_FILES = re.compile(rf"{_WEIGHTS.pattern}|.*\.(json|jinja|model|ya?ml|py)|merges\.txt|vocab\.txt")
_SMALL_BYTES = 16 << 20
_CLOCK_TICK_NS = 2_000_000_000
"""The coarsest file timestamp resolution. A younger file could change again and keep its timestamps."""


def fingerprint(path: Path) -> str:
    """A hash of every byte. A large file is read once, and its hash is cached until the file is modified."""
    return _fingerprint(path, _cached_hash)


def sampled_fingerprint(path: Path) -> str:
    """The fingerprint in older outputs, still accepted. It hashes 256 evenly spread samples of a large file."""
    return _fingerprint(path, _samples)


def weights_folder(folder: Path) -> Path:
    """The folder with the weights. Lightning keeps the config in `version_0/` and the weights in its `checkpoints/`."""
    has_weights = any(map(_WEIGHTS.fullmatch, fs.list_folder(folder)))
    return folder / "checkpoints" if not has_weights and fs.is_folder(folder / "checkpoints") else folder


def _fingerprint(path: Path, summarise_large: Callable[[Path], bytes]) -> str:
    files = [path]
    if fs.is_folder(path):
        folders = dict.fromkeys([path, weights_folder(path)])
        files = [folder / name for folder in folders for name in fs.list_folder(folder) if _MODEL_FILES.fullmatch(name)]
    hasher = hashlib.sha256()
    for file in filter(fs.is_file, files):
        size = fs.size(file)
        hasher.update(str(size).encode())
        hasher.update(fs.read_bytes(file) if size <= _SMALL_BYTES else summarise_large(file))
    return f"local-{hasher.hexdigest()[:32]}"


def _cached_hash(path: Path) -> bytes:
    status, key = fs.status(path), fs.real_path(path)
    version = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    match read_cached("weights", key):
        case {"version": stored, "sha256": str(sha256)} if stored == version:
            return sha256.encode()
    is_settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
    sha256 = file_sha256(path)
    if is_settled:
        write_cached("weights", key, {"version": version, "sha256": sha256})
    return sha256.encode()


def _samples(path: Path) -> bytes:
    size = fs.size(path)
    with fs.open_file(path) as file:
        return b"".join(os.pread(file.fileno(), 4096, offset) for offset in range(0, size, size // 256))
