"""Clips of a long video. Each is found by seeking, so neither time nor memory grows with the video's length."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from mmtool.core.errors import ItemError
from mmtool.core.media.pieces import Clip
from mmtool.core.media.video import Player, Video, frame_rate, opened, reading_video, shown, start_of, time_of

_SLIVER = 0.25
"""A last clip shorter than this many seconds is merged into the one before."""


def clips_of(duration: float, seconds: float) -> Iterator[Clip]:
    count = max(1, math.ceil((duration - min(_SLIVER, seconds / 2)) / seconds))
    for number in range(count):
        is_last = number == count - 1
        yield Clip(round(number * seconds, 6), round(duration if is_last else (number + 1) * seconds, 6), is_last)


def duration_of(file: BinaryIO) -> float:
    """The video stream's duration, from its last packets. The header's may be missing, or be the audio's."""
    with reading_video() as av, opened(file) as (container, stream):
        stated = stream.duration or 0 if container.format.name.startswith("mov") else 0  # too low where the rate varies
        first, frame = start_of(stream), 1 / frame_rate(stream) / stream.time_base
        promised = (container.duration or 0) / av.time_base
        for start in max(0, promised - 30), 0:
            with suppress(av.FFmpegError):
                container.seek(first + int(start / stream.time_base), stream=stream)
            packets = (packet for packet in container.demux(stream) if not packet.is_discard)
            timed = ((time_of(packet), packet.duration or frame) for packet in packets)
            if last := max((time + length for time, length in timed if time is not None), default=0):
                return float(max(last - first, stated) * stream.time_base)
        if stated:
            return float(stated * stream.time_base)
    raise ItemError("the video's frames have no times, so it cannot be cut into clips; convert it to MP4")


def read_clip(file: BinaryIO, clip: Clip, wanted: int, useful_side: int | None) -> Video:
    """The frames at the midpoints of `wanted` equal parts of the clip."""
    step = (clip.end - clip.start) / wanted
    with reading_video(), opened(file) as (container, stream):
        player, moments = Player(container, stream), (clip.start + (number + 0.5) * step for number in range(wanted))
        frames = (player.frame_at(start_of(stream) + round(seconds / stream.time_base, 6)) for seconds in moments)
        pictures = [shown(frame, stream, useful_side) for frame in frames]
        times, rate = [number * step for number in range(wanted)], frame_rate(stream)
    return Video([picture.image for picture in pictures], pictures[0].width, pictures[0].height, times, rate)
