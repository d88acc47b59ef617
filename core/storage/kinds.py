"""Kinds of file, known by their extension or their first bytes."""

import os
import re
from dataclasses import dataclass

from mmtool.core.storage import fs
from mmtool.core.storage.urls import without_query

SIGNATURE_BYTES = 32


@dataclass(frozen=True)
class FileKind:
    noun: str
    """In the plural, for messages."""
    extensions: frozenset[str]
    """In lower case, with the dot."""
    signature: bytes | None = None
    """A regular expression for the first bytes of such a file, to find those with a wrong extension or none."""
    lookalikes: frozenset[str] = frozenset()
    """Extensions of other formats that begin with the same bytes."""
    on_request: frozenset[str] = frozenset()
    """Extensions of files that are taken where they are named, and that a folder's listing leaves out."""

    def __or__(self, other: "FileKind") -> "FileKind":
        signature = b"|".join(filter(None, [self.signature, other.signature])) or None
        nouns = self.noun if other.noun in self.noun else f"{self.noun} or {other.noun}"
        sets = self.extensions | other.extensions, self.lookalikes | other.lookalikes
        return FileKind(nouns, sets[0], signature, sets[1], self.on_request | other.on_request)

    def matches(self, start: bytes) -> bool:
        """Whether a file with these first bytes is of this kind."""
        return self.signature is not None and re.match(self.signature, start, re.DOTALL) is not None

    def includes(self, path: str, *, look_inside: bool = True) -> bool:
        """Whether a folder listing should include this file."""
        extension = ".tgz" if without_query(path).lower().endswith(".tar.gz") else extension_of(path)
        if extension in self.extensions or extension in self.lookalikes or not look_inside:
            return extension in self.extensions
        try:
            return self.signature is not None and self.matches(fs.read_bytes(path, SIGNATURE_BYTES))
        except OSError:
            return False


def extension_of(path: str) -> str:
    return os.path.splitext(without_query(path))[1].lower()


def extensions(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


class _Videos(FileKind):
    def matches(self, start: bytes) -> bool:
        """Any brand of ISO media file is tried as a video. Folders are listed by `MEDIA`, which has the usual ones."""
        return super().matches(start) or (start[4:8] == b"ftyp" and not IMAGES.matches(start))


RAW_EXTENSIONS = extensions("3fr arw cr2 cr3 crw dcr dng erf iiq kdc mos mrw nef nrw orf pef raf rw2 rwl sr2 srf srw")
"""Camera raw files. Most are TIFFs inside, of which Pillow would show only a thumbnail."""
TIFF_SIGNATURE = rb"II[*+]\0|MM\0[*+]"
COMPANION_EXTENSIONS = extensions("thm lrv lrf")
"""The thumbnail and the small copy that cameras write beside a video."""
IMAGES = FileKind(
    "images",
    extensions("jpg jpeg jpe jfif png apng gif webp bmp tif tiff heic heif hif avif mpo jp2 j2k ppm pgm pbm pnm"),
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0"
    rb"|....ftyp(?:hei[cxms]|mif1|msf1|avi[fs])",
    lookalikes=RAW_EXTENSIONS | COMPANION_EXTENSIONS | extensions("ovr"),
)
VIDEOS = _Videos(
    "videos",
    # A .ts file may be TypeScript, and a .mod file much else, so those are known by their first bytes.
    extensions("mp4 m4v mov qt webm mkv avi divx mpg mpeg mpe m1v m2v vob mts m2ts m2t wmv asf flv f4v 3gp 3g2 ogv")
    | extensions("dv mxf rm rmvb"),
    rb"\x1a\x45\xdf\xa3|....(?:ftyp(?:iso[m2-9]|mp4[12]|qt  |M4V |avc1|3g[p2].|f4v |XAVC)|moov|mdat|wide)"
    rb"|RIFF....AVI |\0\0\x01[\xba\xb3]|FLV\x01|\x30\x26\xb2\x75\x8e\x66\xcf\x11|\.RMF\0|\x1f\x07\0[\x3f\xbf]"
    rb"|\x06\x0e\x2b\x34\x02\x05|OggS.{24}(?:\x80the|fish)|(?:....)?G[\x40-\x5f].[\x10-\x3f](?:\0[\0\x02\x42]|\x07)",
    lookalikes=extensions("m4a m4b mka weba wma ra 3ga"),  # sound in the same containers
)
MEDIA = IMAGES | VIDEOS
RASTERS = FileKind(
    "GeoTIFFs",
    extensions("tif tiff geotiff gtiff jp2"),
    TIFF_SIGNATURE,
    lookalikes=IMAGES.lookalikes | extensions("msk aux rrd"),  # overviews and masks beside a scene are TIFFs too
)
SCENES = FileKind(
    RASTERS.noun, RASTERS.extensions | extensions("vrt zip tar tgz"), RASTERS.signature, RASTERS.lookalikes
)
