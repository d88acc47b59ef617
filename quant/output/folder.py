"""A calibration's output folder. report.json is written last, and marks it as finished."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmtool.core.errors import MmtoolError, UsageError, describe, require
from mmtool.core.sources.folders import glob_matches
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.storage import fs, object_stores, remote
from mmtool.core.storage.atomic import locked, write_atomically
from mmtool.core.storage.cache import staging_folder
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import store_output
from mmtool.core.table.migrations import check_version, upgraded
from mmtool.quant.output.exports import ENGINES
from mmtool.quant.output.tables import compared_scales
from mmtool.quant.settings import BITS
from mmtool.quant.streaming.workspace import Workspace

RESULTS = ("report.json", "scales.parquet", "stats.parquet", "ranges.png", *map(compared_scales, BITS), *ENGINES)


class OutputFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.progress = Workspace(path).progress()
        """The saved progress of an unfinished run, if any."""
        self.report = None if overwrite or self.progress else self._finished()
        stored = self.progress.settings if self.progress else self.report
        self.stored: Mapping[str, Any] | None = None if overwrite or not stored else upgraded(stored, path)
        """The settings that this run must keep to."""

    def discard_results(self) -> None:
        """Exports are removed too: beside new scales, an old export would look current."""
        for name in RESULTS:
            fs.remove_tree(self.path / name)

    def write_report(self, report: Mapping[str, Any]) -> None:
        write_atomically(self.path / "report.json", (json.dumps(report, indent=2) + "\n").encode())

    def _finished(self) -> dict[str, Any] | None:
        if not (existing := [name for name in RESULTS if fs.exists(self.path / name)]):
            return None
        try:
            report = dict(json.loads(fs.read_bytes(self.path / "report.json")))
            is_ours = report["command"] == "calibrate-kv"
            check_version(report, self.path)
        except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError):
            is_ours = False
        require(
            is_ours, f"{self.path} holds {existing[0]}, and no report of mmtool's. Use another output, or --overwrite."
        )
        return report


def check_apart(path: Path, sources: Iterable[str], model: AnyPath) -> None:
    """Refuse an output that would replace a source, or an export that is the model."""
    results = [path / name for name in RESULTS]
    OutputGuard(trees=results).check(os.path.expanduser(model))
    guard = OutputGuard([path], results)
    for source in sources:
        guard.check(*([source] if fs.exists(source) else glob_matches(source)))


@contextmanager
def output_folder(path: Path, overwrite: bool) -> Iterator[OutputFolder]:
    require("://" not in str(path) and str(path) != "-", "The output of calibrate-kv must be a folder.")
    if fs.exists(path) and not fs.is_folder(path):
        raise UsageError(f"The output {path} is a file, not a folder.")
    try:
        fs.make_folder(path)
        with locked(path / ".lock"):
            yield OutputFolder(path, overwrite)
    except BlockingIOError:
        raise MmtoolError(f"Another run is writing {path}. Wait for it, or use another output.") from None
    except OSError as error:
        raise MmtoolError(
            f"Cannot write {path}: {describe(error)}.\n"
            "Finished layers are kept. Put that right and run the same command to finish."
        ) from error
    finally:
        fs.remove_if_empty(path)


@contextmanager
def staged(url: str) -> Iterator[Path]:
    """Yields a local folder that holds the results already stored at `url`."""
    url = store_output(url).rstrip("/")
    path, stored = staging_folder(url), {entry.url[len(url) + 1 :] for entry in object_stores.walk(url)}
    stored = {name for name in stored if name.split("/")[0] in RESULTS and ".." not in name.split("/")}
    # A local report means that an upload was cut short.
    for name in stored if not fs.exists(path / "report.json") else ():
        fs.make_folder((path / name).parent)
        with fs.open_file(path / name, "wb") as file:
            remote.download(f"{url}/{name}", file)
    initial_mtimes = _results(path)
    try:
        yield path
    except BaseException:
        # An unchanged download must not later look like an interrupted upload.
        if stored and _results(path) == initial_mtimes:
            for name in RESULTS:
                fs.remove_tree(path / name)
        raise
    _upload(path, url, stored)
    fs.remove_tree(path)


def _results(path: Path) -> dict[str, int]:
    """Each result file's modification time, keyed by relative path."""
    entries = (entry for top in fs.matching(path, "*") for entry in [top, *fs.matching(top, "*")])
    return {file.relative_to(path).as_posix(): fs.status(file).st_mtime_ns for file in filter(fs.is_file, entries)}


def _upload(path: Path, url: str, stored: set[str]) -> None:
    """Nothing is removed until the new scales are there. The report, which marks a finished folder, comes last."""
    names = set(_results(path))
    try:
        object_stores.upload(str(path / "scales.parquet"), f"{url}/scales.parquet")
        object_stores.remove(f"{url}/report.json")
        for name in sorted(names - {"scales.parquet", "report.json"}):
            object_stores.upload(str(path / name), f"{url}/{name}")
        for name in stored - names:
            object_stores.remove(f"{url}/{name}")
        object_stores.upload(str(path / "report.json"), f"{url}/report.json")
    except OSError as error:
        raise MmtoolError(f"Cannot write {url}: {describe(error)}.\nThe same command uploads it again.") from error
