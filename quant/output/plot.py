"""A picture of each layer's ranges, and of the KL by position."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing
from mmtool.quant.output.tables import Ranges

Spans = Sequence[Mapping[str, Any]]
"""A report's `kl_by_position`."""


def write_plot(path: Path, ranges: Ranges, curves: Mapping[str, Spans], calibrated_length: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 8.5 if curves else 5.5))
    figure.subplots_adjust(left=0.09, right=0.98, top=0.95, bottom=0.08, hspace=0.45)
    panels = figure.subplots(3 if curves else 2)
    for which, title in enumerate(("Keys", "Values")):
        _draw_ranges(panels[which], ranges, which, title)
    panels[1].legend(loc="upper left", frameon=False)
    if curves:
        _draw_kl(panels[2], curves, calibrated_length)
    with replacing(path) as target, fs.open_file(target, "wb") as file:
        figure.savefig(file, format="png", dpi=110)


def _draw_ranges(axes: Any, ranges: Ranges, which: int, title: str) -> None:
    layer_ranges = [pair[which] for pair in ranges.values()]
    spans = {
        "all channels": (
            "#b9cfe8",
            [(float(layer_range.low.min()), float(layer_range.high.max())) for layer_range in layer_ranges],
        ),
        "the median channel": (
            "#1f5fa8",
            [(float(layer_range.low.median()), float(layer_range.high.median())) for layer_range in layer_ranges],
        ),
    }
    for label, (colour, ends) in spans.items():
        axes.vlines(
            list(ranges),
            *zip(*ends, strict=True),
            colors=colour,
            linewidth=min(12, 400 / len(layer_ranges)),
            label=label,
        )
    axes.set_title(f"{title}: least and greatest value", loc="left")
    axes.set_xlabel("Layer")
    axes.xaxis.get_major_locator().set_params(integer=True)


def _draw_kl(axes: Any, curves: Mapping[str, Spans], calibrated_length: int) -> None:
    for name, spans in curves.items():
        positions = [span[end] for span in spans for end in ("start", "stop")]
        axes.plot(positions, [max(span["kl"], 1e-9) for span in spans for _ in range(2)], label=name)
    axes.axvline(calibrated_length, color="grey", linestyle=":", label="calibration length")
    axes.set(xlabel="Position", yscale="log")
    axes.set_title("KL from the unquantized model", loc="left")
    axes.legend(frameon=False, fontsize="small", ncols=2)
