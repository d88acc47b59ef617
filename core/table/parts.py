"""The names of a folder's parts, and the lanes that they belong to.

A lane is one worker's share of a job, as `deal-index`. Lanes of one deal have no item in common, so a worker need not
read the parts of the others. A part without a lane may hold any item.
"""

import re

from mmtool.core.errors import UsageError

_PART = re.compile(r"part-(\d+)-[0-9a-f]{12}(?:-([0-9a-f]{12}-\d+))?\.parquet")


def part_name(number: int, journal: str, lane: str) -> str:
    return f"part-{number:05}-{journal}{'-' * bool(lane)}{lane}.parquet"


def check_part(name: str, folder: object) -> None:
    if not _PART.fullmatch(name):
        raise UsageError(f"{folder} holds {name}, which is not a part of mmtool's. Use another folder.")


def number_of(name: str) -> int:
    return int(name.split("-")[1])


def may_overlap(name: str, lane: str) -> bool:
    """Whether the part may hold an item of the lane."""
    own = (found[2] or "") if (found := _PART.fullmatch(name)) else ""
    return not (own and lane) or own == lane or own.partition("-")[0] != lane.partition("-")[0]
