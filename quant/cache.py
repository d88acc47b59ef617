"""A calibration as the storage format of `caption`'s cache."""

import json
from pathlib import Path

import torch
from torch import Tensor

from mmtool.core.engine.kv_cache import CacheFormat
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import Checkpoint, revisions_of
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.quant.formats import Quantizer
from mmtool.quant.output.tables import read_table
from mmtool.quant.settings import BITS


class CalibratedCache(CacheFormat):
    def __init__(self, folder: AnyPath) -> None:
        path = Path(folder).expanduser()
        self._path = path if fs.is_file(path) else path / "scales.parquet"
        self.made_with, rows = read_table(self._path)
        require(self.made_with["table"] == "scales", f"{self._path} holds no scales. Name its folder.")
        name = self.made_with["format"]
        self.bits = BITS[name]
        self.setting = f"{name}-{digest(json.dumps(rows))[:16]}"
        self._quantizers: dict[tuple[int, int], Quantizer] = {}
        for row in rows:
            heads = 1 if self.made_with["granularity"] == "tensor" else row["kv_heads"]
            for which, letter in enumerate("kv"):
                scale, zero = (torch.tensor(row[f"{letter}_{part}"]).view(heads, 1, -1) for part in ("scale", "zero"))
                require(
                    bool((scale.isfinite() & (scale > 0)).all()), f"{self._path} holds a scale that is not positive."
                )
                self._quantizers[row["layer"], which] = Quantizer(name, scale, zero)

    def check(self, checkpoint: Checkpoint) -> None:
        made = self.made_with
        require(
            made["revision"] in revisions_of(checkpoint),
            f"The scales in {self._path} are for {made['model']} ({made['revision'][:14]}), "
            f"not {checkpoint.name} ({checkpoint.revision[:14]}). Name their model with -m, or calibrate this one.",
        )

    def pack(self, layer: int, which: int, states: Tensor) -> Tensor:
        if self._quantizers[layer, which].scale.device != states.device:
            self._quantizers[layer, which] = self._quantizers[layer, which].to(states.device)
        return self._quantizers[layer, which].pack(states)

    def unpack(self, layer: int, which: int, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return self._quantizers[layer, which].unpack(codes, dtype)
