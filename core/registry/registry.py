"""The only place that knows the model families and the modalities."""

import logging
import operator
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from importlib.metadata import entry_points
from typing import Any, TypeVar

from mmtool.core.errors import ItemError, MmtoolError, describe, engine_command
from mmtool.core.loading.checkpoint import Checkpoint, ModelChoice
from mmtool.core.registry.family import Family
from mmtool.core.registry.modalities import BUILT_IN, IMAGE, Modality, TorchTensor
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import FileKind, extension_of
from mmtool.core.table.spec import Footer

log = logging.getLogger(__name__)

FAMILY_ENTRY_POINTS = "mmtool.models"
MODALITY_ENTRY_POINTS = "mmtool.modalities"

F = TypeVar("F", bound=Family)


class Registry:
    """Plugins are discovered on first use. Families import torch, so they are discovered apart from modalities."""

    def __init__(self) -> None:
        self._families: dict[str, type[Family]] = {}
        self._modalities = {modality.name: modality for modality in BUILT_IN}
        self._discovered: set[str] = set()
        self._lock = threading.RLock()

    def register_family(self, name: str, family: type[Family]) -> None:
        """Add a family. Installed packages use an entry point instead."""
        self._discover(FAMILY_ENTRY_POINTS, self._add_family)
        _put(self._families, name, family, "model family")

    def register_modality(self, modality: Modality) -> None:
        """Add a kind of input. Installed packages use an entry point instead."""
        self._discover(MODALITY_ENTRY_POINTS, self._add_modality)
        earlier = self._modalities.get(modality.name)
        if earlier and earlier.files and not modality.files:  # keep the earlier modality's files readable
            if earlier.input_type is modality.input_type:
                modality = replace(modality, files=earlier.files, decode=earlier.decode, as_images=earlier.as_images)
            else:
                renamed = replace(self._modalities.pop(earlier.name), name=f"{earlier.name} file")
                self._modalities[renamed.name] = renamed
        _put(self._modalities, modality.name, modality, "modality")

    def families(self, base: type[F]) -> dict[str, type[F]]:
        """The families in the order they are tried: by priority, then the last registered first."""
        self._discover(FAMILY_ENTRY_POINTS, self._add_family)
        ranked = sorted(self._families.items(), key=lambda pair: pair[1].priority)[::-1]
        return {name: family for name, family in ranked if issubclass(family, base)}

    def find(self, choice: ModelChoice, base: type[Family], stored: Footer | None = None) -> Checkpoint:
        """As `choice.find`, for a name that may be a preset."""
        name = os.fspath(choice.model)
        for family in self._candidates(name, base):
            if isinstance(preset := family.presets.get(name), str):
                return replace(choice, model=preset).find(stored)
            if preset is not None:
                return Checkpoint(name, preset_revision(name), given_config=preset)
        return choice.find(stored)

    def family_for(self, checkpoint: Checkpoint, base: type[F]) -> type[F]:
        config, is_preset = checkpoint.config, checkpoint.revision == preset_revision(checkpoint.name)
        for family in self._candidates(checkpoint.name if is_preset else "", base):
            if family.accepts(config):
                return family
        advice = f"Supported families: {', '.join(sorted(self.families(base)))}."
        if base.command == "caption" and (_sees_images(config) or config.get("auto_map")):
            trust = ["--trust-remote-code"] * bool(config.get("auto_map"))
            advice += (
                " Look for a build of it whose name ends in -hf, or run it in vLLM"
                + ", if you trust its code" * len(trust)
            )
            advice += f": {engine_command(checkpoint.name, 'vllm', *trust)}"
        raise MmtoolError(f"`mmtool {base.command}` cannot run {checkpoint.name}: {_what_it_is(config)}.\n{advice}")

    def modalities(self) -> list[Modality]:
        """In the order of registration. Where two claim a type or a file, the later one gets it."""
        self._discover(MODALITY_ENTRY_POINTS, self._add_modality)
        return list(self._modalities.values())

    def modality_of(self, value: object) -> Modality:
        by_type = {modality.input_type: modality for modality in self.modalities() if modality.input_type}
        for kind in (*type(value).__mro__, TorchTensor):
            if kind in by_type and isinstance(value, kind):
                return by_type[kind]
        supported = ", ".join(f"{modality.name} ({kind.__name__})" for kind, modality in by_type.items())
        raise ItemError(f"no modality takes a {type(value).__name__}; supported: {supported}")

    def decodable_files(self, is_requested: Callable[[FileKind], bool] = bool) -> FileKind:
        """`is_requested` decides for the modalities that are taken only `on_request`."""
        kinds = (
            kind.files
            if not kind.on_request or is_requested(kind.files)
            else FileKind("", frozenset(), on_request=kind.files.extensions)
            for kind in self.modalities()
            if kind.files and kind.decode
        )
        return reduce(operator.or_, kinds)

    def modality_of_file(self, name: str, start: bytes) -> Modality:
        """Where the extension and the first bytes disagree, the bytes win. An unknown file is tried as an image."""

        def evidence(modality: Modality) -> tuple[bool, bool]:
            files = modality.files if modality.decode else None
            named = files is not None and extension_of(name) in files.extensions
            return files is not None and (named if files.signature is None else files.matches(start)), named

        best = max(reversed(self.modalities()), key=evidence)
        return best if any(evidence(best)) else IMAGE

    def as_images(self, inputs: Sequence[object]) -> list[object]:
        """Replace each input that can be shown as images with its images."""
        shown = ((self.modality_of(value).as_images, value) for value in inputs)
        return [image for show, value in shown for image in (show(value) if show else [value])]

    def process(self, family: Family, inputs: Sequence[object]) -> Any:
        """Turn one item's inputs into tensors. Mixed kinds, and a kind with no processor, go as images if they can."""
        images = self.as_images(inputs)
        if family.input_limit is not None and len(images) > family.input_limit:
            raise ItemError(
                f"the item has {len(images)} images or frames, and the model takes at most {family.input_limit}; "
                "for a video, lower --frames"
            )
        for form in (inputs, images):
            modality, *others = map(self.modality_of, form)
            processor = family.processors.get(modality.name, modality.processor)
            if processor and all(other is modality for other in others):
                return processor(family, form)
        raise ItemError(
            "the inputs of one item must all be of one kind" if processor else f"this model takes no {modality.name}"
        )

    def _candidates(self, preset: str, base: type[F]) -> Iterator[type[F]]:
        """A family whose entry point has the preset's name comes first. Importing the others would import torch."""
        for point in entry_points(group=FAMILY_ENTRY_POINTS, name=preset) if preset else ():
            with suppress(Exception):  # discovery reports a broken plugin
                if issubclass(family := point.load(), base):
                    yield family
        yield from self.families(base).values()

    def _discover(self, group: str, add: Callable[[str, Any], None]) -> None:
        with self._lock:
            if group in self._discovered:
                return
            self._discovered.add(group)
            # The built-in ones go first, so that another package can take over a name.
            for point in sorted(entry_points(group=group), key=lambda point: not point.module.startswith("mmtool.")):
                try:
                    add(point.name, point.load())
                except Exception as error:
                    log.warning(
                        "The plugin %r (%s) cannot be loaded and is left out: %s", point.name, group, describe(error)
                    )

    def _add_family(self, name: str, family: Any) -> None:
        if not issubclass(family, Family):
            raise TypeError("it is not a model family")
        self.register_family(name, family)

    def _add_modality(self, _: str, modality: Any) -> None:
        if not isinstance(modality, Modality):
            raise TypeError("it is not a Modality")
        self.register_modality(modality)


