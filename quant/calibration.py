"""From samples to a finished output folder."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mmtool.core.compute.hardware import Hardware
from mmtool.quant.data.batches import Batcher
from mmtool.quant.data.samples import Sample
from mmtool.quant.evaluation import measure_damage
from mmtool.quant.output.folder import OutputFolder
from mmtool.quant.output.plot import write_plot
from mmtool.quant.output.tables import write_tables
from mmtool.quant.settings import DataOptions, Scheme
from mmtool.quant.streaming.layers import LayerByLayer, begin, ranges_of
from mmtool.quant.streaming.model import StreamedModel
from mmtool.quant.streaming.replay import Replayer
from mmtool.quant.streaming.sizing import Sizing
from mmtool.quant.streaming.workspace import Workspace
from mmtool.quant.target_model import Subject

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    subject: Subject
    scheme: Scheme
    options: DataOptions
    hardware: Hardware
    settings: dict[str, Any]

    @torch.no_grad()
    def run(
        self,
        folder: OutputFolder,
        splits: dict[str, Sequence[Sample]],
        notes: dict[str, Any],
        on_layer: Callable[[int, int], None],
    ) -> dict[str, Any]:
        """Returns the report, which begins with the settings and the `notes`."""
        runtime = self.hardware.runtime(self.settings["precision"])
        log.info(
            "Reading %s layer by layer (%s on %s).", self.subject.checkpoint.name, runtime.precision, runtime.device
        )
        streamed = self.subject.open(runtime)
        sizing = Sizing(streamed, self.subject.text_config, self.hardware)
        sizing.rows(max(2, *(len(sample.ids) for samples in splits.values() for sample in samples)))
        replayer, workspace = Replayer(streamed), Workspace(folder.path, runtime.device)
        state = folder.state
        if state is None or state["settings"] != self.settings:
            batcher = Batcher(streamed, replayer, self.subject.family, self.options, sizing)
            state = begin(workspace, self.settings, {name: batcher.batches(own) for name, own in splits.items()})
        LayerByLayer(streamed, replayer, self.scheme, workspace, state).run(on_layer)
        ranges = ranges_of(state)
        values = sum(seen.low.numel() for pair in ranges.values() for seen in pair)
        report = (
            self.settings
            | notes
            | {
                "calibration": {"samples": len(splits["calibration"]), "tokens": state["tokens"]["calibration"]},
                "held_out": {"samples": len(splits["held-out"]), "tokens": state["tokens"]["held-out"]},
                "bits_per_value": self.scheme.bits,
                "cache_bytes_per_token": values * self.scheme.bits // 8,
                "cache_bytes_per_token_16_bit": values * 2,
                "attention_modules": {
                    str(n): _stored_name(streamed, module) for n, module in replayer.attention.items()
                },
            }
        )
        if splits["held-out"]:
            report |= measure_damage(replayer, workspace, state, sizing.scored_positions)
        folder.discard_results()
        write_tables(folder.path, self.settings, self.scheme, ranges)
        write_plot(folder.path / "ranges.png", ranges)
        folder.write_report(report)
        return report


def _stored_name(streamed: StreamedModel, module: torch.nn.Module) -> str:
    """The module's name in the checkpoint's files, which can differ from its place in transformers' model."""
    own = streamed.names[module]
    for name in streamed.weights.under(own):
        if (key := streamed.weights.stored.get(name, "")).endswith(ending := name.removeprefix(own)):
            return key.removesuffix(ending)
    return own
