"""What a table is: its columns, its footer, and which stored tables a run may resume."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from mmtool.core.errors import UsageError, flag_of
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table import migrations

Row = dict[str, Any]
Footer = Mapping[str, Any]

FOOTER_KEY = b"mmtool"
RESUME_COLUMNS = ("item_id", "item_stamp", "work_id")
EMBEDDING = "embedding"
INT8_KL = "int8_kl"
"""The one entry of a footer that is a measurement and no setting. It may differ between a job's parts."""
_WAY_OUT = "Use the same settings, another output, or --overwrite to start again."


class OtherSettings(UsageError):
    """The stored table's settings or columns differ from this run's."""


@dataclass(frozen=True)
class Evolution:
    """Schema evolution: how a table that an earlier release wrote may differ, and still be resumed."""

    added_columns: Collection[str] = ()
    """A stored table may lack these. Its rows then get nulls in them."""
    defaults: Footer = field(default_factory=dict)
    """What a setting is if the stored footer lacks it. Any other absent setting counts as null."""
    aliases: Mapping[str, Collection[object]] = field(default_factory=dict)
    """For a setting, the ways in which this run's value may have been stored."""
    widening: Collection[str] = ()
    """Columns of the user's own values. Each is promoted to a type that holds the stored values and the new ones."""

    def upgraded(self, stored: Footer, wanted: Footer) -> Footer:
        """The stored footer, in terms that can be compared with the `wanted` one."""
        same = {name: wanted[name] for name, spellings in self.aliases.items() if stored.get(name) in spellings}
        return {**{name: self.defaults.get(name) for name in wanted}, **stored, **same}


class Marks(NamedTuple):
    """The names of two columns that are true or null, and alike in all of an item's rows."""

    gone: str
    rejected: str


@dataclass(frozen=True)
class TableSpec:
    columns: Mapping[str, pa.DataType]
    """Without `path`, `error` and the resume columns, which every table has."""
    settings: Footer
    """The command, the model and everything else that changes results."""
    metadata: Mapping[str, str] | None = None
    """Further footer keys."""
    evolution: Evolution = field(default_factory=Evolution)
    question_column: str | None = None
    """The column that tells apart a dataset's several items for one file."""
    is_derived: bool = False
    """Whether its rows are cheaply derived from another table's. If so, it is rebuilt when its settings differ."""
    marks: Marks | None = None
    """Given for a table whose rows follow their files; see `run/follow.py`."""
    positions: Sequence[str] = ()
    """The columns that say where in its file a clip or a page lies."""

    @property
    def schema(self) -> pa.Schema:
        text = dict.fromkeys(("error", *RESUME_COLUMNS), pa.string())
        fields = {"path": pa.string(), **self.columns, **text}
        return pa.schema(fields.items(), metadata={**footer_metadata(self.settings), **(self.metadata or {})})


def footer_metadata(settings: Footer) -> dict[str, str]:
    return {FOOTER_KEY.decode(): json.dumps({"format_version": migrations.TABLE_FORMAT, **settings})}


def read_footer(schema: pa.Schema, path: AnyPath) -> Footer | None:
    """The `mmtool` footer in today's format, or None for a table that something else wrote."""
    try:
        return migrations.upgraded(json.loads((schema.metadata or {})[FOOTER_KEY]), path)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def check_resumable(stored: pa.Schema, spec: TableSpec, path: AnyPath) -> None:
    wanted = read_footer(spec.schema, path) or {}
    check_settings(spec.evolution.upgraded(read_footer(stored, path) or {}, wanted), wanted, path)
    old, new = ({column.name: column.type for column in schema} for schema in (stored, spec.schema))
    added = set(spec.evolution.added_columns) - set(old)
    free = added | (set(spec.evolution.widening) & set(old))
    if odd := [name for name in old | new if old.get(name) != new.get(name) and name not in free]:
        raise OtherSettings(f"{path} has other columns than this run writes: {', '.join(sorted(odd))}.\n{_WAY_OUT}")


def check_settings(old: Footer, new: Footer, path: AnyPath) -> None:
    """Refuse to mix results made in different ways."""
    if changes := changed_settings(old, new):
        is_captions = old.get("command") == new.get("command") == "caption" and "table" not in old
        redo = " To change stored captions, add --redo." if is_captions else ""
        raise OtherSettings(f"{path} was made with other settings: {changes}.\n{_WAY_OUT}{redo}")


def changed_settings(old: Footer, new: Footer) -> str:
    """A description of the changed settings, or an empty string."""
    names = [name for name in {**new, **old} if old.get(name) != new.get(name) and name != INT8_KL]
    for cause in ("command", "model"):  # every other difference follows from these
        if cause in names:
            names = [cause]
    return "; ".join(f"{_label(name)} was {_brief(old.get(name))}, now {_brief(new.get(name))}" for name in names)


def _label(name: str) -> str:
    return name if name in ("command", "sources", "kernels", "server_model") else flag_of(name)


def _brief(value: object) -> str:
    if isinstance(value, str) and value.startswith("file "):
        return f"a file (digest {value[5:17]})"
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else text[:97] + "..."
