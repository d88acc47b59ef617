"""`mmtool.quant.calibrate_kv`."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.registry import registry
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.naming import HUB_PREFIX, expanded
from mmtool.core.sources.prompts import placeholders
from mmtool.core.sources.source import Files
from mmtool.core.storage.fs import AnyPath
from mmtool.quant.calibration import calibrate_into
from mmtool.quant.flags import CalibrationFlags
from mmtool.quant.output import exports
from mmtool.quant.output.folder import check_apart, output_folder, staged
from mmtool.quant.settings import ROTATED, CalibrationSettings, DataOptions, choose_scheme


@CalibrationFlags.keywords_of
def calibrate_kv(
    sources: AnyPath | Iterable[AnyPath] = (),
    output: AnyPath = "kv-calibration",
    *,
    on_layer: Callable[[int, int], None] | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """Calibrate KV-cache scales into a folder, or finish an earlier run into it. Returns report.json's content.

    Each keyword is the `mmtool calibrate-kv` flag of the same name, and a setting that is left out is the existing
    folder's. `on_layer` gets the layers done and their total.
    """
    names, is_remote = _checked(sources), "://" in os.fspath(output)
    given = CalibrationFlags.from_keywords(keywords)
    require(
        not is_remote or "vllm" not in given.export,
        "--export vllm links to the model's files, so it needs a local folder.",
    )
    with staged(os.fspath(output)) if is_remote else nullcontext(Path(output).expanduser()) as path:
        check_apart(path, [*names, *_checked(given.eval)], given.model)
        with output_folder(path, given.overwrite) as folder:
            settings = _settings(names, keywords, folder.stored or {})
            return calibrate_into(folder, settings, on_layer or (lambda *_: None))


def _settings(sources: tuple[str, ...], keywords: dict[str, Any], stored: Mapping[str, Any]) -> CalibrationSettings:
    """Settings that are left out are the folder's."""
    if stored.get("granularity") == ROTATED or keywords.get("format") not in (None, stored.get("format")):
        stored = {**stored, "granularity": None, "symmetric": None}
    if stored.get("eval", "") is None and not (keywords.get("eval") or keywords.get("compare")):
        keywords = {"no_eval": True} | keywords
    flags = CalibrationFlags.from_keywords(keywords, stored)
    scheme = choose_scheme(flags.format, flags.granularity, flags.symmetric, flags.export)
    exports.check_scheme(flags.export, scheme, flags.tensor_parallel)
    held_out, columns = _checked(flags.eval), tuple(placeholders(flags.prompt))
    require(not (held_out and flags.no_eval), "Give --eval or --no-eval, not both.")
    return CalibrationSettings(
        model=ModelChoice(flags.model, flags.revision, flags.trust_remote_code),
        hardware=Hardware.parse(flags),
        scheme=scheme,
        data=DataOptions.within(flags, video=stored.get("video", "native")),
        selection=Selection(flags.image_column, columns, flags.split, flags.subset, registry.decodable_files()),
        sources=sources,
        held_out=None if flags.no_eval else held_out,
        null=flags.null,
        engines=flags.export,
        tensor_parallel=flags.tensor_parallel,
        compare=flags.compare,
        max_kl=flags.max_kl,
    )


def _checked(sources: AnyPath | Iterable[AnyPath]) -> tuple[str, ...]:
    names = [os.path.expanduser(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    names = [os.fspath(name) for name in expanded(names)]
    return tuple(name if name == "-" or name.startswith(HUB_PREFIX) else Files(name).path for name in names)
