"""Loading a captioning model within the memory budget. torch is imported only when that begins."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import Image

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.memory import Budget
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import ItemError, require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.caption_family import CaptionFamily, apply_max_pixels, fallback_reason
from mmtool.core.registry.precision import ResolvedModel
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.caption.results import RowMaker

if TYPE_CHECKING:
    from mmtool.core.compute.runtime import Runtime
    from mmtool.core.engine.memory import EngineMemory
    from mmtool.core.engine.quantized_cache import CacheFormat
    from mmtool.core.tasks.caption.worker import CaptionWorker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalBackend:
    """Runs the model in this process. `start` does every step; `profile` calls the steps one by one."""

    model: ResolvedModel[CaptionFamily]
    hardware: Hardware
    options: GenerationOptions
    rows: RowMaker
    cache_format: CacheFormat | None
    needs_tower: bool

    @property
    def checkpoint(self) -> Checkpoint:
        return self.model.checkpoint

    def footer(self) -> Footer:
        return self.model.settings()

    def start(self) -> AbstractContextManager[CaptionWorker]:
        from mmtool.core.engine.memory import REMEDY
        from mmtool.core.tasks.caption.worker import CaptionWorker, LabelWorker

        runtime, family = self.hardware.runtime(self.model.precision, self.model.kernels), self.new_family()
        budget = Budget.of(self.hardware, runtime.backend)
        budget.check_weights(family.weight_bytes(runtime), _smaller_weights(runtime))
        self.load(family, runtime)
        memory = self.memory(family, runtime, runtime.backend.used_memory())
        with suppress(ItemError):  # real items may be larger, and then get smaller batches or error rows
            ordinary = family.prompt(family.process_images([Image.new("RGB", (640, 480))]), "", self.options.system)
            budget.batch(memory.model(ordinary), self.hardware.batch_size, memory.max_batch, REMEDY)
        worker = LabelWorker if self.options.choices else CaptionWorker
        return nullcontext(worker(memory, self.hardware, self.options, self.rows, self.cache_format))

    def new_family(self) -> CaptionFamily:
        family = self.model.family_type(self.model.checkpoint, self.options.detail)
        require(
            family.feature_width or not self.rows.saves_features, "--save-features needs a family on the tuned path."
        )
        require(
            family.splits_by_layers or "," not in self.hardware.device,
            "This model's family cannot be split over devices. Name one --device.",
        )
        family.needs_tower = self.needs_tower
        apply_max_pixels(family, self.options.max_pixels)
        if self.options.think and not family.enable_thinking(always=self.rows.schema is not None):
            log.warning("--think changes nothing: this model's chat template has no switch for it.")
        return family

    def load(self, family: CaptionFamily, runtime: Runtime) -> None:
        self.model.announce(runtime)
        family.load(runtime)
        if reason := fallback_reason(family):
            require(
                self.cache_format is None, f"--kv-cache needs the tuned path, which this model cannot take: {reason}."
            )
            log.warning("This model falls back to batched `generate`, which is slower than the tuned path: %s.", reason)

    def memory(self, family: CaptionFamily, runtime: Runtime, resident: int) -> EngineMemory:
        from mmtool.core.engine.memory import EngineMemory

        bits = self.cache_format.counted_bits if self.cache_format else None
        memory = EngineMemory(family, runtime, self.options.max_new_tokens, bits, resident)
        shares = family.device_shares(runtime)
        return memory.holding(max(len(share.layers) for share in shares)) if shares else memory


def _smaller_weights(runtime: Runtime) -> str:
    more = "" if runtime.backend.uses_host_memory else ", or more GPUs, as in --device cuda:0,1"
    return f"a smaller model or a lower --precision{more}"
