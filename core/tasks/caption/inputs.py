"""A captioning job's sources, opened and checked against its settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from mmtool.core.engine.options import several
from mmtool.core.errors import require
from mmtool.core.media import exif
from mmtool.core.registry.registry import registry
from mmtool.core.sources.datasets.features import StoredFeatures
from mmtool.core.sources.datasets.hugging_face import HuggingFaceImages
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import BUILT_IN_FIELDS, Selection
from mmtool.core.sources.datasets.unopened import Unopened, with_columns
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.hints import hint_files
from mmtool.core.sources.listing import Listing, Piped
from mmtool.core.sources.source import Files, Source
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import printable
from mmtool.core.storage.urls import is_url
from mmtool.core.tasks.caption.columns import ExtraColumns, check_columns
from mmtool.core.tasks.caption.intake import Intake
from mmtool.core.tasks.caption.settings import CaptionSettings


@dataclass(frozen=True)
class CaptionInputs:
    listing: Listing | None
    """None where dummy input is profiled."""
    columns: ExtraColumns
    stored_features: list[StoredFeatures]
    needs_tower: bool

    @classmethod
    def open(
        cls,
        named: Sequence[AnyPath | Source] | None,
        settings: CaptionSettings,
        null: bool,
        guard: OutputGuard,
        *,
        is_shared: bool = False,
    ) -> Self:
        """Of a job that `is_shared` among workers, each opens only its own partitions."""
        dataset, intake, kind = settings.dataset, settings.intake, registry.decodable_files()
        fields = [name for name in intake.placeholders if name not in intake.columns]
        selection = Selection(
            dataset.image_columns,
            several([*dataset.keep, *fields]),
            dataset.split,
            dataset.subset,
            kind,
            dataset.links,
            tuple(intake.hints),
        )
        opener, listing = partial(_opened, selection, guard, is_shared), None
        if named is not None:
            opened = partial(with_columns, selection=selection)
            listing = Listing(
                named,
                kind,
                null=null,
                opener=opener,
                guard=guard,
                links=dataset.links,
                opened=opened,
                regroup=intake.listed if intake.changes_listing else None,
            )
        sources = listing.sources if listing else []
        for path in (source.location for source in sources if source.location):
            is_sidecar = settings.sidecars and settings.sidecars.would_replace(path)
            require(not is_sidecar, f"The source {path} has the name of an image's sidecar. Choose another --sidecar.")
        require(
            any(isinstance(source, HuggingFaceImages) for source in sources) or not (dataset.split or dataset.subset),
            "--split and --subset apply to Hugging Face datasets, and no source is one.",
        )
        wanted = [name for name in fields if name not in BUILT_IN_FIELDS]
        _check_placeholders([name for name in wanted if not any(name in own.types for own in sources)], listing, intake)
        columns = settings.extra_columns(sources)
        has_files = any(source.holds_files for source in sources)
        require(has_files or not settings.sidecars, "--sidecar needs images that are files.")
        stored = [source for source in sources if isinstance(source, StoredFeatures)]
        return cls(listing, columns, stored, not sources or len(stored) < len(sources))


def _check_placeholders(names: list[str], listing: Listing | None, intake: Intake) -> None:
    """One that is no column must be a hint. Where no image of a folder or a manifest has it, it is a slip."""
    sources = listing.sources if listing else []
    has_files = [own for own in sources if own.holds_files or isinstance(own, StoredFeatures)]
    is_by_name = any(isinstance(own, Piped) or (isinstance(own, Files) and fs.is_file(own.path)) for own in sources)
    for name in names:
        advice = " For EXIF tags, add --exif." if name in exif.COLUMNS else ""
        if listing and name in intake.hints and has_files:
            if is_by_name and not advice:
                continue
            with listing.only(own for own in has_files if not isinstance(own, Piped)).items() as items:
                paths = (path for item in items for _, path in hint_files(item, [name]))
                if fs.is_file(first := next(paths, "")) or any(map(fs.is_file, paths)):
                    continue
            advice += f" No image has a hint file either, such as {printable(first)}." * bool(first)
        check_columns([name], sources, "the prompt (write {{{}}} to keep the braces)", advice)


def _opened(selection: Selection, guard: OutputGuard, is_shared: bool, name: str) -> list[Source]:
    """Features that are saved into a folder of shards are no further shard."""
    found = open_dataset(name, selection, lazily=is_shared or is_url(name))
    ours = (one for one in found if isinstance(one, Unopened) and guard.output_at(one.path))
    inside = {one: one.open() for one in ours}
    found = [own for one in found for own in (inside.get(one, [one]) if isinstance(one, Unopened) else [one])]
    others = [one for one in found if not (isinstance(one, StoredFeatures) and guard.output_at(one.container.shown))]
    return others or found
