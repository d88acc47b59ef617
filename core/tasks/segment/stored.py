"""Whether a stored row's mask, and its scores, are still those of its scene."""

import os
from dataclasses import dataclass

from mmtool.core.sources.items import Item
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_url
from mmtool.core.table.identity import Stamp
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.outputs import beside_scene, is_photo, side_files_of
from mmtool.core.tasks.segment.settings import SegmentSettings


def remote_content(item: Item) -> str | None:
    """A remote scene is never read whole, so its files' versions stand in for its hash."""
    return item.stamp if not is_photo(item) and any(is_url(part.path) for part in item.parts) else None


def stored_content(row: Row) -> str:
    return str(row["sha256"] or Stamp.parse(row["item_stamp"]).content)


@dataclass(frozen=True)
class StoredWork:
    settings: SegmentSettings
    mask_key: str

    def work_id(self, item: Item, content: str) -> str:
        """`MASK` or `MASK+LABELS`."""
        mask = _digest(content, item.path, "", beside_scene(item))
        return "+".join(filter(None, [mask, self._labels(item)]))

    def has_mask(self, item: Item, row: Row) -> bool:
        """For a row of the item's content."""
        outputs, beside, content = self.settings.outputs, side_files_of(item), stored_content(row)
        if not outputs.has_mask(row):
            return False
        works = (_digest(content, row["path"], labels, beside_scene(item)) for labels in ("", self._labels(item)))
        if row["work_id"].partition("+")[0] in works:
            return True
        if not Stamp.parse(row["item_stamp"]).origin:  # the first release did not record side files
            return outputs.is_newer_than(row, beside)
        own = outputs.paths(item, content, self.mask_key)["mask_path"]
        return os.path.basename(own) == os.path.basename(str(row["mask_path"]))

    def has_scores(self, item: Item, row: Row) -> bool:
        """A run without --labels leaves the scores of an earlier one as they are."""
        if not self.settings.labels:
            return True
        labels = self._labels(item)
        return bool(row["work_id"].partition("+")[2] == labels and (labels or row["warnings"]))

    def _labels(self, item: Item) -> str:
        return self.settings.labels.stamp(item) if self.settings.labels else ""


def _digest(content: str, path: str, labels: str, beside: str) -> str:
    """The path counts because each scene gets a mask of its own, and because a name can say what the bands are.

    Only older rows have their labels in here.
    """
    return digest(content, path, labels, *filter(None, [beside]))
