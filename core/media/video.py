"""Evenly spaced, upright frames of a video. Only the frames around each chosen one are decoded."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from mmtool.core.errors import ItemError, describe, missing_extra
from mmtool.core.media.colour import HDR_TRANSFERS, tone_mapped
from mmtool.core.media.images import Picture, as_viewed, check_size

# Other demuxers, such as playlists, would open further files or addresses.
_DEMUXERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,dv,mxf,rm"
_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
_INDEXED = ("mov", "matroska")
"""Containers that store each frame's presentation time. In others it may be missing, guessed or reset."""
_USUAL_RATE = 25.0
_NEARBY = 2
"""Decoding onward for this many seconds is cheaper than going back to a key frame."""
_RUN_UPS = (0, 2, 20, 200, math.inf)
"""Seconds before the target to seek to. A seek can overshoot, and is then retried from further back."""

_BT709 = 1
"""Primaries, by their code in ITU-T H.273."""
_HDR_SIDE = 2048
"""Tone mapping takes a second for a 4K frame, so such a frame is reduced first."""


@dataclass(frozen=True, eq=False)
class Video:
    """The frames sampled from a video."""

    frames: Sequence[Image.Image]
    """Upright and in RGB."""
    width: int | None = None
    height: int | None = None
    """The size of the original, which the frames may be smaller than."""
    times: Sequence[float] | None = None
    """Each frame's time, in seconds from the first. Without times, a model gets the frames as separate images."""
    rate: float = _USUAL_RATE
    """The original's frame rate, in frames per second."""


def frame_numbers(total: int, wanted: int) -> list[int]:
    """Evenly spaced frame numbers from the first to the last, as Tarsier samples. A short video repeats frames."""
    return [round(index * (total - 1) / (wanted - 1)) for index in range(wanted)] if wanted > 1 else [0]


def read_video(file: BinaryIO, wanted: int, useful_side: int | None = None) -> Video:
    with reading_video():
        times, count = _frame_times(file)
        with opened(file) as (_, stream):
            rate, tick = frame_rate(stream), stream.time_base
        chosen, moments = _sampled(times, wanted) if times else ([], [])
        if times and (pictures := _by_seeking(file, chosen, useful_side)):
            seconds = [float((moment - times[0]) * tick) for moment in moments]
        else:
            pictures, count = _by_counting(file, count, wanted, useful_side)
            seconds = [number / rate for number in frame_numbers(count, wanted)]
    return Video([picture.image for picture in pictures], pictures[0].width, pictures[0].height, seconds, rate)


@contextmanager
def reading_video() -> Iterator[Any]:
    """Yield the PyAV module, and turn its errors into `ItemError`."""
    try:
        import av
    except ImportError as error:
        raise ItemError(missing_extra("Reading video", "video")) from error
    try:
        yield av
    except (av.FFmpegError, ValueError) as error:
        raise ItemError(f"cannot decode the video: {describe(error)}") from error


def frame_rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)


