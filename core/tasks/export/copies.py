"""An item's image or video as an export holds it."""

from dataclasses import dataclass
from functools import partial

from PIL import Image

from mmtool.core.errors import ItemError
from mmtool.core.media.pieces import Clip
from mmtool.core.media.stripping import IMAGE_FORMATS, copied_video, encoded_image, shared_image, tags_of
from mmtool.core.registry.decoding import decode, open_part
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.sources.items import Item
from mmtool.core.storage.content import File
from mmtool.core.storage.kinds import SIGNATURE_BYTES, VIDEOS, extension_of

_SIGNATURES = {".jpg": b"\xff\xd8\xff", ".png": b"\x89PNG", ".webp": b"RIFF"}


@dataclass
class Copier:
    keeps_metadata: bool
    max_side: int | None
    converted: int = 0
    """How many images it has encoded again."""

    def copy(self, item: Item, ending: str) -> bytes:
        if len(item.parts) != 1 or not isinstance(item.parts[0], File | bytes) or isinstance(item.piece, Clip):
            raise ItemError("a sample holds one whole image or video")
        with open_part(item, item.parts[0]) as (file, modality):
            if modality.input_type is None and ending in IMAGE_FORMATS:  # no trainer reads a decoder's format
                self.converted += 1
                (image,) = decode(item, DecodeOptions()).inputs
                assert isinstance(image, Image.Image)
                tags = partial(modality.exif or tags_of, file) if self.keeps_metadata else Image.Exif
                return encoded_image(image, tags, ending, self.max_side)
            data = file.read()
        if ending not in IMAGE_FORMATS:
            return copied_video(data, ending, keep_metadata=self.keeps_metadata)
        if VIDEOS.matches(data[:SIGNATURE_BYTES]):
            raise ItemError(
                "a WebDataset holds one kind of file; export each apart, as with --where \"path LIKE '%.mov'\""
            )
        copy, is_converted = shared_image(data, ending, keep_metadata=self.keeps_metadata, max_side=self.max_side)
        self.converted += is_converted
        return copy


def ending_for(item: Item) -> str:
    data = item.parts[0] if item.parts and isinstance(item.parts[0], bytes) else b""
    sniffed = next((ending for ending, start in _SIGNATURES.items() if data.startswith(start)), "")
    return common_ending({extension_of(item.name) or sniffed})


def common_ending(endings: set[str]) -> str:
    """One that trainers read: that of all the files, if they share one, and else JPEG's."""
    return min(endings) if len(endings) == 1 and endings <= {*IMAGE_FORMATS, *VIDEOS.extensions} else ".jpg"
