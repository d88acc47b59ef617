"""A calibration whose output is in an object store. It is made on this machine, and uploaded when it is finished."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmtool.core.errors import MmtoolError, describe
from mmtool.core.storage import fs, object_stores, remote
from mmtool.core.storage.staging import staging_folder
from mmtool.core.storage.urls import store_output
from mmtool.quant.output.folder import RESULTS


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
