"""The flags of `mmtool segment`, parsed and checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.sources.deliveries import grouped
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.listing import Listing
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import RASTERS
from mmtool.core.tasks.segment.labels import Labels
from mmtool.core.tasks.segment.options import SegmentOptions
from mmtool.core.tasks.segment.outputs import Outputs, is_own_output


@dataclass(frozen=True)
class SegmentSettings:
    model: ModelChoice
    hardware: Hardware
    options: SegmentOptions
    outputs: Outputs
    labels: Labels | None = None
    polygons: bool = False

    def __post_init__(self) -> None:
        require("," not in self.hardware.device, "segment takes one --device. For several, run a --shard on each.")

    def listing(self, named: Sequence[AnyPath], null: bool, guard: OutputGuard) -> Listing:
        return Listing(named, RASTERS, null=null, regroup=partial(grouped, skip_reason=self._skip_reason), guard=guard)

    def _skip_reason(self, path: str) -> str | None:
        return "mask" if is_own_output(path) else "label" if self.labels and self.labels.includes(path) else None
