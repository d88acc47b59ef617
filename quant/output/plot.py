"""A picture of each layer's ranges."""

from pathlib import Path

from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing
from mmtool.quant.output.tables import Ranges


def write_plot(path: Path, ranges: Ranges) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5))
    figure.subplots_adjust(left=0.08, right=0.98, top=0.94, bottom=0.09, hspace=0.25)
    for which, (axes, title) in enumerate(zip(figure.subplots(2, sharex=True), ("Keys", "Values"), strict=True)):
        seen = [pair[which] for pair in ranges.values()]
        spans = {
            "all channels": ("#b9cfe8", [(float(own.low.min()), float(own.high.max())) for own in seen]),
            "the median channel": ("#1f5fa8", [(float(own.low.median()), float(own.high.median())) for own in seen]),
        }
        for label, (colour, ends) in spans.items():
            axes.vlines(
                list(ranges), *zip(*ends, strict=True), colors=colour, linewidth=min(12, 400 / len(seen)), label=label
            )
        axes.set_title(f"{title}: least and greatest value", loc="left")
        axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set_xlabel("Layer")
    axes.legend(loc="upper left", frameon=False)
    with replacing(path) as target, fs.open_file(target, "wb") as file:
        figure.savefig(file, format="png", dpi=110)
