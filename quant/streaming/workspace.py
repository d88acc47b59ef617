"""A calibration's files in progress. Hidden states live here, which bounds memory and lets a killed run go on."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config

from mmtool.core.storage.atomic import replacing, sync


class Workspace:
    def __init__(self, output: Path, device: torch.device | str = "cpu") -> None:
        self._folder = output / ".work"
        self._device = device
        self._syncer = ThreadPoolExecutor(1, "mmtool-sync")
        self._syncing: list[Future[None]] = []

    def state(self) -> dict[str, Any] | None:
        """As of the last `commit`."""
        return self.get("state") if (self._folder / "state").exists() else None

    def commit(self, state: dict[str, Any], obsolete: str | None = None) -> None:
        """All that was `put` is on disk before the state says so. Then the `obsolete` subfolder goes."""
        while self._syncing:
            self._syncing.pop().result()
        for folder in filter(Path.is_dir, self._folder.iterdir()):
            sync(folder)
        with replacing(self._folder / "state") as target:
            _write(target, state)
        if obsolete:
            shutil.rmtree(self._folder / obsolete, ignore_errors=True)

    def put(self, name: str, value: Any) -> None:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        _write(self._folder / name, value)
        self._syncing.append(self._syncer.submit(sync, self._folder / name))

    def get(self, name: str) -> Any:
        return torch.load(self._folder / name, self._device, weights_only=True)

    def clear(self) -> None:
        (self._folder / "state").unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)


def _write(path: Path, value: Any) -> None:
    unsummed = config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]  # torch.load checks no sums
    with path.open("wb") as file, unsummed:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # torch hides the system's error behind its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
