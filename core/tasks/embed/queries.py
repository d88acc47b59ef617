"""Turning words or an example image into a vector that compares with a table's."""

import os
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.out_of_memory import Batcher
from mmtool.core.errors import ItemError, UsageError, require
from mmtool.core.loading.checkpoint import ModelChoice, revisions_of
from mmtool.core.media.pieces import Page, split_name
from mmtool.core.registry.decoding import decode
from mmtool.core.registry.embed_family import EmbedFamily, ImageEncoder
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.sources.items import file_item
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import printable
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.embed.encoder import Encoder, Vectors, check_text_tower, mean_direction

if TYPE_CHECKING:
    from mmtool.core.compute.runtime import Runtime


class Queries:
    """Embeds queries with a table's own model, on the CPU. Each tower is loaded when it is first needed."""

    def __init__(self, footer: Footer, trust_remote_code: bool) -> None:
        self._footer, self._choice = footer, ModelChoice(footer["model"], None, trust_remote_code)

    def of_text(self, text: str) -> Vectors:
        require(text.strip(), "The query is empty. Give some words, or --image FILE.")
        return mean_direction(self._with_text_tower.of_texts([printable(text.strip())]))

    def of_image(self, path: AnyPath) -> Vectors:
        """A document stands for its first page, unless `path` names a piece as `search` prints it."""
        name = os.path.expanduser(path)
        file, piece = (name, None) if fs.exists(name) else split_name(name)
        item = replace(file_item(file), piece=piece or Page(1))
        try:
            if item.problem:
                raise ItemError(item.problem)
            family = self._family
            assert isinstance(family, ImageEncoder)
            inputs = decode(item, DecodeOptions(self._footer["frames"], family.useful_side)).inputs
            family.load(runtime := _exact())
            return mean_direction(
                Encoder(family, Batcher(runtime.backend, 1)).of_views(registry.process(family, inputs))
            )
        except ItemError as error:
            raise UsageError(f"Cannot search by {printable(name) if piece else item.path}: {error}.") from error

    @cached_property
    def _with_text_tower(self) -> Encoder:
        check_text_tower(self._family)
        self._family.load_text_tower(runtime := _exact())
        return Encoder(self._family, Batcher(runtime.backend, 1))

    @cached_property
    def _family(self) -> EmbedFamily:
        checkpoint = self._choice.find(self._footer)
        require(
            self._footer["revision"] in revisions_of(checkpoint),
            f"The table was made with another model than the one that is now in {checkpoint.name}. "
            "Put that one back, or embed again with --overwrite.",
        )
        return registry.family_for(checkpoint, EmbedFamily)(checkpoint)  # type: ignore[type-abstract]


def _exact() -> "Runtime":
    return Hardware("cpu").runtime("float32")
