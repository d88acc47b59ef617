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
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.prompts import BUILT_IN_FIELDS, placeholders
from mmtool.core.sources.source import Source
from mmtool.core.storage.fs import AnyPath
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
    def open(cls, named: Sequence[AnyPath | Source] | None, settings: CaptionSettings, null: bool) -> Self:
        dataset, fields, kind = settings.dataset, placeholders(settings.generation.prompt), registry.decodable_files()
        selection = Selection(
            dataset.image_columns, several([*dataset.keep, *fields]), dataset.split, dataset.subset, kind
        )
        opener = partial(open_dataset, selection=selection)
        listing = None if named is None else Listing(named, kind, null=null, opener=opener)
        sources = listing.sources if listing else []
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
