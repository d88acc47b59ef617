"""Reading what earlier releases stored. A footer is upgraded as it is read, and rewritten with the table's next rows.

| Format | Holds | Upgrade |
| --- | --- | --- |
| 1 | Tables, and calibrations with static scales | A table's footer gains the settings that its release applied |
| 2 | Calibrations in the rotated scheme | None. Calibrations are still written as 1 or 2 |
| 3 | Tables whose footer states every setting | |

Two kinds of change need no new format. A column that a stored table lacks is null in its rows, and a flag that its
footer lacks has that flag's default.

Rows are never rewritten, because their ids are users' keys. The functions at the end say how the first release's rows
are found and read.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mmtool.core.errors import UsageError
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.table.identity import Stamp
from mmtool.core.table.index import Entry

TABLE_FORMAT = 3
STATIC_CACHE_FORMAT, ROTATED_CACHE_FORMAT = 1, 2
FIRST_RELEASE = ""
"""The `Stamp.origin` of that release's rows. It recorded neither a run's folder nor a scene's side files."""

_PIXELS_IN_FORMAT_1 = {"max_pixels": None, "video": "frames"}
_SETTINGS_IN_FORMAT_1: Mapping[tuple[str, str | None], Mapping[str, Any]] = {
    ("caption", None): {**_PIXELS_IN_FORMAT_1, "think": False, "stop_on_loop": False, "exif": False},
    ("caption", "features"): _PIXELS_IN_FORMAT_1,
    ("calibrate-kv", None): {**_PIXELS_IN_FORMAT_1, "compare": False},
}
"""By command and kind of table: how rows were made before a footer had these keys."""


def upgraded(footer: Mapping[str, Any], path: AnyPath) -> dict[str, Any]:
    """The footer as this release would have written it."""
    check_version(footer, path)
    command = footer.get("of", footer.get("command"))  # a profile has the settings of the command that it is of
    version = {} if command == "calibrate-kv" else {"format_version": TABLE_FORMAT}
    return {**_SETTINGS_IN_FORMAT_1.get((command, footer.get("table")), {}), **footer, **version}


def check_version(footer: Mapping[str, Any], path: AnyPath) -> None:
    newest = ROTATED_CACHE_FORMAT if footer.get("command") == "calibrate-kv" else TABLE_FORMAT
    if (version := footer["format_version"]) > newest:
        raise UsageError(
            f"{path} has format version {version}, and this mmtool reads up to {newest}. "
            "Upgrade mmtool, or choose another output."
        )


def rows_by_position(file_key: str, entry_of: Callable[[str], Entry | None]) -> Iterator[Entry]:
    """The first release stored a dataset's nth row about one file under the file's key, hashed n times."""
    key = file_key
    while entry := entry_of(key):
        if entry.stamp.origin == FIRST_RELEASE:
            yield entry
        key = digest(key)


def may_have_moved(path: str, start: str, output_folder: str) -> bool:
    """Whether a first release's row at this relative path may be for the same file, in a project that was moved.

    That is so if the output lies under the folder where this run started, and no link leads to the file.
    """
    is_direct = "\0" not in path and fs.real_path(path) == os.path.normpath(os.path.join(start, path))
    return is_direct and Path(output_folder).is_relative_to(start)


def source_of_bad_row(path: str, stamp: Stamp) -> str:
    """The dataset that held an unreadable row. The first release recorded it only in the row's path."""
    return path.rpartition("#")[0] if stamp.origin == FIRST_RELEASE else path
