"""From a listed file to an item for each of its clips or pages."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mmtool.core.errors import ItemError
from mmtool.core.media.pieces import Clip, Piece
from mmtool.core.registry.decoding import open_part
from mmtool.core.registry.modalities import VIDEO, DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.storage.content import File
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.names import digest


class Splitter:
    def __init__(self, clip_seconds: float | None) -> None:
        self._options = DecodeOptions(clip_seconds=clip_seconds)
        splits = {
            extension: bool(modality.split and (clip_seconds or modality is not VIDEO))
            for modality in registry.modalities()
            for extension in (modality.files.extensions if modality.files and modality.decode else ())
        }
        self._whole = {extension for extension, is_split in splits.items() if not is_split}
        """Files with these extensions need not be opened."""

    def items_of(self, whole: Item) -> Iterator[Item]:
        """The first piece keeps the file's key, so that it replaces a row that was stored for the whole file."""
        is_one_file = len(whole.parts) == 1 and isinstance(whole.parts[0], File | bytes) and not whole.problem
        pieces: Iterable[Piece] = ()
        if is_one_file and extension_of(whole.name) not in self._whole:
            try:
                with open_part(whole, whole.parts[0]) as (file, modality):
                    if modality is VIDEO and self._options.clip_seconds:
                        pieces = [Clip(0, 0, is_last=True)]  # for the error row, should it fail
                    pieces = list(modality.split(file, self._options)) if modality.split else ()
            except ItemError as error:
                whole = replace(whole, problem=str(error))
        if not pieces:
            yield whole
            return
        whole = replace(whole, stamp=whole.stamp.partition("@")[0])  # a partition's tag counts files, not pieces
        if isinstance(whole.parts[0], bytes):
            whole = replace(whole, content=content_hash(whole))
        for number, piece in enumerate(pieces):
            key = digest(whole.key, f"clip {number}") if number else whole.key
            yield replace(whole, key=key, variant=digest(whole.variant, str(number))[:16], piece=piece)
