"""What every kind of model offers, whichever command it serves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from mmtool.core.compute.memory import WeightBytes
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.modalities import Processor

if TYPE_CHECKING:
    from torch import Tensor

    from mmtool.core.compute.runtime import Runtime


class Family(ABC):
    """A kind of model. Constructing one reads only small files; `load` reads the weights."""

    command: ClassVar[str]
    """The command that it serves."""
    priority: ClassVar[int] = 1
    """Families are tried from the highest priority down. Use 0 for one that accepts a whole library's models."""
    processors: ClassVar[Mapping[str, Processor]] = {}
    """Replacements for the modalities' default processors, by modality name."""
    presets: ClassVar[Mapping[str, str | Mapping[str, Any]]] = {}
    """Short names for `-m`. Each stands for a hub id, or for the config of a model that has no files."""
    offers_int8: ClassVar[bool] = False
    """Whether `load` honours the precision int8."""
    kl_limit: ClassVar[float | None] = None
    """The KL from float32 on `predict_samples` up to which `auto` takes a reduced precision. None: it never does."""
    divergence_name: ClassVar[str] = "KL"
    """What `divergences` measures."""
    prefers_bfloat16: ClassVar[bool] = False
    """Whether `auto` should choose bfloat16 on any CPU that is faster in it, and not only with AMX."""
    splits_by_layers: ClassVar[bool] = False
    """Whether `load` spreads the model over all of `runtime.devices`."""
    input_limit: int | None = None
    """How many inputs fit in one prompt, where anything other than the context limits that."""

    @classmethod
    @abstractmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        """Judge by the config's content alone."""

    @classmethod
    @abstractmethod
    def with_defaults(cls, checkpoint: Checkpoint) -> Self:
        """The family as a run without flags would build it."""

    @abstractmethod
    def load(self, runtime: Runtime) -> None: ...

    @abstractmethod
    def dummy_input(self) -> Any:
        """The input that takes the most memory and time."""

    @abstractmethod
    def positions(self, processed: Any) -> int:
        """How many positions of the model's sequence a processed input takes."""

    def weight_bytes(self, runtime: Runtime) -> WeightBytes:
        """Estimated from the config alone. Without an estimate, only the memory measured after `load` counts."""
        return WeightBytes()

    def working_bytes(self, processed: Any, runtime: Runtime) -> int:
        """The most that the vision network holds at once for one input, besides its weights."""
        return 0

    def predict_samples(self, followed: Sequence[Tensor] | None) -> list[Tensor]:
        """Logits, (predictions, classes), for each of the packaged samples. Empty if the checkpoint cannot give them.

        Where a prediction depends on those before it, they are the likeliest of `followed`, an earlier result.
        """
        return []

    @classmethod
    def divergences(cls, exact: Tensor, tested: Tensor) -> Tensor:
        """How far each prediction of `predict_samples` is from the exact one."""
        p, q = exact.log_softmax(-1), tested.log_softmax(-1)
        return (p.exp() * (p - q)).sum(-1)
