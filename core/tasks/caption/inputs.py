"""A captioning job's sources, opened and checked against its settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from mmtool.core.engine.options import several
from mmtool.core.errors import require
from mmtool.core.registry.registry import registry
from mmtool.core.sources.datasets.features import StoredFeatures
from mmtool.core.sources.datasets.hugging_face import HuggingFaceImages
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import BUILT_IN_FIELDS, Selection
from mmtool.core.sources.datasets.unopened import Unopened, with_columns
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.prompts import placeholders
from mmtool.core.sources.source import Source
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url
from mmtool.core.tasks.caption.columns import ExtraColumns, check_columns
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
        dataset, fields, kind = settings.dataset, placeholders(settings.generation.prompt), registry.decodable_files()
        selection = Selection(
            dataset.image_columns, several([*dataset.keep, *fields]), dataset.split, dataset.subset, kind, dataset.links
        )
        opener, listing = partial(_opened, selection, guard, is_shared), None
        if named is not None:
            opened = partial(with_columns, selection=selection)
            listing = Listing(named, kind, null=null, opener=opener, guard=guard, links=dataset.links, opened=opened)
        sources = listing.sources if listing else []
        for path in (source.location for source in sources if source.location):
            is_sidecar = settings.sidecars and settings.sidecars.would_replace(path)
            require(not is_sidecar, f"The source {path} has the name of an image's sidecar. Choose another --sidecar.")
        require(
            any(isinstance(source, HuggingFaceImages) for source in sources) or not (dataset.split or dataset.subset),
            "--split and --subset apply to Hugging Face datasets, and no source is one.",
        )
        wanted = [name for name in fields if name not in BUILT_IN_FIELDS]
        check_columns(wanted, sources, "the prompt (write {{{}}} to keep the braces)")
        columns = ExtraColumns(dataset.keep, sources, settings.schema.types if settings.schema else {})
        has_files = any(source.holds_files for source in sources)
        require(has_files or not settings.sidecars, "--sidecar needs images that are files.")
        stored = [source for source in sources if isinstance(source, StoredFeatures)]
        return cls(listing, columns, stored, not sources or len(stored) < len(sources))


def _opened(selection: Selection, guard: OutputGuard, is_shared: bool, name: str) -> list[Source]:
    """Features that are saved into a folder of shards are no further shard."""
    found = open_dataset(name, selection, lazily=is_shared or is_url(name))
    ours = (one for one in found if isinstance(one, Unopened) and guard.output_at(one.path))
    inside = {one: one.open() for one in ours}
    found = [own for one in found for own in (inside.get(one, [one]) if isinstance(one, Unopened) else [one])]
    others = [one for one in found if not (isinstance(one, StoredFeatures) and guard.output_at(one.container.shown))]
    return others or found
