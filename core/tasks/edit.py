"""`mmtool.core.edit`: changing captions, and rejecting, restoring or purging items. The review page calls it too."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from dataclasses import replace as replaced
from itertools import groupby

from mmtool.core.errors import UsageError, require
from mmtool.core.flags.declaration import several
from mmtool.core.sources.naming import stdin_paths
from mmtool.core.sources.stored import piece_columns
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.editing import editing
from mmtool.core.table.query import quoted
from mmtool.core.table.snapshot import Snapshot, kind_of, snapshot
from mmtool.core.tasks.caption.curation import Curated, Curation
from mmtool.core.tasks.caption.naming import find_named
from mmtool.core.tasks.caption.selection import check_kind, selected_rows
from mmtool.core.tasks.caption.sidecar_edits import Edits, sidecar_edits
from mmtool.core.tasks.inputs import InputSettings

Key = tuple[str, str]
"""A row's `item_id` and `prompt`."""


@dataclass(frozen=True)
class Target:
    """One row of an item that is selected."""

    key: Key
    path: str
    curated: Curated
    is_selected: bool
    has_failed: bool
    is_gone: bool


Action = Callable[[list[Target]], Iterable[Curated] | None]
"""Gives all of an item's rows their new values. None removes the item."""


@dataclass
class Edited:
    """What an edit changed, or with `dry_run` would change."""

    selected: int = 0
    changed: int = 0
    """Both count rows."""
    paths: list[str] = field(default_factory=list)
    """Those of the changed items."""
    old_values: Edits = field(default_factory=dict, repr=False)
    new_values: Edits = field(default_factory=dict, repr=False)
    """The changed rows' values, for `undoing`."""


def edit(
    table: AnyPath,
    paths: AnyPath | Iterable[AnyPath] = (),
    *,
    where: str | None = None,
    set: str | None = None,
    replace: tuple[str, str] | None = None,
    reject: bool = False,
    restore: bool = False,
    purge: bool = False,
    join: AnyPath | Iterable[AnyPath] = (),
    match: str | None = None,
    null: bool = False,
    dry_run: bool = False,
) -> Edited:
    """Change the rows that `paths` and `where` select. Each keyword is the `mmtool edit` flag of the same name."""
    given = {
        "--set": None if set is None else setting(set),
        "--replace": None if replace is None else replacing(*replace),
        "--reject": rejecting if reject else None,
        "--restore": restoring if restore else None,
        "--purge": _purging if purge else None,
    }
    actions = [action for action in given.values() if action]
    require(len(actions) == 1, f"Give one of {', '.join(given)}.")
    typed = [os.fspath(path) for path in several(paths)]
    require(typed or where or replace or purge, "Say which rows: paths, or --where. For all of them, --where true.")
    names = [path for name in typed for path in (stdin_paths(null) if name == "-" else [name])] if typed else None
    with_hidden = restore or purge or names is not None
    return apply(
        table, actions[0], names, where, join=several(join), match=match, with_hidden=with_hidden, dry_run=dry_run
    )


def apply(
    name: AnyPath,
    action: Action,
    paths: Sequence[str] | None = None,
    where: str | None = None,
    *,
    ids: Collection[str] | None = None,
    join: Sequence[AnyPath] = (),
    match: str | None = None,
    with_hidden: bool = False,
    dry_run: bool = False,
) -> Edited:
    """The changes are on disk when this returns, together with any new edits in those items' sidecars."""
    with ExitStack() as stack:
        table = stack.enter_context(snapshot(name))  # a wrong name is refused before a lock makes its folder
        check_kind(table, "`edit`")
        editor = None if dry_run else stack.enter_context(editing(name))
        table = editor.table if editor else table
        ids = ids if paths is None else _ids_named(paths, table)
        from_sidecars, result, removed = sidecar_edits(table, ids), Edited(), []
        for targets in _targets(table, where, ids, join, match, with_hidden, from_sidecars):
            values = action(targets)
            pairs = [] if values is None else zip(targets, values, strict=True)
            changed = [(target, curated) for target, curated in pairs if curated != target.curated]
            removed += [targets[0].key[0]] if values is None else []
            result.selected += sum(target.is_selected for target in targets)
            result.changed += len(targets) if values is None else len(changed)
            result.paths += [targets[0].path] if changed or values is None else []
            result.old_values |= {target.key: target.curated for target, _ in changed}
            result.new_values |= {target.key: curated for target, curated in changed}
        is_rewritten = any(
            (new.is_edited or result.old_values[key].caption is None) and new.caption != result.old_values[key].caption
            for key, new in result.new_values.items()
        )
        require(
            not (is_rewritten and table.footer.get("schema")),
            "These answers follow a schema, and their fields' columns would not agree with an edit. Use --redo.",
        )
        require(
            not is_rewritten or kind_of(table.footer) == "captions",
            "A table of embeddings has no captions to change. Change the text in its dataset, and embed that again.",
        )
        if editor:
            curation = Curation.of(table)
            changes = {key: curation.values(curated) for key, curated in (from_sidecars | result.new_values).items()}
            editor.save(changes, curation.stored_types, removed)
    return result


