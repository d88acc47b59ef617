"""The settings that a redo takes from its table."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import flag_of, require
from mmtool.core.table.snapshot import kind_of, snapshot
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.caption.server.job import UNCONFIRMED
from mmtool.core.tasks.caption.task import ON_A_SERVER

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_OTHERS = ("model", "schema", "exif", "clip_seconds", "image_column", "keep")
_INHERITED = {*(own.name for own in fields(GenerationOptions)), *_OTHERS} - {"video"}
_REFUSED = ("overwrite", "shard", "ray", "save_features")


def inherits_on_redo(caption: Callable[P, T]) -> Callable[P, T]:
    """Only a wrapper can tell a keyword that was left out from one that was given its default."""
    parameters = signature(caption)

    @wraps(caption)
    def call(*arguments: P.args, **given: P.kwargs) -> T:
        if given.get("redo"):
            bound = parameters.bind(*arguments, **given)
            bound.apply_defaults()
            require(bound.arguments["output"] is not None, "--redo replaces rows of a table. Name it with -o.")
            with snapshot(bound.arguments["output"]) as table:
                given.update(_inherited(table.footer, given))
        return caption(*arguments, **given)

    return call


def _inherited(footer: Footer, given: Mapping[str, Any]) -> dict[str, Any]:
    require(kind_of(footer) == "captions", f"--redo is for a table of captions, and this one holds {kind_of(footer)}.")
    for name in _REFUSED:
        require(not given.get(name), f"{flag_of(name)} does not apply with --redo.")
    stored = {**footer, **(footer.get(UNCONFIRMED) or {})}
    names = _INHERITED - set(given)
    if footer["revision"] == ON_A_SERVER:
        require(given.get("server") or "model" in given, "A server made this table. Add --server, or a model with -m.")
        names |= {"server_option"} - set(given) if given.get("server") else set()
    if given.get("temperature") == 0:
        names -= {"top_p"}
    if given.get("choices"):
        names -= {"stop_on_loop"}
    if footer.get("kv_cache") and not given.get("kv_cache"):
        log.warning("The table does not say where its --kv-cache is, so these rows are made without one.")
    return {name: stored[name] for name in names if stored.get(name) is not None}
