"""Reading what earlier releases stored. A footer is upgraded as it is read, and rewritten with the table's next rows.

| Format | Holds | Upgrade |
| --- | --- | --- |
| 1 | Tables, and calibrations with static scales | A table's footer gains the settings that its release applied |
| 2 | Calibrations in the rotated scheme | None. Calibrations are still written as 1 or 2 |
| 3 | Tables whose footer states every setting | |

Two kinds of change need no new format. A column that a stored table lacks is null in its rows, and a flag that its
footer lacks has that flag's default.
"""

from collections.abc import Mapping
from typing import Any

from mmtool.core.errors import UsageError
from mmtool.core.storage.fs import AnyPath

TABLE_FORMAT = 3
STATIC_CACHE_FORMAT, ROTATED_CACHE_FORMAT = 1, 2

_PIXELS_IN_FORMAT_1 = {"max_pixels": None, "video": "frames"}
_SETTINGS_IN_FORMAT_1: Mapping[tuple[str, str | None], Mapping[str, Any]] = {
    ("caption", None): {**_PIXELS_IN_FORMAT_1, "think": False, "stop_on_loop": False, "exif": False},
    ("caption", "features"): _PIXELS_IN_FORMAT_1,
}
"""By command and kind of table: how rows were made before a footer had these keys."""


def upgraded(footer: Mapping[str, Any], path: AnyPath) -> dict[str, Any]:
    """The footer as this release would have written it."""
    check_version(footer, path)
    if footer.get("command") == "calibrate-kv":
        return dict(footer)
    command = footer.get("of", footer.get("command"))  # a profile has the settings of the command that it is of
    return {**_SETTINGS_IN_FORMAT_1.get((command, footer.get("table")), {}), **footer, "format_version": TABLE_FORMAT}


def check_version(footer: Mapping[str, Any], path: AnyPath) -> None:
    newest = ROTATED_CACHE_FORMAT if footer.get("command") == "calibrate-kv" else TABLE_FORMAT
    if (version := footer["format_version"]) > newest:
        raise UsageError(
            f"{path} has format version {version}, and this mmtool reads up to {newest}. "
            "Upgrade mmtool, or choose another output."
        )
