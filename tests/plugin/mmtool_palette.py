"""An outside modality, written against the public API alone: a `.palette` file lists colours, one to a line."""

from dataclasses import dataclass

from PIL import Image

from mmtool.core import FileKind, ItemError, Modality


@dataclass
class Palette:
    colours: list[str]


def decode(file, options):
    title, *colours = file.read().decode().split()
    if title != "PALETTE" or not colours:
        raise ItemError("the palette has no colours")
    return Palette(colours[: options.frames])


PALETTE = Modality(
    "palette",
    Palette,
    processor=None,
    files=FileKind("palettes", frozenset([".palette"]), signature=rb"PALETTE\s"),
    decode=decode,
    as_images=lambda palette: [Image.new("RGB", (4, 4), colour) for colour in palette.colours],
)
