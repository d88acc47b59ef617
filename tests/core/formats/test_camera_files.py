"""Raw files and JPEG XL. The raw files are DNGs of a scene that is red on its left and blue on its right."""

import io
from datetime import datetime
from pathlib import Path

import numpy as np
import pillow_jxl  # noqa: F401
import pytest
import tifffile
from PIL import Image, ImageOps
from PIL.ExifTags import IFD, Base

from mmtool.core import ItemError
from mmtool.core.formats.jpeg_xl import JPEG_XL
from mmtool.core.formats.raw import RAW
from mmtool.core.media.exif import exif_values
from mmtool.core.registry.modalities import DecodeOptions
from tests.helpers import captions, cli, paint, rows

TAKEN = "2021:02:03 04:05:06"


def scene(width=96, height=64):
    image = Image.new("RGB", (width, height), "red")
    image.paste("blue", (width // 2, 0, width, height))
    return image


def dng(path, preview_side=24, orientation=1):
    """Its preview has the scene's colours swapped for green and white, to tell the two apart."""
    Path(path).parent.mkdir(exist_ok=True)
    preview = np.zeros((preview_side * 2 // 3, preview_side, 3), np.uint8) + np.uint8([0, 255, 0])
    preview[:, preview_side // 2 :] = 255
    mosaic, light = np.zeros((64, 96), np.uint16), np.asarray(scene(), np.uint16) * 200
    mosaic[::2, ::2], mosaic[1::2, 1::2] = light[::2, ::2, 0], light[1::2, 1::2, 2]
    tags = [(50706, "B", 4, (1, 4, 0, 0)), (271, "s", 0, "Maker"), (272, "s", 0, "One"), (274, "H", 1, orientation)]
    tags += [(36867, "s", 0, TAKEN), (50728, "2I", 3, (1, 1) * 3)]
    pattern = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    with tifffile.TiffWriter(path) as file:
        file.write(preview, subfiletype=1, subifds=1, extratags=tags, metadata=None)
        file.write(mosaic, subfiletype=0, photometric="cfa", extratags=pattern, metadata=None)
    return path


def corners(image):
    """Which channels are lit near the top left, and near the bottom right."""
    return [tuple(value > 128 for value in image.getpixel(at)) for at in ((6, 6), (image.width - 6, image.height - 6))]


def turned(image, orientation):
    image.getexif()[Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
@pytest.mark.parametrize("preview_side", [24, 96])
def test_a_raw_file_is_its_full_preview_or_is_developed_and_is_upright(preview_side, orientation):
    with open(dng("a.dng", preview_side, orientation), "rb") as file:
        picture = RAW.decode(file, DecodeOptions())
    wanted = turned(scene() if preview_side == 24 else Image.fromarray(tifffile.imread("a.dng")), orientation)
    assert (picture.width, picture.height, corners(picture.image)) == (*wanted.size, corners(wanted))


def test_a_dng_that_ends_before_its_compressed_tiles_is_not_developed_as_black():
    with tifffile.TiffFile(dng("a.dng"), mode="r+") as file:
        mosaic = file.pages.first.pages[0]
        mosaic.tags["Compression"].overwrite(7)
    Path("a.dng").write_bytes(Path("a.dng").read_bytes()[: mosaic.dataoffsets[0] + 100])
    with open("a.dng", "rb") as file, pytest.raises(ItemError, match="cut short"):
        RAW.decode(file, DecodeOptions())


@pytest.mark.parametrize("is_named", [False, True])
def test_a_raw_file_with_a_twin_is_passed_over_and_counted(swatch, is_named):
    dng("card/a.DNG"), paint("card/a.JPG", 1), paint("card/b.heic", 2), dng("card/b.nef"), dng("card/c.dng", 96)
    sources = sorted(Path("card").iterdir()) if is_named else ["card"]
    assert "2 raw with a twin" in swatch.caption(*sources, "--exif", "--min-size", 5).stderr
    assert captions() == {"card/a.JPG": "#000001", "card/b.heic": "#000002", "card/c.dng": "#00ff00"}
    assert [(row["camera"], row["taken"]) for row in rows() if row["camera"]] == [
        ("Maker One", datetime(2021, 2, 3, 4, 5, 6))
    ]
    swatch.caption("card", "--exclude", "*.jpg", "--min-size", 50)  # its thumbnail is smaller than that
    assert "card/a.DNG" in captions()
    cli("export", "captions.parquet", "--folder", "set", "--where", "path LIKE '%c.dng'", "--keep-metadata")
    assert (Image.open("set/c.jpg").size, Image.open("set/c.jpg").getexif()[Base.Model]) == ((96, 64), "One")


def tags(**named):
    (exif := Image.Exif()).update({Base[name]: value for name, value in named.items()})
    return exif.tobytes()[len(b"Exif\0\0") :]


@pytest.mark.parametrize(
    "data",
    [
        b"MMOR" + tags(Model="One", DateTimeOriginal=TAKEN)[4:],
        b"FUJIFILMCCD-RAW \xff\xd8Exif\0\0" + tags(Model="One", DateTimeOriginal=TAKEN),
        b"\0\0\0\x18ftypcrx CMT1" + tags(Model="One") + b"CMT2" + tags(DateTimeOriginal=TAKEN),
    ],
    ids=["orf", "raf", "cr3"],
)
def test_tags_are_found_in_each_kind_of_container(data):
    values = exif_values(io.BytesIO(data), RAW.exif)
    assert (values["camera"], values["taken"].year) == ("One", 2021)


@pytest.mark.parametrize("is_from_jpeg", [False, True])
def test_jpeg_xl_is_turned_as_djxl_turns_it_and_has_its_tags(is_from_jpeg):
    """The codestream's orientation counts. This encoder sets that only for a JPEG that it recompresses."""
    exif = Image.Exif()
    exif[Base.Orientation], exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = 6, TAKEN
    scene().save(source := "a.jpg" if is_from_jpeg else "a.png", exif=exif)
    Image.open(source).save("a.jxl", exif=exif.tobytes(), lossless_jpeg=is_from_jpeg)
    with open("a.jxl", "rb") as file:
        image = JPEG_XL.decode(file, DecodeOptions()).image
        assert exif_values(file, JPEG_XL.exif)["taken"].year == 2021
    wanted = turned(scene(), 6 if is_from_jpeg else 1)
    assert (image.size, corners(image)) == (wanted.size, corners(wanted))


def test_a_damaged_file_and_a_missing_library_are_named(swatch, monkeypatch):
    dng("card/a.dng", 96), Image.new("RGB", (8, 8), "#010203").save("card/b.jxl", lossless=True)
    Path("card/c.cr3").write_bytes(b"junk" * 99), Path("card/d.jxl").write_bytes(b"\xff\x0a junk")
    swatch.caption("card", status=3)
    assert captions() == {"card/a.dng": "#00ff00", "card/b.jxl": "#010203", "card/c.cr3": None, "card/d.jxl": None}
    for module in "raw", "jpeg_xl":
        monkeypatch.setattr(f"mmtool.core.formats.{module}.find_spec", lambda _: None)
    said = swatch.caption("card", "-o", "other.parquet", status=3).stderr
    assert ("'.[raw]'" in said, "'.[jxl]'" in said) == (True, True)
