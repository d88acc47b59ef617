"""Videos as transformers' processors take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmtool.core.media.video import Video
from mmtool.models.base.image_size import ImageSize


def is_timed(video: Video) -> bool:
    """Whether the video has timestamps and several frames. A single frame is treated as an image."""
    return video.times is not None and len(video.frames) > 1


def video_arguments(processor: Any, videos: Sequence[Video], size: ImageSize) -> dict[str, Any]:
    """The processor's arguments for frames that are already sampled. It mutates the metadata, so that is built anew."""
    return {
        "videos": [_stacked(video) for video in videos],
        "video_metadata": [_metadata(video) for video in videos],
        "do_sample_frames": False,
        **size.video_options(processor.video_processor, max(len(video.frames) for video in videos)),
    }


def _stacked(video: Video) -> Any:
    """The frames as one array, all at the first frame's size, since a recording can change its size midway."""
    return np.stack([np.asarray(frame.convert("RGB").resize(video.frames[0].size)) for frame in video.frames])


def _metadata(video: Video) -> Any:
    """transformers assumes a constant frame rate, so each frame's index is computed from its timestamp at that rate."""
    from transformers.video_utils import VideoMetadata

    numbers = [round(time * video.rate) for time in video.times or ()]
    total, (width, height) = numbers[-1] + 1, video.frames[0].size
    return VideoMetadata(total, video.rate, width, height, total / video.rate, frames_indices=numbers)