@contextmanager
def opened(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its video stream."""
    import av

    file.seek(0)
    with av.open(file, "r", options=_OPTIONS, metadata_errors="replace") as container:
        yield container, _picture_stream(container)


def _is_indexed(container: Any) -> bool:
    return bool(container.format.name.startswith(_INDEXED))


def _sampled(times: list[int], wanted: int) -> tuple[list[int], Sequence[float]]:
    """The timestamps of the sampled frames, and the evenly spaced moments that they represent.

    At a constant frame rate, frames are sampled by number. Otherwise the frame displayed at each moment is taken.
    """
    step = (times[-1] - times[0]) / max(1, len(times) - 1)
    if all(abs(time - times[0] - number * step) <= step for number, time in enumerate(times)):
        chosen = [times[number] for number in frame_numbers(len(times), wanted)]
        return chosen, chosen
    moments = [times[0] + (times[-1] - times[0]) * index / max(1, wanted - 1) for index in range(wanted)]
    return [times[bisect_right(times, moment) - 1] for moment in moments], moments


def _by_seeking(file: BinaryIO, chosen: list[int], useful_side: int | None) -> list[Picture] | None:
    """Decode the chosen frames by seeking. None if the container's timestamps do not match the frames'."""
    import av

    pictures = {}
    with opened(file) as (container, stream):
        try:
            player = Player(container, stream)
            for time in sorted(set(chosen)):
                if (frame := player.frame_at(time)).pts != time and not _is_indexed(container):
                    return None
                if abs(time_of(frame) - time) * stream.time_base > _NEARBY:
                    raise ItemError(f"cannot decode the video at {float(time * stream.time_base):.1f} seconds")
                pictures[time] = shown(frame, stream, useful_side)
        except (av.FFmpegError, ItemError):
            if _is_indexed(container):
                raise
            return None
    return [pictures[time] for time in chosen]


def _by_counting(file: BinaryIO, count: int, wanted: int, useful_side: int | None) -> tuple[list[Picture], int]:
    """Decode the whole video and sample by frame number. Also returns the number of frames.

    `count` is the number of packets. If the number of frames differs, the video is decoded a second time.
    """
    for _ in range(2):
        chosen, pictures, decoded = frame_numbers(count, wanted), {}, 0
        with opened(file) as (container, stream):
            for decoded, frame in enumerate(decodable_frames(container, stream), 1):
                if decoded - 1 in chosen:
                    pictures[decoded - 1] = shown(frame, stream, useful_side)
        if decoded == count:
            return [pictures[number] for number in chosen], count
        if not (count := decoded):
            break
    raise ItemError("the video has no frame that can be decoded")


def decodable_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Decode the stream and skip invalid packets, as players do: a broadcast recording can start or end mid-frame."""
    import av

    for packet in container.demux(stream):
        with suppress(av.InvalidDataError):
            yield from packet.decode()


def _picture_stream(container: Any) -> Any:
    import av

    streams = [
        stream for stream in container.streams.video if not stream.disposition & av.stream.Disposition.attached_pic
    ]
    if not streams or streams[0].codec_context is None:
        raise ItemError("the file has no video stream that can be decoded")
    check_size(streams[0].width, streams[0].height)
    return streams[0]


def _frame_times(file: BinaryIO) -> tuple[list[int], int]:
    """Read the frame times from the packets, without decoding: headers often lack a count, and the rate may vary.

    Returns the times, which are empty where they cannot be trusted, and the number of frames.
    """
    import av

    with opened(file) as (container, stream):
        times, packets, end, is_indexed = array("q"), 0, 0.0, _is_indexed(container)
        first_key, last_dts, is_in_order = None, None, True
        for packet in container.demux():
            if packet.is_corrupt or not packet.size:
                continue
            if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                packets += 1
                first_key = packet.pts if first_key is None and packet.is_keyframe else first_key
                is_in_order &= packet.pts is not None and (None in (last_dts, packet.dts) or packet.dts > last_dts)
                last_dts = last_dts if packet.dts is None else packet.dts
                if packet.pts is not None and not packet.is_discard:
                    times.append(packet.pts)
        header_duration = (container.duration or 0) / av.time_base
        if container.format.name == "avi":  # its duration is worked out from the file's size, but not its frame count
            header_duration = float(stream.frames * stream.time_base)
        is_estimated = container.format.name in ("mpeg", "mpegts", "mpegvideo")
        if not packets or (packets != stream.frames and not is_estimated and end < 0.9 * header_duration - 0.25):
            raise ItemError(f"the video is cut short: it holds {end:.1f} of {header_duration:.1f} seconds")
        if is_indexed:
            return sorted(times), packets
        # AVI and ASF store only the order of decoding, which B-frames make differ from that of display.
        is_guessed = container.format.name in ("avi", "asf") and stream.codec_context.has_b_frames
        if is_guessed or not is_in_order or first_key is None:
            return [], packets
    return sorted(time for time in times if time >= first_key), packets


class Player:
    """Reads the frames that are displayed at increasing timestamps. An undecodable frame leaves the one before."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream, self._second = container, stream, 1 / stream.time_base
        self._frames: Iterator[Any] = iter(())
        self._shown: Any = None
        self._next: Any = None

    def frame_at(self, time: float) -> Any:
        reached = self._shown if self._next is None else self._next
        if reached is None or time - time_of(reached) > _NEARBY * self._second:
            self._seek(time)
        while self._next is not None and (self._shown is None or time_of(self._next) <= time):
            self._shown, self._next = self._next, next(self._frames, None)
        frame = self._shown
        is_late = frame is not None and time_of(frame) > time + _NEARBY * self._second
        has_ended = frame is None or (
            self._next is None and time > time_of(frame) + (frame.duration or 0) + self._second
        )
        if is_late or has_ended:
            seconds = float((time - start_of(self._stream)) / self._second)
            raise ItemError(f"the video is cut short, or cannot be decoded, at {seconds:.1f} seconds")
        return self._shown

    def _seek(self, time: float) -> None:
        earliest = start_of(self._stream) - _NEARBY * self._second
        for start in dict.fromkeys(max(earliest, time - run_up * self._second) for run_up in _RUN_UPS):
            self._container.seek(int(start), stream=self._stream)
            frames = decodable_frames(self._container, self._stream)
            self._frames = (frame for frame in frames if time_of(frame) is not None)
            self._shown, self._next = None, next(self._frames, None)
            if self._next is not None and time_of(self._next) <= time:
                return


def start_of(stream: Any) -> int:
    return int(stream.start_time or 0)


def time_of(packet_or_frame: Any) -> Any:
    return packet_or_frame.dts if packet_or_frame.pts is None else packet_or_frame.pts


def shown(frame: Any, stream: Any, useful_side: int | None) -> Picture:
    check_size(frame.width, frame.height)
    image, (width, height) = _in_srgb(frame, useful_side), (frame.width, frame.height)
    if (ratio := stream.sample_aspect_ratio) and ratio != 1 and 0.25 <= ratio <= 4:
        image, width = image.resize((round(image.width * ratio), image.height)), round(width * ratio)
    reduction = max(width, height) / max(image.size)
    image = _turned(image, frame)
    return Picture(as_viewed(image, useful_side).image, *(round(side * reduction) for side in image.size))


def _in_srgb(frame: Any, useful_side: int | None) -> Image.Image:
    if frame.color_trc not in HDR_TRANSFERS:
        image: Image.Image = frame.to_image()
        return image
    factor = -(-max(frame.width, frame.height) // _HDR_SIDE) if useful_side else 1
    factor = max(1, min(factor, min(frame.width, frame.height) // (useful_side or 1)))
    size = {"width": frame.width // factor, "height": frame.height // factor, "interpolation": "AREA"}
    signal = frame.to_ndarray(format="rgb48le", **size).astype(np.float32) / 65535
    return tone_mapped(signal, frame.color_trc, is_bt2020=frame.color_primaries != _BT709)


def is_turned(frame: Any) -> bool:
    a, b, c, d = _display_matrix(frame)
    return bool(b or c or a < 0 or d < 0)


def _display_matrix(frame: Any) -> tuple[int, int, int, int]:
    """The display matrix (a, b, c, d), which maps a point (x, y), with y downwards, to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return a, b, c, d


def _turned(image: Image.Image, frame: Any) -> Image.Image:
    a, b, c, d = _display_matrix(frame)
    if a * d < b * c:  # a mirror, and then a rotation
        image, a, b = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), -a, -b
    return image.rotate(-round(np.degrees(np.arctan2(b, a))), expand=True)
