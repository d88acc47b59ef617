"""Modalities: the kinds of input. Each says which files are of its kind, and how it becomes tensors by default."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol, runtime_checkable

from PIL import Image

from mmtool.core.errors import ItemError
from mmtool.core.media.clips import clips_of, duration_of, read_clip
from mmtool.core.media.features import ImageFeatures
from mmtool.core.media.images import read_picture
from mmtool.core.media.pieces import Clip, Piece
from mmtool.core.media.video import Video, read_video
from mmtool.core.registry.inputs import Raster
from mmtool.core.storage.kinds import IMAGES, RASTERS, VIDEOS, FileKind

Processor = Callable[[Any, Sequence[Any]], Any]
"""Takes the family and one item's inputs, all of one modality."""


@dataclass(frozen=True)
class DecodeOptions:
    frames: int = 1
    """How many frames to sample from a video or an animation."""
    useful_side: int | None = None
    """A large image may be reduced, as long as both sides keep this many pixels."""
    clip_seconds: float | None = None
    """For `split`: how long each clip should be. With None, nothing is cut into clips."""
    piece: Piece | None = None
    """For `decode`: which piece to read, of those that `split` gave. None is the whole file."""


@dataclass(frozen=True)
class Modality:
    name: str
    input_type: type | None
    """Its subclasses belong to the modality too. None makes this a decoder, whose `decode` gives an image."""
    processor: Processor | None
    """The default, which a family replaces by listing this name in its `processors`. None goes through `as_images`."""
    files: FileKind | None = None
    """The files that hold such input."""
    decode: Callable[[BinaryIO, DecodeOptions], object] | None = None
    """Reads one of the `files` as an `input_type`, or raises `ItemError`. With it, `caption` takes those files in."""
    as_images: Callable[[Any], Sequence[Image.Image]] | None = None
    """Shows an input as RGB images: to a model that knows only those, to a server, and in the report."""
    split: Callable[[BinaryIO, DecodeOptions], Iterable[Piece]] | None = None
    """Cuts one of the `files` into pieces, each of which becomes an item with its own rows."""
    text: Callable[[BinaryIO, DecodeOptions], str] | None = None
    """The text that a file or a piece holds, which is `{text}` in a prompt."""
    exif: Callable[[BinaryIO], Image.Exif] | None = None
    """A file's tags, where Pillow cannot read them."""
    on_request: bool = False
    """Whether a folder's listing takes the `files` only for a document model, or for an --include of their ending."""
    twins: frozenset[str] = frozenset()
    """One of the `files` is passed over if it is listed beside a file of its stem with one of these extensions."""


@runtime_checkable
class TorchTensor(Protocol):
    """Stands for `torch.Tensor`, so that a rerun with nothing to do can list its files without importing torch."""

    def is_floating_point(self) -> bool: ...


def _decode_video(file: BinaryIO, options: DecodeOptions) -> Video:
    if isinstance(options.piece, Clip):
        return read_clip(file, options.piece, options.frames, options.useful_side)
    return read_video(file, options.frames, options.useful_side)


def _process_raster(family: Any, rasters: Sequence[Raster]) -> Any:
    if len(rasters) > 1 or not hasattr(family, "process_raster"):
        raise ItemError("only a segmentation model takes a raster, and one at a time")
    return family.process_raster(rasters[0])


def _process_features(family: Any, features: Sequence[ImageFeatures]) -> Any:
    from mmtool.core.registry.tensors import process_features

    return process_features(family, features)


def _process_tensors(family: Any, tensors: Sequence[Any]) -> Any:
    from mmtool.core.registry.tensors import process_tensors

    return process_tensors(family, tensors)


IMAGE = Modality(
    "image",
    Image.Image,
    lambda family, images: family.process_images(images),
    IMAGES,
    lambda file, options: read_picture(file, options.useful_side),
    lambda image: [image],
)
VIDEO = Modality(
    "video",
    Video,
    None,
    VIDEOS,
    _decode_video,
    lambda video: video.frames,
    lambda file, options: clips_of(duration_of(file), options.clip_seconds) if options.clip_seconds else (),
)
BUILT_IN = (
    IMAGE,
    VIDEO,
    Modality("tensor", TorchTensor, _process_tensors),
    Modality("features", ImageFeatures, _process_features),
    Modality("raster", Raster, _process_raster, RASTERS),  # a scene is never decoded whole
    Modality("text", str, lambda family, texts: family.tokenize("".join(texts))),
)
