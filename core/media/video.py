"""Evenly spaced, upright frames of a video. Only the frames around each chosen one are decoded."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from PIL import Image

from mmtool.core.errors import ItemError, describe, missing_extra
from mmtool.core.media.images import as_viewed, check_size

# Other demuxers, such as playlists, would open further files or addresses.
_OPTIONS = {"format_whitelist": "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm", "protocol_whitelist": "none"}


@dataclass(frozen=True, eq=False)
class Video:
    """The frames that stand for a video."""

    frames: Sequence[Image.Image]
    """Upright and in RGB."""
    width: int | None = None
    height: int | None = None
    """Of the original, which the frames may be smaller than."""


def frame_numbers(total: int, wanted: int) -> list[int]:
    """The first and the last are included, and a short video repeats frames. This is the rule of Tarsier's authors."""
    return [round(index * (total - 1) / (wanted - 1)) for index in range(wanted)] if wanted > 1 else [0]


def read_video(file: BinaryIO, wanted: int, useful_side: int | None = None) -> Video:
    try:
        import av
    except ImportError as error:
        raise ItemError(missing_extra("Reading video", "video")) from error
    try:
        times = _frame_times(file)
        chosen = [times[number] for number in frame_numbers(len(times), wanted)]
        file.seek(0)
        with av.open(file, "r", options=_OPTIONS) as container:
            stream = _picture_stream(container)
            frames = _frames_at(container, stream, sorted(set(chosen)))
            pictures = {time: as_viewed(_upright(frame, stream), useful_side) for time, frame in frames}
    except (av.FFmpegError, ValueError) as error:
        raise ItemError(f"cannot decode the video: {describe(error)}") from error
    first = pictures[chosen[0]]
    return Video([pictures[time].image for time in chosen], first.width, first.height)


def _picture_stream(container: Any) -> Any:
    import av

    streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
    if not streams or streams[0].codec_context is None:
        raise ItemError("the file has no video stream that can be decoded")
    check_size(streams[0].width, streams[0].height)
    return streams[0]


def _frame_times(file: BinaryIO) -> list[int]:
    """From the packets, without decoding: headers often lack a frame count, and the rate may vary."""
    import av

    with av.open(file, "r", options=_OPTIONS) as container:
        stream, times, packets, end = _picture_stream(container), array("q"), 0, 0.0
        for packet in container.demux():
            if packet.pts is None or packet.is_corrupt:
                continue
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                packets += 1
                if not packet.is_discard:
                    times.append(packet.pts)
        promised = (container.duration or 0) / av.time_base
        if not times or (packets != stream.frames and end < 0.9 * promised - 0.25):
            raise ItemError(f"the video is cut short: it holds {end:.1f} of {promised:.1f} seconds")
    return sorted(times)


def _frames_at(container: Any, stream: Any, times: list[int]) -> Iterator[tuple[int, Any]]:
    nearby = 2 / stream.time_base  # decoding onward for two seconds is cheaper than going back to a key frame
    frames, position = container.decode(stream), times[0]
    for time in times:
        # A seek can land past a frame that depends on the group before, so it is retried from further back.
        starts = [None if time - position <= nearby else time, time - 5 * nearby, times[0] - nearby]
        for start in starts:
            if start is not None:
                container.seek(int(max(start, times[0] - nearby)), stream=stream)
                frames = container.decode(stream)
            frame = next((frame for frame in frames if frame.pts is not None and frame.pts >= time), None)
            if frame is not None and frame.pts == time:
                break
        if frame is None:
            raise ItemError(f"cannot decode the video at {float(time * stream.time_base):.1f} seconds")
        position = time
        yield time, frame


def _upright(frame: Any, stream: Any) -> Image.Image:
    check_size(frame.width, frame.height)
    image: Image.Image = frame.to_image()
    if (ratio := stream.sample_aspect_ratio) and ratio != 1 and 0.25 <= ratio <= 4:
        image = image.resize((round(image.width * ratio), image.height))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
