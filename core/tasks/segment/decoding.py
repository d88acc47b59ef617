"""Decoding a scene without a model. The crash guard does that in a new process, so nothing here imports torch."""

from mmtool.core.rasters.scene import read_through
from mmtool.core.sources.items import Item


def read_whole(item: Item) -> None:
    read_through(part.path for part in item.parts)
