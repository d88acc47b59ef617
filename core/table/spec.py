"""What a table is: its columns, its footer and the rule for resuming it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmtool.core.errors import UsageError

Row = dict[str, Any]
Footer = Mapping[str, Any]

FORMAT_VERSION = 1
FOOTER_KEY = b"mmtool"
RESUME_COLUMNS = ("item_id", "item_stamp", "work_id")
_WAY_OUT = "Use the same settings, another output, or --overwrite to start again."


@dataclass(frozen=True)
class TableSpec:
    columns: Mapping[str, pa.DataType]
    """Without `path`, `error` and the resume columns, which every table has."""
    settings: Footer
    """The command, the model and everything else that changes results."""
    metadata: Mapping[str, str] | None = None
    """Further footer keys."""

    @property
    def schema(self) -> pa.Schema:
        text = dict.fromkeys(("error", *RESUME_COLUMNS), pa.string())
        fields = {"path": pa.string(), **self.columns, **text}
        return pa.schema(fields.items(), metadata={**footer_metadata(self.settings), **(self.metadata or {})})


def footer_metadata(settings: Footer) -> dict[str, str]:
    return {FOOTER_KEY.decode(): json.dumps({"format_version": FORMAT_VERSION, **settings})}


def read_footer(schema: pa.Schema, path: Path) -> Footer | None:
    """The `mmtool` footer, or None for a table that something else wrote."""
    try:
        footer = json.loads((schema.metadata or {})[FOOTER_KEY])
        check_version(footer["format_version"], path)
    except (KeyError, TypeError, ValueError):
        return None
    return dict(footer)


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this mmtool reads up to {FORMAT_VERSION}. "
            "Upgrade mmtool, or choose another output."
        )


def check_resumable(stored: pa.Schema, wanted: pa.Schema, path: Path) -> None:
    check_settings(read_footer(stored, path) or {}, read_footer(wanted, path) or {}, path)
    if not stored.equals(wanted):
        odd = set(stored.names) ^ set(wanted.names) or {f.name for f in wanted if f not in list(stored)}
        raise UsageError(f"{path} has other columns than this run writes: {', '.join(sorted(odd))}.\n{_WAY_OUT}")


def check_settings(old: Footer, new: Footer, path: Path) -> None:
    """Refuse to mix results made in different ways. A setting that an older release did not write counts as null."""
    names = [name for name in {**new, **old} if old.get(name) != new.get(name)]
    for cause in ("command", "model"):  # every other difference follows from these
        if cause in names:
            names = [cause]
    if names:
        changes = "; ".join(
            f"{_label(name)} was {_brief(old.get(name))}, now {_brief(new.get(name))}" for name in names
        )
        raise UsageError(f"{path} was made with other settings: {changes}.\n{_WAY_OUT}")


def _label(name: str) -> str:
    return name if name in ("command", "sources") else "--" + name.replace("_", "-")


def _brief(value: object) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else text[:97] + "..."
