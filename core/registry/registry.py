"""The only place that knows the model families and the modalities."""

import logging
import os
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any, ClassVar, TypeVar

from mmtool.core.compute.hardware import Runtime
from mmtool.core.compute.memory import WeightBytes
from mmtool.core.errors import ItemError, MmtoolError, describe
from mmtool.core.loading.checkpoint import Checkpoint, ModelChoice
from mmtool.core.registry.modalities import BUILT_IN, Modality, Processor
from mmtool.core.table.spec import Footer

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "mmtool.models"


class Family(ABC):
    """A kind of model. Constructing one reads only small files; `load` reads the weights."""

    command: ClassVar[str]
    """The command that it serves."""
    priority: ClassVar[int] = 1
    """Families are asked from the highest down. 0 is for those that accept a whole library's models."""
    processors: ClassVar[Mapping[str, Processor]] = {}
    """Replacements for the modalities' default processors, by modality name."""
    presets: ClassVar[Mapping[str, str | Mapping[str, Any]]] = {}
    """Short names for `-m`. Each stands for a hub id, or for the config of a model that has no files."""
    offers_int8: ClassVar[bool] = False
    """Whether `load` honours the precision int8."""
    int8_measured: ClassVar[tuple[str, ...]] = ()
    """The hub ids whose loss in int8 has been measured and is small, so that `auto` may choose it."""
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
        """From the config alone. Where a family cannot say, only what is measured after `load` counts."""
        return WeightBytes()

    def working_bytes(self, processed: Any, runtime: Runtime) -> int:
        """The most that the vision network holds at once for one input, besides its weights."""
        return 0


F = TypeVar("F", bound=Family)


class Registry:
    def __init__(self) -> None:
        self._families: dict[str, type[Family]] = {}
        self._modalities = {modality.name: modality for modality in BUILT_IN}
        self._discovered = False
        self._lock = threading.RLock()

    def register_family(self, name: str, family: type[Family]) -> None:
        """Add a family. Installed packages use an entry point instead."""
        self._discover()
        _put(self._families, name, family, "model family")

    def register_modality(self, modality: Modality) -> None:
        """Add a kind of input."""
        _put(self._modalities, modality.name, modality, "modality")

    def families(self, base: type[F]) -> dict[str, type[F]]:
        """In the order in which they are asked: by priority, then the last registered first."""
        self._discover()
        ranked = sorted(self._families.items(), key=lambda pair: pair[1].priority)[::-1]
        return {name: family for name, family in ranked if issubclass(family, base)}

    def find(self, choice: ModelChoice, base: type[F], stored: Footer | None = None) -> Checkpoint:
        """As `choice.find`, for a name that may be a preset."""
        name = os.fspath(choice.model)
        for family in self.families(base).values():
            if isinstance(preset := family.presets.get(name), str):
                return replace(choice, model=preset).find(stored)
            if preset is not None:
                return Checkpoint(name, f"built-in-{name}", given_config=preset)
        return choice.find(stored)

    def family_for(self, checkpoint: Checkpoint, base: type[F]) -> type[F]:
        config, families = checkpoint.config, self.families(base)
        for family in families.values():
            if family.accepts(config):
                return family
        raise MmtoolError(
            f"`mmtool {base.command}` cannot run {checkpoint.name}: {_what_it_is(config)}.\n"
            f"Supported families: {', '.join(sorted(families))}."
        )

    def modality_of(self, value: object) -> Modality:
        for base in type(value).__mro__:
            for modality in reversed(self._modalities.values()):
                if modality.input_type is base:
                    return modality
        supported = ", ".join(f"{m.name} ({m.input_type.__name__})" for m in self._modalities.values())
        raise ItemError(f"no modality takes a {type(value).__name__}; supported: {supported}")

    def process(self, family: Family, inputs: Sequence[object]) -> Any:
        """Turn one item's inputs into tensors."""
        modality = self.modality_of(inputs[0])
        if any(self.modality_of(other) is not modality for other in inputs[1:]):
            raise ItemError("the inputs of one item must all be of one kind")
        if family.input_limit is not None and len(inputs) > family.input_limit:
            raise ItemError(
                f"the item has {len(inputs)} images or frames, and the model takes at most {family.input_limit}"
            )
        return family.processors.get(modality.name, modality.processor)(family, inputs)

    def _discover(self) -> None:
        with self._lock:
            if self._discovered:
                return
            self._discovered = True
            # The built-in families go first, so that another package can take over a name.
            for point in sorted(
                entry_points(group=ENTRY_POINT_GROUP), key=lambda p: not p.module.startswith("mmtool.")
            ):
                try:
                    family = point.load()
                    if not issubclass(family, Family):
                        raise TypeError(f"{point.value} is not a model family")
                except Exception as error:
                    log.warning("The model family %r cannot be loaded and is left out: %s", point.name, describe(error))
                else:
                    self.register_family(point.name, family)


def _put(known: dict[str, Any], name: str, value: object, what: str) -> None:
    if known.pop(name, None) is not None:
        warnings.warn(f"The {what} {name!r} is registered twice; the later one is used.", stacklevel=3)
    known[name] = value


def _what_it_is(config: Mapping[str, Any]) -> str:
    kind = config.get("model_type", "unknown")
    if "pretrained_cfg" in config or isinstance(config.get("model"), Mapping):
        return "it is a geospatial model; `mmtool segment` runs those with a segmentation head"
    architectures = " ".join(map(str, config.get("architectures") or []))
    if not any("vision" in key or "image" in key or "visual" in key for key in config) and (
        "vocab_size" in config or "ForCausalLM" in architectures
    ):
        return f"it is a text-only model ({kind}), which cannot see images"
    return f"no family accepts its type, {kind}"


registry = Registry()
register_family = registry.register_family
register_modality = registry.register_modality
