"""From a finished mask to the scene's other files and its rows."""

from dataclasses import dataclass
from statistics import fmean

from mmtool.core.errors import ItemError
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.run.task import Job, Results
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.colours import has_background
from mmtool.core.tasks.segment.labels import Labels, score
from mmtool.core.tasks.segment.mask import MaskWriter
from mmtool.core.tasks.segment.outputs import Outputs
from mmtool.core.tasks.segment.polygons import polygon_rows
from mmtool.core.tasks.segment.preview import write_preview
from mmtool.core.tasks.segment.reading import ScenePlan


def error_rows(message: str, polygons: bool) -> Results:
    return [[{"error": message}]] * (1 + polygons)


@dataclass(frozen=True)
class SceneResults:
    family: SegmentFamily
    outputs: Outputs
    settings: str
    """A digest of all that changes a mask."""
    given_bands: tuple[str, ...]
    labels: Labels | None
    polygons: bool

    def paths(self, job: Job) -> dict[str, str]:
        return self.outputs.paths(job.item, job.content or "", self.settings)

    def of(self, job: Job, plan: ScenePlan, mask: MaskWriter) -> Results:
        paths = mask.paths
        row = {**mask.finish(), **plan.facts, **paths}
        try:
            if "preview_path" in paths:
                write_preview(plan, self.family, self.given_bands, paths["mask_path"], paths["preview_path"])
            if self.labels:
                row |= self._scores(job, self.labels, row)
        except ItemError as error:
            return self.failure(str(error))
        return (
            [[row], polygon_rows(paths["mask_path"], plan.grid, self.family.class_names)] if self.polygons else [[row]]
        )

    def failure(self, message: str) -> Results:
        return error_rows(message, self.polygons)

    def _scores(self, job: Job, labels: Labels, row: Row) -> Row:
        label, names = labels.of(job.item), self.family.class_names
        scores = label and score(row["mask_path"], label.parts[0], names)
        if not label or not scores:
            why = f"no label in {label.path} falls on the scene" if label else "no one file in --labels has its name"
            return {"warnings": [*row["warnings"], f"not scored: {why}"]}
        present = [own for own in scores[has_background(names) :] if own["iou"] is not None]
        means = {name: fmean(own[name] for own in present) for name in ("iou", "f1") if present}
        return {"labels_path": label.path, "scores": scores, **means}
