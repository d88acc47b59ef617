"""Clips of a long video. Each is found by seeking, so neither time nor memory grows with the video's length."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from mmtool.core.errors import ItemError
from mmtool.core.media.video import Video, decodable_frames, frame_rate, opened, reading_video, shown

_SLIVER = 0.25
"""A last clip shorter than this many seconds is merged into the one before."""
_NEARBY = 2
"""Decoding onward for this many seconds is cheaper than going back to a key frame."""
_RUN_UPS = (0, 2, 20, 200, math.inf)
"""Seconds before the target to seek to. A seek can overshoot, and is then retried from further back."""


class Clip(NamedTuple):
    start: float
    end: float
    """In seconds from the first frame."""
    is_last: bool = False


def clips_of(duration: float, seconds: float) -> Iterator[Clip]:
    count = max(1, math.ceil((duration - min(_SLIVER, seconds / 2)) / seconds))
    for number in range(count):
        is_last = number == count - 1
        yield Clip(round(number * seconds, 6), round(duration if is_last else (number + 1) * seconds, 6), is_last)


def duration_of(file: BinaryIO) -> float:
    """The video stream's duration, from its last packets. The header's may be missing, or be the audio's."""
    with reading_video() as av, opened(file) as (container, stream):
        if container.format.name.startswith("mov") and stream.duration:
            return float(stream.duration * stream.time_base)
        first, frame = _first_time(stream), 1 / frame_rate(stream) / stream.time_base
        promised = (container.duration or 0) / av.time_base
        for start in max(0, promised - 30), 0:
            with suppress(av.FFmpegError):
                container.seek(first + int(start / stream.time_base), stream=stream)
            timed = ((_time_of(packet), packet.duration or frame) for packet in container.demux(stream))
            if last := max((time + length for time, length in timed if time is not None), default=0):
                return float((last - first) * stream.time_base)
    raise ItemError("the video's frames have no times, so it cannot be cut into clips; convert it to MP4")


def read_clip(file: BinaryIO, clip: Clip, wanted: int, useful_side: int | None) -> Video:
    """The frames at the midpoints of `wanted` equal parts of the clip."""
    step = (clip.end - clip.start) / wanted
    with reading_video(), opened(file) as (container, stream):
        player = _Player(container, stream)
        frames = (player.frame_at(clip.start + (number + 0.5) * step) for number in range(wanted))
        pictures = [shown(frame, stream, useful_side) for frame in frames]
        times, rate = [number * step for number in range(wanted)], frame_rate(stream)
    return Video([picture.image for picture in pictures], pictures[0].width, pictures[0].height, times, rate)


class _Player:
    """Reads frames at increasing times."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream, self._first = container, stream, _first_time(stream)
        self._frames: Iterator[Any] = iter(())
        self._shown: Any = None
        self._next: Any = None
        self._position = -math.inf

    def frame_at(self, seconds: float) -> Any:
        if seconds - self._position > _NEARBY and (self._next is None or seconds - self._time(self._next) > _NEARBY):
            self._seek(seconds)
        while self._next is not None and (self._shown is None or self._time(self._next) <= seconds):
            self._shown, self._next = self._next, next(self._frames, None)
        if self._shown is None or (self._next is None and seconds > self._end_of(self._shown) + 1):
            raise ItemError(f"the video is cut short, or cannot be decoded, at {seconds:.1f} seconds")
        self._position = seconds
        return self._shown

    def _seek(self, seconds: float) -> None:
        for start in dict.fromkeys(max(-_NEARBY, seconds - run_up) for run_up in _RUN_UPS):
            self._container.seek(self._first + int(start / self._stream.time_base), stream=self._stream)
            self._frames = (
                frame for frame in decodable_frames(self._container, self._stream) if _time_of(frame) is not None
            )
            self._shown, self._next = None, next(self._frames, None)
            if self._next is not None and self._time(self._next) <= seconds:
                return

    def _time(self, frame: Any) -> float:
        return float((_time_of(frame) - self._first) * self._stream.time_base)

    def _end_of(self, frame: Any) -> float:
        return self._time(frame) + float((frame.duration or 0) * self._stream.time_base)


def _first_time(stream: Any) -> int:
    return int(stream.start_time or 0)


def _time_of(packet_or_frame: Any) -> Any:
    return packet_or_frame.dts if packet_or_frame.pts is None else packet_or_frame.pts
