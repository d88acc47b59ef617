"""What every kind of model offers, whichever command it serves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from mmtool.core.compute.memory import WeightBytes
from mmtool.core.registry.modalities import Processor

if TYPE_CHECKING:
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
    int8_measured: ClassVar[tuple[str, ...]] = ()
    """The hub ids whose loss in int8 has been measured and is small, so that `auto` may choose it."""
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