def setting(text: str, prompt: str | None = None) -> Action:
    """With `prompt`, it sets only that prompt's row."""
    require(text == text.encode(errors="replace").decode(), "--set takes text in UTF-8.")

    def set_caption(targets: list[Target]) -> list[Curated]:
        chosen = [target for target in targets if target.is_selected and prompt in (None, target.key[1])]
        if len(chosen) > 1:
            raise UsageError(
                f"{chosen[0].path} has several prompts. Choose one, as with --where \"prompt LIKE '%word%'\"."
            )
        return [
            target.curated.with_caption(text) if target in chosen and not target.has_failed else target.curated
            for target in targets
        ]

    return set_caption


def replacing(old: str, new: str) -> Action:
    require(old, "--replace needs a text to look for.")
    require(new == new.encode(errors="replace").decode(), "--replace takes text in UTF-8.")
    return lambda targets: (
        target.curated.with_caption(target.curated.caption.replace(old, new))
        if target.is_selected and target.curated.caption and not target.has_failed
        else target.curated
        for target in targets
    )


def rejecting(targets: list[Target]) -> Iterable[Curated]:
    return (replaced(target.curated, rejected=True) for target in targets)


def restoring(targets: list[Target]) -> Iterable[Curated]:
    """A rejected item comes back with its edits. A second restore undoes those."""
    if targets[0].curated.rejected:
        return (replaced(target.curated, rejected=None) for target in targets)
    return (
        target.curated.with_caption(target.curated.original) if target.is_selected else target.curated
        for target in targets
    )


def undoing(done: Edited) -> Action:
    """A row that has been changed again since stays as it is."""
    return lambda targets: (
        done.old_values[target.key] if done.new_values.get(target.key) == target.curated else target.curated
        for target in targets
    )


def _purging(targets: list[Target]) -> Iterable[Curated] | None:
    return None if targets[0].is_gone or targets[0].curated.rejected else [target.curated for target in targets]


def _ids_named(paths: Sequence[str], table: Snapshot) -> set[str]:
    selection = InputSettings(image_column=tuple(table.footer.get("image_column") or ())).selection()
    named = find_named(paths, table, selection)
    if named.unknown:
        raise UsageError(f"The table has no row for {', '.join(named.unknown[:5])}. Nothing was changed.")
    return named.ids


def _targets(
    table: Snapshot,
    where: str | None,
    ids: Collection[str] | None,
    join: Sequence[AnyPath],
    match: str | None,
    with_hidden: bool,
    from_sidecars: Edits,
) -> Iterator[list[Target]]:
    curation, pieces = Curation.of(table), piece_columns(table)
    names = "item_id", "prompt", "path", "caption", "error", *curation.types, *pieces.all
    columns = ", ".join(f"w.{quoted(name)}" for name in names)
    is_named, values = ("true", []) if ids is None else ("item_id IN (SELECT unnest(?::VARCHAR[]))", [list(ids)])
    query = (
        f"SELECT {columns}, t.item_id IS NOT NULL AS is_selected FROM whole w LEFT JOIN t USING (item_id, prompt) "
        f"WHERE w.item_id IN (SELECT item_id FROM t WHERE {is_named}) ORDER BY w.path, w.item_id, w.prompt"
    )
    with selected_rows(table, where, join=join, match=match, with_hidden=with_hidden, edits=from_sidecars) as rows:
        for key, group in groupby(rows.stream(query, *values), lambda row: row["item_id"]):
            yield [
                Target(
                    (key, row["prompt"]),
                    piece.path_in(row["path"]) if (piece := pieces.piece(row)) else row["path"],
                    curation.read(row),
                    row["is_selected"],
                    row["error"] is not None,
                    row[curation.marks.gone],
                )
                for row in group
            ]
