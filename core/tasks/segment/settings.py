"""The flags of `mmtool segment`, parsed and checked."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import UsageError, require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.stac import open_stac
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import IMAGES, SCENES
from mmtool.core.tasks.segment.labels import Labels
from mmtool.core.tasks.segment.options import SegmentOptions
from mmtool.core.tasks.segment.outputs import Outputs, is_own_output
from mmtool.core.tasks.segment.refinements import Refinements
from mmtool.core.tasks.segment.zones import Zones


@dataclass(frozen=True)
class SegmentSettings:
    model: ModelChoice
    hardware: Hardware
    options: SegmentOptions
    outputs: Outputs
    refinements: Refinements = field(default_factory=Refinements)
    labels: Labels | None = None
    polygons: bool = False
    """Whether the run keeps a table of them."""
    exports_polygons: bool = False
    zones: Zones | None = None
    allow_private_urls: bool = False

    def __post_init__(self) -> None:
        require("," not in self.hardware.device, "segment takes one --device. For several, run a --shard on each.")

    @property
    def table_count(self) -> int:
        return 1 + self.polygons + bool(self.zones)

    def listing(self, named: Sequence[AnyPath], null: bool, guard: OutputGuard) -> Listing:
        """The task narrows it to scenes or to photos, once the model is known."""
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