def preset_revision(name: str) -> str:
    """The revision of a preset that has a config and no files."""
    return f"built-in-{name}"


def _put(known: dict[str, Any], name: str, value: object, what: str) -> None:
    if known.pop(name, None) is not None:
        warnings.warn(f"The {what} {name!r} is registered twice; the later one is used.", stacklevel=3)
    known[name] = value


def _sees_images(config: Mapping[str, Any]) -> bool:
    return any(re.search("vision|visual|image|img|thinker", key) for key in config)


def _what_it_is(config: Mapping[str, Any]) -> str:
    kind = config.get("model_type", "unknown")
    if "pretrained_cfg" in config or isinstance(config.get("model"), Mapping):
        return "it is a geospatial model; `mmtool segment` runs those with a segmentation head"
    architectures = " ".join(map(str, config.get("architectures") or []))
    if config.get("auto_map"):
        return f"its type, {kind}, needs code of its own"
    if not _sees_images(config) and ("vocab_size" in config or "ForCausalLM" in architectures):
        return f"it is a text-only model ({kind}), which cannot see images"
    return f"no family accepts its type, {kind}"


registry = Registry()
register_family = registry.register_family
register_modality = registry.register_modality


def find_checkpoint(choice: ModelChoice, base: type[Family], stored: Footer | None) -> Checkpoint:
    """Find the model. A rerun on the same files skips the preset lookup, which imports every family and torch."""
    name = os.fspath(choice.model)
    if stored and stored.get("model") in (name, fs.real_path(name)) and stored.get("revision") != preset_revision(name):
        return choice.find(stored)
    return registry.find(choice, base, stored)
