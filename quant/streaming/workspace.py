"""A calibration's files in progress. Hidden states live here, which bounds memory and lets a killed run go on."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.serialization import config

from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing


@dataclass
class Progress:
    """How far a calibration has come. It is stored as a dict of these fields."""

    settings: dict[str, Any]
    next: int = 0
    """The first layer that is not done."""
    ranges: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    """By layer: the least and greatest keys, then values."""
    clipped: dict[str, dict[int, list[float]]] = field(default_factory=dict)
    """By variant of the cache and by layer: the shares of keys and of values that were clipped."""
    batches: dict[str, int] = field(default_factory=dict)
    tokens: dict[str, int] = field(default_factory=dict)
    """`batches` and `tokens` are counts, keyed by split."""
    longest: int = 0
    """The length of the longest calibration sample, in tokens."""
    moments: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    ropes: dict[int, list[str]] = field(default_factory=dict)
    """`moments` and `ropes` are keyed by layer. See `LayerStatistics`."""
    turning: dict[int, int] = field(default_factory=dict)
    """By layer: how many channels of a head RoPE turns."""
    errors: dict[str, dict[int, float]] = field(default_factory=dict)
    """By variant and layer: how much the layer's output changes when only its own cache is quantized."""
    emulated: list[str] = field(default_factory=list)
    """The caches of vLLM's that go through the layers with the others. A run of an earlier release has none."""


class Workspace:
    def __init__(self, output: Path, device: torch.device | str = "cpu") -> None:
        self._folder = output / ".work"
        self._device = device
        self._syncer = ThreadPoolExecutor(1, "mmtool-sync")
        self._syncing: list[Future[None]] = []

    def progress(self) -> Progress | None:
        """The progress as of the last `commit`."""
        return Progress(**self.get("state")) if fs.exists(self._folder / "state") else None

    def commit(self, progress: Progress, obsolete: str | None = None) -> None:
        """Sync all that was `put`, then save `progress`, then remove the `obsolete` subfolder."""
        while self._syncing:
            self._syncing.pop().result()
        for folder in filter(fs.is_folder, fs.matching(self._folder, "*")):
            fs.sync(folder)
        with replacing(self._folder / "state") as target:
            _write(target, vars(progress))
        if obsolete:
            fs.remove_tree(self._folder / obsolete)

    def put(self, name: str, value: Any) -> None:
        fs.make_folder((self._folder / name).parent)
        _write(self._folder / name, value)
        self._syncing.append(self._syncer.submit(fs.sync, self._folder / name))

    def get(self, name: str) -> Any:
        return torch.load(fs.local_path(self._folder / name), self._device, weights_only=True)

    def clear(self) -> None:
        fs.remove(self._folder / "state")
        fs.remove_tree(self._folder)


def _write(path: Path, value: Any) -> None:
    unsummed = config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]  # torch.load checks no sums
    with fs.open_file(path, "wb") as file, unsummed:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # torch hides the system's error behind its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
