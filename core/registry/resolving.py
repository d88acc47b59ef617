"""From `-m` and `--precision` to the files and the number format of a run."""

import os
from dataclasses import dataclass
from typing import Generic, TypeVar

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.precision import PrecisionTraits, overflows_float16, resolve_kernels, resolve_precision
from mmtool.core.loading.checkpoint import Checkpoint, ModelChoice
from mmtool.core.registry.family import Family
from mmtool.core.registry.registry import preset_revision, registry
from mmtool.core.storage import fs
from mmtool.core.table.spec import Footer

F = TypeVar("F", bound=Family)


@dataclass(frozen=True)
class ResolvedModel(Generic[F]):
    base: type[F]
    """The kind of family that the command needs."""
    checkpoint: Checkpoint
    precision: str
    kernels: str | None = None

    def settings(self) -> dict[str, str]:
        """For a table's footer."""
        return {"precision": self.precision} | ({"kernels": self.kernels} if self.kernels else {})

    @property
    def family_type(self) -> type[F]:
        return registry.family_for(self.checkpoint, self.base)


def resolve_model(checkpoint: Checkpoint, base: type[F], hardware: Hardware, stored: Footer | None) -> ResolvedModel[F]:
    """A precision that was left on `auto` follows `stored`, the footer of an earlier run with the same model."""

    def traits() -> PrecisionTraits:
        family = registry.family_for(checkpoint, base)
        is_measured, overflows = checkpoint.name in family.int8_measured, overflows_float16(checkpoint.config)
        return PrecisionTraits(family.offers_int8, is_measured, family.prefers_bfloat16, overflows)

    precision = resolve_precision(hardware, (stored or {}).get("precision"), traits)
    return ResolvedModel(base, checkpoint, precision, resolve_kernels(hardware, precision, stored or {}))


def find_checkpoint(choice: ModelChoice, base: type[Family], stored: Footer | None) -> Checkpoint:
    """Looking for a preset imports every family, and so torch. A rerun that names the same files is spared that."""
    name = os.fspath(choice.model)
    if stored and stored.get("model") in (name, fs.real_path(name)) and stored.get("revision") != preset_revision(name):
        return choice.find(stored)
    return registry.find(choice, base, stored)
