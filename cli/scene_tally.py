"""What `segment` shows of its rows at the end."""

from collections import Counter
from typing import Any

from rich.table import Table
from rich.text import Text

from mmtool.cli.console import console, plain, say

SHOWN_SCENES = 5


class SceneTally:
    """The first few rows, and the scores and clouds of all."""

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._hits: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()
        self._layers: set[str] = set()
        self._clouds = self._snow = self._pixels = 0
        self.unit = "scene"

    def add(self, row: dict[str, Any]) -> None:
        if (row["mask_path"] or "").endswith(".png"):
            self.unit = "photo"
        if row["cloud_layer"]:
            self._layers.add(row["cloud_layer"])
            self._clouds += row["cloud_pixels"]
            self._snow += (snow := row["snow_pixels"] or 0)
            self._pixels += row["cloud_pixels"] + snow + sum(own["pixels"] for own in row["classes"])
        if len(self._rows) < SHOWN_SCENES and row["error"] is None:
            self._rows.append(row)
        for own in row["scores"] or []:
            self._hits[own["name"]] += own["true_positives"]
            self._errors[own["name"]] += own["false_positives"] + own["false_negatives"]

    def show(self) -> None:
        from mmtool.core.tasks.segment.scoring import overlap

        table = Table(box=None, pad_edge=False, show_header=False)
        table.add_column(style="cyan", overflow="fold", max_width=44)
        table.add_column(overflow="fold")
        for row in self._rows:
            table.add_row(Text(plain(row["path"])), Text(plain(_shares(row["classes"]))))
        if self._rows:
            console.print(table)
        if self._pixels:
            layers = plain(", ".join(sorted(self._layers)))
            snow = f", and snow or ice {self._snow / self._pixels:.1%}" if self._snow else ""
            say(f"Cloud and shadow hid {self._clouds / self._pixels:.1%} of the ground{snow} ({layers}).")
        for name, hits in self._hits.items():
            if (scores := overlap(hits, self._errors[name]))["iou"] is not None:
                say(f"Against the labels, {plain(name)}: IoU {scores['iou']:.3f}, F1 {scores['f1']:.3f}")


def _shares(classes: list[dict[str, Any]]) -> str:
    if not (total := sum(own["pixels"] for own in classes)):
        return "no clear ground"
    from mmtool.core.tasks.segment.baseline import has_baseline

    shown = sorted((own for own in classes if own["pixels"]), key=lambda own: -own["pixels"])[:3]
    if len(classes) == 2 or has_baseline([own["name"] for own in classes]):
        shown = [own for own in classes[1:] if own["pixels"] or own["id"] == 1]
    return "; ".join(
        f"{own['name']} {own['pixels'] / total:.1%}"
        + ("" if own["area_km2"] is None else f", {own['area_km2']:,.2f} km2")
        for own in shown
    )
