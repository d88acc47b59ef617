"""An encoder, loaded within the memory budget. torch is imported only when that begins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.memory import MIB, SLACK, Budget, MemoryModel
from mmtool.core.compute.out_of_memory import TOO_LARGE, Batcher
from mmtool.core.compute.threads import decode_threads
from mmtool.core.errors import ItemError, require
from mmtool.core.loading.checkpoint import ModelChoice, model_settings
from mmtool.core.registry.embed_family import EmbedFamily, SceneEncoder
from mmtool.core.registry.precision import ResolvedModel, resolve_model
from mmtool.core.registry.registry import find_checkpoint, registry
from mmtool.core.table.spec import Footer

if TYPE_CHECKING:
    from torch import Tensor

    from mmtool.core.compute.runtime import Runtime

Vectors = NDArray[np.float32]

REMEDY = "a smaller model or a lower --precision"
_FACTS = ("dimensions", "duplicate_cosine")
"""A family's attributes that the footer records, for the commands that load no model."""
_DECODING_BYTES = 40 * MIB
"""For each thread: a photo at up to 2048 px, and its resized copies."""


@dataclass(frozen=True)
class EncoderSpec:
    model: ResolvedModel[EmbedFamily]
    hardware: Hardware
    settings: Footer
    """For the table's footer."""
    reads_text: bool

    @classmethod
    def of(cls, choice: ModelChoice, hardware: Hardware, stored: Footer | None, *, reads_text: bool) -> EncoderSpec:
        """A rerun builds no family, and so imports no torch."""
        checkpoint = find_checkpoint(choice, EmbedFamily, stored)  # type: ignore[type-abstract]
        model = resolve_model(checkpoint, EmbedFamily, hardware, stored)  # type: ignore[type-abstract]
        if stored and "dimensions" in stored and bool(stored.get("score")) == reads_text:
            facts = {name: stored[name] for name in _FACTS}
        else:
            family = model.family_type(checkpoint)
            facts = {name: getattr(family, name) for name in _FACTS}
            if reads_text:
                check_text_tower(family)
        settings = {"command": "embed", **model_settings(checkpoint, stored), **model.settings()}
        return cls(model, hardware, settings | facts, reads_text)

    @property
    def column_type(self) -> pa.DataType:
        return pa.list_(pa.float32(), self.settings["dimensions"])

    def shared_paths(self) -> list[str]:
        checkpoint = self.model.checkpoint
        return list({model.name for model in (checkpoint, checkpoint.base) if model.is_local})

    def new_family(self) -> EmbedFamily:
        return self.model.family_type(self.model.checkpoint)

    def memory(self, family: EmbedFamily, runtime: Runtime, before: int) -> MemoryModel:
        """`before` is the process's bytes without the model."""
        processed, backend = registry.process(family, [family.dummy_input()]), runtime.backend
        fixed = before + family.weight_bytes(runtime).resident
        fixed += family.text_tower_bytes(runtime) if self.reads_text else 0
        fixed += SLACK + backend.uses_host_memory * decode_threads(backend.limits.prefetch) * _DECODING_BYTES
        lanes = backend.limits.views if backend.batches_views or not family.offers_int8 else backend.vision_workers
        return MemoryModel(fixed, 2 * MIB, family.working_bytes(processed, runtime), lanes)

    def start(self, family: EmbedFamily) -> Encoder:
        runtime = self.hardware.runtime(self.model.precision, self.model.kernels)
        budget = Budget.of(self.hardware, runtime.backend)
        budget.check_weights(family.weight_bytes(runtime), REMEDY)
        limit = runtime.backend.limits.tiles if isinstance(family, SceneEncoder) else runtime.backend.limits.views
        batch = budget.batch(self.memory(family, runtime, budget.used), self.hardware.batch_size, limit, REMEDY)
        self.load(family, runtime)
        return Encoder(family, Batcher(runtime.backend, batch))

    def load(self, family: EmbedFamily, runtime: Runtime) -> None:
        self.model.announce(runtime)
        family.load(runtime)
        if self.reads_text:
            family.load_text_tower(runtime)


@dataclass(frozen=True)
class Encoder:
    """Its vectors have unit length."""

    family: EmbedFamily
    batcher: Batcher

    def of_views(self, views: Sequence[Any]) -> list[Vectors | None]:
        """None for a view that does not fit in memory."""
        return list(self.batcher.map(partial(_unit_vectors, self.family.embed), views))

    def of_texts(self, texts: Sequence[str]) -> list[Vectors | None]:
        return list(self.batcher.map(partial(_unit_vectors, self.family.embed_texts), texts))


def check_text_tower(family: EmbedFamily) -> None:
    require(
        family.has_text_tower,
        f"{family.checkpoint.name} has no text tower, so it cannot compare an image with words. "
        "Embed with one that has, such as the default.",
    )


def mean_direction(vectors: Sequence[Vectors | None]) -> Vectors:
    if any(vector is None for vector in vectors):
        raise ItemError(f"{TOO_LARGE}; use {REMEDY}")
    total: Vectors = np.sum([vector for vector in vectors if vector is not None], axis=0)
    if not 0 < (length := float(np.linalg.norm(total))) < np.inf:
        raise ItemError("the model's output is not finite; try --precision float32")
    return total / length


def _unit_vectors(embed: Callable[[Any], Tensor], inputs: Sequence[Any]) -> list[Vectors]:
    import torch

    with torch.inference_mode():
        return list(torch.nn.functional.normalize(embed(inputs).float()).cpu().numpy())
