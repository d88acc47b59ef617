"""A scene's draft, and its way from there to its files and rows."""

from contextlib import suppress
from dataclasses import dataclass

from mmtool.core.errors import ItemError
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.run.task import Job, Results
from mmtool.core.sources.items import content_hash
from mmtool.core.storage.names import printable
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.extras import Extras
from mmtool.core.tasks.segment.mask import MaskWriter
from mmtool.core.tasks.segment.planning import ScenePlan
from mmtool.core.tasks.segment.progress import progress_folder
from mmtool.core.tasks.segment.publishing import publish
from mmtool.core.tasks.segment.reading import check_unchanged
from mmtool.core.tasks.segment.settings import SegmentSettings


@dataclass(frozen=True)
class SceneResults:
    settings: SegmentSettings
    family: SegmentFamily
    mask_key: str
    """A digest of all that changes a mask."""

    def draft(self, plan: ScenePlan, *, resumes: bool) -> MaskWriter:
        names, outputs, threshold = self.family.class_names, self.settings.outputs, self.settings.refinements.threshold
        folder = progress_folder(outputs.folder, self.mask_key, plan.item)
        cut = threshold.bound(names, self.family.is_index) if threshold else None
        return MaskWriter(plan, len(names), cut, outputs.probabilities, folder, resumes=resumes)

    def of(self, job: Job, plan: ScenePlan, draft: MaskWriter) -> Results:
        try:
            row = draft.progress.published() if draft.progress else None
            if not row or not self.settings.outputs.has_mask(row):
                row = self._published(job, plan, draft)
        except ItemError as error:
            return self.failure(str(error))
        return Extras(self.settings, self.family).added_to(row, job.item, plan)

    def _published(self, job: Job, plan: ScenePlan, draft: MaskWriter) -> Row:
        content = job.content or content_hash(job.item)
        check_unchanged(job.item)
        paths = self.settings.outputs.paths(job.item, content, self.mask_key)
        row = publish(plan, draft, self.family.class_names, self.settings.refinements, paths)
        row |= {**paths, "sha256": content}
        if draft.progress:
            with suppress(OSError):  # it only saves time
                draft.progress.note_published(row)
        return row

    def failure(self, message: str) -> Results:
        return Extras(self.settings, self.family).failure(printable(message))
