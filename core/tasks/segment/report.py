"""The report's cards for `segment`: a preview, each class's area, and the warnings."""

from contextlib import suppress
from functools import partial
from html import escape
from types import MappingProxyType

from PIL import Image

from mmtool.core.storage import fs
from mmtool.core.table.spec import Row
from mmtool.core.tasks.page import Page
from mmtool.core.tasks.segment.columns import CLOUD, SNOW, class_colours, class_names_of
from mmtool.core.tasks.segment.outputs import Outputs

_MAX_CLASSES = 8


class Report(Page):
    title, verb, side = "Segments", "segmented", 400
    worst = MappingProxyType({"iou": min, "cloud_pixels": max, "nodata_pixels": max})

    def add(self, path: str, row: Row, outputs: Outputs) -> None:
        measures, failed = {name: row.get(name) for name in self.worst}, row.get("error") is not None
        self.add_card(path, partial(_preview, row, outputs), _body(row), [measures], failed=failed)


def _preview(row: Row, outputs: Outputs) -> Image.Image | None:
    if row.get("preview_path"):
        with suppress(OSError), fs.open_file(outputs.here(row["preview_path"])) as file:
            return Image.open(file, formats=["PNG"]).copy()
    return None


def _body(row: Row) -> str:
    lines = []
    if row.get("error"):
        lines.append(f"<p>{escape(row['error'])}</p>")
    if row.get("classes"):
        lines.append(f"<table>{''.join(_totals(row))}</table>")
    if (row.get("mask_path") or "").endswith(".tif") and not row.get("cloud_layer"):
        lines.append("<p>Clouds are not masked.</p>")
    if row.get("iou") is not None:
        lines.append(f"<p>Against the labels: IoU {row['iou']:.3f}, F1 {row['f1']:.3f}</p>")
    return "".join([*lines, *(f'<p class="warning">{escape(text)}</p>' for text in row.get("warnings") or ())])


def _totals(row: Row) -> list[str]:
    """The table rows of class totals. Percentages are of all pixels, including nodata."""
    classes, colours, clouds = row["classes"], class_colours(class_names_of(row)), row.get("cloud_pixels") or 0
    total = max(1, sum(entry["pixels"] for entry in classes) + row["nodata_pixels"])
    if len(classes) > _MAX_CLASSES:
        classes = sorted((entry for entry in classes if entry["pixels"]), key=lambda entry: -entry["pixels"])[
            :_MAX_CLASSES
        ]
    lines = [(f"rgb{colours[entry['id']]}", entry["name"], entry["pixels"], entry["area_km2"]) for entry in classes]
    lines += (
        [(f"rgb{CLOUD}", f"cloud and shadow ({row['cloud_layer']})", clouds, None)] if row.get("cloud_layer") else []
    )
    snow = row.get("snow_pixels") or 0
    rest = [(f"rgb{SNOW}", "snow and ice", snow), ("none", "no data", row["nodata_pixels"] - clouds - snow)]
    lines += [(*line, None) for line in rest if line[2]]
    return [
        f'<tr><td><i style="background:{colour}"></i>{escape(name)}</td><td>{pixels / total:.1%}</td>'
        f"<td>{'' if area is None else f'{area:,.2f} km²'}</td></tr>"
        for colour, name, pixels, area in lines
    ]
