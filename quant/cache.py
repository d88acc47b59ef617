"""Using a calibration's scales as the storage format of `caption`'s KV cache."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmtool.core.compute.backends.coding import Coding
from mmtool.core.compute.backends.ops import Heads
from mmtool.core.engine.quantized_cache import CacheFormat
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import Checkpoint, revisions_of
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.quant.formats import Quantizer
from mmtool.quant.output.tables import read_table
from mmtool.quant.rope import Rope
from mmtool.quant.rotated import RotatedQuantizer
from mmtool.quant.settings import BITS, ROTATED
from mmtool.quant.statistics import AnyQuantizer

log = logging.getLogger(__name__)


class CalibratedCache(CacheFormat):
    def __init__(self, folder: AnyPath) -> None:
        path = Path(folder).expanduser()
        self._path = path if fs.is_file(path) else path / "scales.parquet"
        self.made_with, rows = read_table(self._path)
        require(self.made_with["table"] == "scales", f"{self._path} holds no scales. Name its folder.")
        name, granularity = self.made_with["format"], self.made_with["granularity"]
        self.bits, self.keeps_first = BITS[name], granularity == ROTATED
        self.counted_bits = self.made_with.get("bits_per_value", self.bits)
        self.setting = f"{name}-{digest(json.dumps(rows))[:16]}"
        self._quantizers: dict[tuple[int, int], AnyQuantizer] = {}
        self._ropes: dict[int, Rope] = {}
        for row in rows:
            heads = 1 if granularity == "tensor" else row["kv_heads"]
            for which, letter in enumerate("kv"):
                scale, zero = (torch.tensor(row[f"{letter}_{part}"]).view(heads, 1, -1) for part in ("scale", "zero"))
                require(
                    bool((scale.isfinite() & (scale > 0)).all()), f"{self._path} holds a scale that is not positive."
                )
                if rope := Rope.named(row[f"{letter}_rope"]) if self.keeps_first else None:
                    self._ropes[row["layer"]] = rope
                self._quantizers[row["layer"], which] = (
                    RotatedQuantizer(name, scale, zero, rope) if self.keeps_first else Quantizer(name, scale, zero)
                )
        self.needs_rotary = bool(self._ropes)
        self._codings: dict[int, Coding | None] = {}
        self._holds_up_to = self._calibrated_length() if granularity == "channel" else None

    def check(self, checkpoint: Checkpoint) -> None:
        settings = self.made_with
        require(
            settings["revision"] in revisions_of(checkpoint),
            f"The scales in {self._path} are for {settings['model']} ({settings['revision'][:14]}), "
            f"not {checkpoint.name} ({checkpoint.revision[:14]}). Name their model with -m, or calibrate this one.",
        )

    def note_length(self, length: int) -> None:
        if self._holds_up_to and length > self._holds_up_to:
            log.warning(
                "%s has a range for each channel, calibrated at a length of %d tokens. Those do not hold at later "
                "positions, and this job goes past that length. Calibrate into another folder with --format %s alone.",
                self._path.parent,
                self._holds_up_to,
                self.made_with["format"],
            )
            self._holds_up_to = None

    def angles(self, layer: int, embeddings: Any) -> Tensor | None:
        return self._ropes[layer].angles(embeddings) if layer in self._ropes else None

    def pack(self, layer: int, which: int, states: Tensor, angles: Tensor | None = None) -> Tensor:
        if self._quantizers[layer, which].scale.device != states.device:
            self._quantizers[layer, which] = self._quantizers[layer, which].to(states.device)
        return self._quantizers[layer, which].pack(states, angles)

    def unpack(self, layer: int, which: int, codes: Tensor, dtype: torch.dtype, angles: Tensor | None = None) -> Tensor:
        return self._quantizers[layer, which].unpack(codes, dtype, angles)

    def coding(self, layer: int, heads: Heads) -> Coding | None:
        if layer not in self._codings:
            pair, rope = [self._quantizers[layer, which] for which in (0, 1)], self._ropes.get(layer)
            parts = [
                part.expand(heads.keys, 1, heads.size)
                for quantizer in pair
                for part in (quantizer.scale, quantizer.zero)
            ]
            coding = Coding(pair[0].kind, torch.cat(parts, dim=1), rope is not None)
            self._codings[layer] = coding if rope is None or rope.pairing == "halves" else None
        return self._codings[layer]

    def _calibrated_length(self) -> int:
        """An older calibration states only the mean length, in its report, and the limit on text."""
        with suppress(OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
            if "calibrated_length" not in self.made_with:
                totals = json.loads(fs.read_bytes(self._path.with_name("report.json")))["calibration"]
                return int(-(-totals["tokens"] // totals["samples"]))
        return int(self.made_with.get("calibrated_length") or self.made_with["seq_len"])
