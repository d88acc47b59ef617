"""`mmtool.core.embed`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import flag_of, require
from mmtool.core.flags.common import PrivateUrlFlags
from mmtool.core.flags.embed import DEFAULT_EMBED_MODEL, EmbedFlags, ImageFlags, TileFlags
from mmtool.core.flags.segment import SceneFlags, SegmentFlags
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.embed_family import EmbedFamily, SceneEncoder
from mmtool.core.registry.registry import registry
from mmtool.core.run.executors import run
from mmtool.core.run.options import RunOptions
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import TaskFactory
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.memory import named_sources
from mmtool.core.sources.source import Source
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.layout import layout_of
from mmtool.core.table.snapshot import kind_of, resumed_footer
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.embed.images import EmbedImages
from mmtool.core.tasks.inputs import InputSettings, adds_exif, with_stored_keep


@EmbedFlags.keywords_of
def embed(
    sources: Any,
    output: AnyPath | None = "embeddings.parquet",
    *,
    on_row: Callable[[dict[str, Any]], None] | None = None,
    on_progress: Callable[[Summary], None] | None = None,
    **keywords: Any,
) -> Summary:
    """Write an embedding for each image, or for each tile of a scene, or finish an earlier run into the same output.

    Each keyword is the `mmtool embed` flag of the same name. Sources, settings that are left out, rows, errors and
    `output=None` are as in `caption`.
    """
    table = None if output is None else layout_of(output)
    footer = (
        None if keywords.get("overwrite") else resumed_footer(table, "embeddings") or resumed_footer(table, "tiles")
    )
    flags = EmbedFlags.from_keywords(with_stored_keep(keywords, footer), footer)
    require(table or not flags.report, "--report needs a table. Name one with -o.")
    hardware, options = Hardware.parse(flags), RunOptions.of(flags, [table], on_row, on_progress)
    build_task, listing = opened(flags, footer, sources, OutputGuard([table, flags.report]))
    summary = run(build_task, hardware, listing, options)
    if flags.report and output:
        from mmtool.core.tasks.export.api import export

        export(output, report=flags.report, overwrite=flags.overwrite)
    return summary


def opened(flags: EmbedFlags, footer: Footer | None, sources: Any, guard: OutputGuard) -> tuple[TaskFactory, Listing]:
    """The model decides whether the sources are read as images or as scenes."""
    flags.check_values()
    require("," not in flags.device, "embed takes one --device. For several, run a --shard on each.")
    choice = ModelChoice(flags.model, flags.revision, flags.trust_remote_code, flags.config)
    named = list(named_sources(sources))
    if not (kind_of(footer) == "tiles" if footer else _reads_scenes(choice)):
        _refuse(flags, TileFlags.declared(), f"is for scenes, and {flags.model} is a model of images")
        inputs = image_inputs(flags, footer)
        listing = inputs.open(named, guard, null=flags.null, lazily=bool(flags.shard or flags.ray))
        return partial(EmbedImages, choice, inputs, flags.frames, flags.score), listing
    from mmtool.core.tasks.embed.scenes import EmbedScenes
    from mmtool.core.tasks.segment.settings import SegmentSettings

    _refuse(flags, [*ImageFlags.declared(), "report"], f"is for images, and {flags.model} is a model of scenes")
    settings = SegmentSettings.of(SegmentFlags(**vars(SceneFlags.within(flags))))
    paths = [name for name in named if not isinstance(name, Source)]
    require(len(paths) == len(named), "Scenes are named by their paths.")
    return partial(EmbedScenes, choice, settings), settings.listing(paths, flags.null, guard)


def image_inputs(flags: EmbedFlags, footer: Footer | None) -> InputSettings:
    """The scored text is kept, so that a row is scored again when it changes, and an export has it."""
    keep = tuple(dict.fromkeys([*flags.keep, *filter(None, [flags.score])]))
    return InputSettings.within(flags, keep=keep, adds_exif=adds_exif(flags, footer))


def _reads_scenes(choice: ModelChoice) -> bool:
    if choice.model == DEFAULT_EMBED_MODEL:
        return False
    checkpoint = registry.find(choice, EmbedFamily)  # type: ignore[type-abstract]
    return issubclass(registry.family_for(checkpoint, EmbedFamily), SceneEncoder)  # type: ignore[type-abstract]


def _refuse(flags: EmbedFlags, names: Iterable[str], reason: str) -> None:
    defaults = EmbedFlags()
    for name in (name for name in names if name not in PrivateUrlFlags.declared()):
        require(getattr(flags, name) == getattr(defaults, name), f"{flag_of(name)} {reason}.")
