"""Telling the files that a command can read from the rest."""

import os
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    noun: str
    """In the plural, for messages."""
    extensions: frozenset[str]
    signature: re.Pattern[bytes]
    """The first bytes of such a file, for those with a wrong extension or none."""
    lookalikes: frozenset[str] = frozenset()
    """Extensions of other formats that begin with the same bytes."""

    def __or__(self, other: "Kind") -> "Kind":
        signature = re.compile(self.signature.pattern + b"|" + other.signature.pattern, re.DOTALL)
        nouns = f"{self.noun} or {other.noun}"
        return Kind(nouns, self.extensions | other.extensions, signature, self.lookalikes | other.lookalikes)

    def includes(self, path: str) -> bool:
        extension = extension_of(path)
        if extension in self.extensions or extension in self.lookalikes:
            return extension in self.extensions
        try:
            with open(path, "rb", buffering=0) as file:
                return self.signature.match(file.read(32)) is not None
        except OSError:
            return False


def extension_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def extensions(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


IMAGES = Kind(
    "images",
    extensions("jpg jpeg jpe jfif png apng gif webp bmp tif tiff heic heif hif avif mpo jp2 j2k ppm pgm pbm pnm"),
    re.compile(
        rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0"
        rb"|....ftyp(?:hei[cxms]|mif1|msf1|avi[fs])",
        re.DOTALL,
    ),
    # Camera raw files are TIFFs inside, of which Pillow would show only a thumbnail.
    lookalikes=extensions("3fr arw cr2 dcr dng erf iiq mos nef nrw pef sr2 srf srw ovr"),
)
VIDEOS = Kind(
    "videos",
    extensions("mp4 m4v mov webm mkv"),
    re.compile(rb"\x1a\x45\xdf\xa3|....(?:ftyp(?:iso[m2-9]|mp4[12]|qt  |M4V |avc1)|moov|mdat|wide)", re.DOTALL),
    lookalikes=extensions("m4a m4b mka weba"),  # sound in the same containers
)
MEDIA = IMAGES | VIDEOS
RASTERS = Kind(
    "GeoTIFFs",
    extensions("tif tiff geotiff gtiff jp2"),
    re.compile(rb"II[*+]\0|MM\0[*+]"),
    lookalikes=IMAGES.lookalikes | extensions("msk aux rrd"),  # overviews and masks beside a scene are TIFFs too
)
