"""Copies of images and videos for sharing: upright, and without GPS positions, serial numbers or comments."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from mmtool.core.errors import ItemError, describe
from mmtool.core.media import jpeg
from mmtool.core.media.images import open_image, orientation_of, read_picture
from mmtool.core.media.video import decodable_frames, is_turned, opened, reading_video, shown
from mmtool.core.storage import fs

IMAGE_FORMATS = {".jpg": "JPEG", ".png": "PNG", ".webp": "WEBP"}
_PNG_CHUNKS = b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB iCCP sBIT cICP acTL fcTL fdAT".split()
_WEBP_CHUNKS = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ICCP", b"ANIM", b"ANMF")
"""The chunks that the pixels and their colours need."""
_WEBP_HAS_METADATA = 0b1100
_OF_THE_STORED_PIXELS = (*range(254, 267), 273, 274, 277, 278, 279, 284, *range(322, 326), 330, 513, 514, 50740)
"""The tags for the orientation, and for how a TIFF or a raw file lays out its data."""
_MUXERS = {".qt": "mov", ".divx": "avi", ".mpe": "mpeg", ".m4v": "mp4"}
"""The muxer for extensions that FFmpeg does not know, or for which its default accepts fewer codecs."""


def shared_image(data: bytes, ending: str, *, keep_metadata: bool, max_side: int | None) -> tuple[bytes, bool]:
    """The image in the format of `ending`, and whether it had to be encoded again."""
    with suppress(ItemError):  # Pillow cannot open some TIFFs that `read_picture` reads
        fits = max_side is None or max(open_image(io.BytesIO(data)).size) <= max_side
        if fits and (copy := copied_image(data, ending, keep_metadata=keep_metadata)):
            return copy, False
    tags = partial(tags_of, io.BytesIO(data)) if keep_metadata else Image.Exif
    return encoded_image(read_picture(io.BytesIO(data)).image, tags, ending, max_side), True


def tags_of(file: BinaryIO) -> Image.Exif:
    """Empty for a format that Pillow does not open."""
    with suppress(ItemError):
        return open_image(file).getexif()
    return Image.Exif()


def copied_image(data: bytes, ending: str, *, keep_metadata: bool) -> bytes | None:
    """Copy an image without re-encoding. None if it needs `encoded_image`: it is rotated or in another format."""
    image = open_image(io.BytesIO(data))
    kind = "JPEG" if image.format == "MPO" else image.format
    if kind != IMAGE_FORMATS[ending] or orientation_of(image) in range(2, 9):
        return None
    if keep_metadata:
        return data
    if kind == "JPEG":
        return jpeg.without_metadata(data, keep_profile=True)
    return data[:8] + b"".join(_png_chunks(data)) if kind == "PNG" else _bare_webp(data)


def encoded_image(image: Image.Image, tags: Callable[[], Image.Exif], ending: str, max_side: int | None) -> bytes:
    """The image is as the model saw it: upright and in sRGB."""
    file = io.BytesIO()
    image.info = {}
    if max_side:
        image.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    try:
        exif = tags()
        for tag in _OF_THE_STORED_PIXELS:
            exif.pop(tag, None)
        image.save(file, IMAGE_FORMATS[ending], quality=95, subsampling=0, exif=exif.tobytes() if exif else b"")
    except (OSError, ValueError, TypeError) as error:
        raise ItemError(f"cannot convert it to {ending}: {describe(error)}") from error
    return file.getvalue()


def copied_video(data: bytes, ending: str, *, keep_metadata: bool) -> bytes:
    """Remux only the video and audio streams. Cameras put GPS positions in tags, and in data and subtitle streams.

    The video is re-encoded only if it must be rotated.
    """
    with reading_video() as av, tempfile.TemporaryDirectory(prefix="mmtool-") as folder:
        with opened(io.BytesIO(data)) as (source, pictures):
            first_frame = next(decodable_frames(source, pictures), None)
            upright_size = (
                shown(first_frame, pictures, None).image.size if first_frame and is_turned(first_frame) else None
            )
        if keep_metadata and not upright_size:
            return data
        path = Path(folder, f"copy{ending}")
        with opened(io.BytesIO(data)) as (source, pictures), av.open(str(path), "w", _MUXERS.get(ending)) as target:
            target.metadata.update(source.metadata if keep_metadata else {})
            _copy_streams(source, pictures, target, upright_size)
        return fs.read_bytes(path)


def _copy_streams(source: Any, pictures: Any, target: Any, upright_size: tuple[int, int] | None) -> None:
    import av

    copies = {}
    if upright_size:
        copies[pictures] = encoder = target.add_stream(target.default_video_codec, pictures.average_rate)
        encoder.width, encoder.height = (side - side % 2 for side in upright_size)
        encoder.codec_context.time_base, encoder.bit_rate = pictures.time_base, pictures.bit_rate or 8_000_000
    sounds = [stream for stream in source.streams.audio if stream.codec_context is not None]
    for stream in sounds if upright_size else [pictures, *sounds]:
        copies[stream] = target.add_stream_from_template(stream, opaque=True)
    # AVCHD camcorders write the position and the serial number into the H.264 stream itself, as SEI messages.
    is_avchd = source.format.name == "mpegts" and pictures.codec_context.name == "h264"
    without_sei = av.BitStreamFilterContext("filter_units=remove_types=6", pictures) if is_avchd else None
    for packet in source.demux(*copies):
        stream = packet.stream
        if stream is pictures and upright_size:
            for frame in packet.decode():
                upright = av.VideoFrame.from_image(shown(frame, pictures, None).image)  # type: ignore[no-untyped-call]
                upright.pts, upright.time_base = frame.pts, frame.time_base
                target.mux(encoder.encode(upright))
        elif packet.size:
            for kept in without_sei.filter(packet) if without_sei and stream is pictures else [packet]:
                kept.stream = copies[stream]
                target.mux(kept)
    if upright_size:
        target.mux(encoder.encode())


def _png_chunks(data: bytes) -> Iterator[bytes]:
    start, kind = 8, b""
    while start < len(data) and kind != b"IEND":
        end, kind = start + 12 + int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        if kind in _PNG_CHUNKS:
            yield data[start:end]
        start = end


def _bare_webp(data: bytes) -> bytes:
    body, start = bytearray(b"WEBP"), 12
    while start < min(len(data), 8 + int.from_bytes(data[4:8], "little")):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        end = start + 8 + size + size % 2
        body += data[start:end] if data[start : start + 4] in _WEBP_CHUNKS else b""
        start = end
    if body[4:8] == b"VP8X":
        body[12] &= ~_WEBP_HAS_METADATA
    return b"RIFF" + len(body).to_bytes(4, "little") + bytes(body)
