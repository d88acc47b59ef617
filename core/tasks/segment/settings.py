"""The flags of `mmtool segment`, parsed and checked."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import UsageError, require
from mmtool.core.flags.segment import SegmentFlags
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.stac import open_stac
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import IMAGES, SCENES, extension_of
from mmtool.core.tasks.segment.combining.settings import Combining
from mmtool.core.tasks.segment.options import SegmentOptions, band_list
from mmtool.core.tasks.segment.outputs import Outputs, is_own_output
from mmtool.core.tasks.segment.refinements import Refinements
from mmtool.core.tasks.segment.scoring import Labels
from mmtool.core.tasks.segment.table_file import TableFile
from mmtool.core.tasks.segment.zones import Zones


@dataclass(frozen=True)
class SegmentSettings:
    model: ModelChoice
    hardware: Hardware
    options: SegmentOptions
    outputs: Outputs
    refinements: Refinements
    labels: Labels | None
    polygons: bool
    """Whether the run keeps a table of polygons."""
    polygon_file: TableFile | None
    """Where they go in place of that, when they are written once for all scenes."""
    zones: Zones | None
    allow_private_urls: bool
    combining: Combining

    @classmethod
    def of(cls, flags: SegmentFlags) -> "SegmentSettings":
        combining, polygon_file, whole = Combining.of(flags), None, (".gpkg", ".geojson")
        if flags.polygons and (combining.asked_by or extension_of(os.fspath(flags.polygons)) in whole):
            require(not flags.shard, f"{flags.polygons} covers a whole job. Add it to a last run without --shard.")
            polygon_file = TableFile(flags.polygons, "polygons", (*whole, ".parquet"), flags.overwrite)
        return cls(
            ModelChoice(flags.model, flags.revision, flags.trust_remote_code, flags.config),
            Hardware.parse(flags),
            SegmentOptions.within(flags, bands=band_list(flags.bands)),
            Outputs.at(os.path.expanduser(flags.masks), flags.probabilities, flags.preview or flags.report is not None),
            Refinements.parse(flags),
            None if flags.labels is None else Labels(os.path.expanduser(flags.labels)),
            flags.polygons is not None and not polygon_file,
            polygon_file,
            None if flags.zones is None else Zones(flags.zones),
            flags.allow_private_urls,
            combining,
        )

    def __post_init__(self) -> None:
        require("," not in self.hardware.device, "segment takes one --device. For several, run a --shard on each.")

    def for_masks_alone(self) -> "SegmentSettings":
        """The same mapping, with nothing made from the masks."""
        outputs = replace(self.outputs, probabilities=False, preview=False)
        combining = replace(self.combining, asked_by=None)
        nothing: dict[str, Any] = {"labels": None, "polygons": False, "polygon_file": None, "zones": None}
        return replace(self, outputs=outputs, combining=combining, **nothing)

    @property
    def table_count(self) -> int:
        return 1 + self.polygons + bool(self.zones)

    def listing(self, named: Sequence[AnyPath], null: bool, guard: OutputGuard) -> Listing:
        """The sources' listing. The task narrows it to scenes or to photos, once the model is known."""
        for baseline in self.refinements.baseline:
            folder = os.path.dirname(baseline.path)
            for path in (
                path for path in map(str, named) if folder and is_own_output(path) and os.path.dirname(path) == folder
            ):
                raise UsageError(f"--baseline takes one mask, and {path} follows it. Write --baseline before each.")
        guard.check(*self.refinements.files, self.zones.path if self.zones else None)
        return Listing(
            named,
            SCENES | IMAGES,
            null=null,
            guard=guard,
            opener=partial(open_stac, allow_private=self.allow_private_urls),
        )
