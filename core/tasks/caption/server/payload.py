"""An item's images as a server gets them: upright, in sRGB, without metadata, and no larger than they need be."""

import base64
import io
from contextlib import suppress
from dataclasses import dataclass, replace

from PIL import Image

from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import ItemError
from mmtool.core.media import jpeg
from mmtool.core.media.colour import keeps_colours
from mmtool.core.media.images import open_image, orientation_of, padded, within_area
from mmtool.core.registry.decoding import Decoded, decode, open_part
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.sources.items import MAX_IMAGES, Item
from mmtool.core.storage.content import File

MAX_SIDE = 2048
_USEFUL_SIDE = {"low": 768, "high": MAX_SIDE}
_MAX_BYTES = 3 << 20
"""In base64 that is 4 MiB, and Claude takes 5 MB."""
_LOSSLESS = (b"\x89PNG", b"GIF8", b"BM", b"II*\0", b"MM\0*", b"P")
_QUALITY = 90


@dataclass(frozen=True)
class Payloads:
    options: GenerationOptions
    is_local: bool = False
    """Whether size hardly matters, so that a photo whose pixels must change is not compressed a second time."""

    def of(self, item: Item) -> Decoded:
        """Its inputs are the parts of a message."""
        each = [self._of_part(item, part) for part in item.parts]
        if (count := sum(one.images for one in each)) > MAX_IMAGES:
            raise ItemError(f"the item has more images and frames than the limit of {MAX_IMAGES}")
        return replace(each[0], inputs=[part for one in each for part in one.inputs], images=count)

    def _of_part(self, item: Item, part: object) -> Decoded:
        start, detail = _LOSSLESS[0], self.options.detail
        if isinstance(part, File | bytes):
            with open_part(item, part) as (file, _):
                start = file.read(4)
                data = start + file.read(_MAX_BYTES) if start.startswith(jpeg.START_OF_IMAGE) else b""
            if data and (unchanged := self._unchanged(data)):
                return unchanged
        alone = replace(item, parts=(part,), name=part.path if isinstance(part, File) and item.parts[1:] else item.name)
        decoded = decode(alone, DecodeOptions(self.options.frames, _USEFUL_SIDE[detail]))
        is_exact = self.is_local or start.startswith(_LOSSLESS)
        images = (self._encoded(image, is_exact) for image in registry.as_images(decoded.inputs))
        return replace(decoded, inputs=[image_part(image, detail) for image in images])

    def _unchanged(self, data: bytes) -> Decoded | None:
        """A whole JPEG that any decoder shows as a viewer would goes as it is, less its metadata."""
        with suppress(OSError, ItemError, Image.DecompressionBombError):
            header = open_image(io.BytesIO(data))
            width, height = header.size
            fits = max(header.size) <= MAX_SIDE and width * height <= (self.options.max_pixels or MAX_SIDE**2)
            is_plain = header.mode in ("RGB", "L") and orientation_of(header) == 1 and not self.options.pad
            if fits and is_plain and keeps_colours(header.mode, header.info.get("icc_profile")):
                bare = jpeg.without_metadata(jpeg.without_zero_fill(data))
                if bare and jpeg.decodes_cleanly(bare, like=data):
                    return Decoded([image_part(bare, self.options.detail)], 1, width, height)
        return None

    def _encoded(self, image: object, is_exact: bool) -> bytes:
        if not isinstance(image, Image.Image):
            raise ItemError("a server takes images, not features or tensors")
        fitted = padded(image, (127, 127, 127)) if self.options.pad else image.copy()
        fitted.thumbnail((MAX_SIDE, MAX_SIDE))
        fitted = within_area(fitted, self.options.max_pixels) if self.options.max_pixels else fitted
        if is_exact and max(fitted.size) < MAX_SIDE and len(exact := lossless(fitted)) <= _MAX_BYTES:
            return exact
        return _saved(fitted, "JPEG", quality=_QUALITY)


def image_part(data: bytes, detail: str) -> object:
    kind = "jpeg" if data.startswith(jpeg.START_OF_IMAGE) else "png"
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def lossless(image: Image.Image) -> bytes:
    return _saved(image, "PNG", compress_level=1)


def _saved(image: Image.Image, kind: str, **options: int) -> bytes:
    bare, file = image.copy(), io.BytesIO()
    bare.info = {}  # Pillow would write the profile and the comment again
    bare.save(file, kind, **options)
    return file.getvalue()
