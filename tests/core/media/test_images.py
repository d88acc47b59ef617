import io
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image, ImageCms, ImageDraw, ImageOps, PngImagePlugin

from mmtool.core import ItemError
from mmtool.core.media.images import header_size, read_picture
from tests.helpers import SAMPLES, SHARED, needs_shared

ORDINARY = SHARED / "data/ordinary"


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def picture_of(data, **options):
    return read_picture(io.BytesIO(data), **options)


def pixels(source):
    data = source if isinstance(source, bytes) else (ORDINARY / source).read_bytes()
    return np.asarray(picture_of(data).image, dtype=float)


@needs_shared
def test_every_ordinary_file_gives_rgb_at_its_upright_size():
    pictures = {p.name: picture_of(p.read_bytes()) for p in ORDINARY.iterdir() if p.suffix not in (".md", ".txt")}
    assert len(pictures) == 31
    assert all(p.image.mode == "RGB" and p.image.size == (p.width, p.height) for p in pictures.values())
    assert pictures["phone_p3_rotated.heic"].image.size == (3024, 4032)
    assert pictures["rotated.avif"].image.size == (640, 427)


@needs_shared
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientations_are_applied(orientation):
    name = f"exif_{orientation}.jpg"
    assert np.array_equal(pixels(name), ImageOps.exif_transpose(Image.open(ORDINARY / name)))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_orientation_is_applied_once_in_every_format(kind):
    upright = Image.open(SAMPLES / "chelsea.png").resize((40, 24))
    exif = Image.Exif()
    exif[274] = 6
    data = encoded(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, lossless=True, icc_profile=None)
    picture = picture_of(data)
    assert (picture.width, picture.height) == (40, 24)
    assert picture.image.tobytes() == upright.tobytes()


@needs_shared
@pytest.mark.parametrize("name", ["adobe_rgb.jpg", "progressive_big_icc.jpg", "phone_p3_rotated.heic"])
def test_colour_profiles_become_srgb(name):
    image = ImageOps.exif_transpose(Image.open(ORDINARY / name))
    expected = ImageCms.profileToProfile(image, io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB"))
    assert np.abs(pixels(name) - np.asarray(expected)).max() <= 1
    assert np.abs(pixels(name) - np.asarray(image)).max() > 1


@pytest.mark.parametrize("profile", [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"broken"])
def test_an_srgb_or_broken_profile_leaves_the_pixels_alone(profile):
    image = Image.open(SAMPLES / "coffee.png")
    assert (pixels(encoded(image, icc_profile=profile)) == np.asarray(image)).all()


@needs_shared
@pytest.mark.parametrize("name", ["grey16.png", "grey16_narrow.tif", "float32.tiff"])
def test_deep_images_are_stretched(name):
    raw = np.asarray(Image.open(ORDINARY / name), dtype=float)
    assert np.abs(pixels(name)[..., 0] - (raw - raw.min()) / np.ptp(raw) * 255).max() <= 0.51


def test_nan_does_not_blank_a_float_image():
    image = Image.fromarray(np.array([[np.nan, 1, 2, 3]], np.float32))
    assert pixels(encoded(image, "TIFF"))[0, :, 0].tolist() == [0, 0, 128, 255]


@needs_shared
@pytest.mark.parametrize("name", ["rgba.png", "palette_trns.png", "grey_alpha.png"])
def test_transparency_goes_on_white(name):
    image = Image.open(ORDINARY / name).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert np.abs(pixels(name) - np.asarray(expected)).max() <= 1


@needs_shared
def test_the_shared_white_text_stays_legible():
    assert np.ptp(pixels("rgba_text.png")) > 200


@pytest.mark.parametrize("inks", [["white"], ["black"], ["white", "black"]])
def test_text_on_a_clear_ground_stays_legible(inks):
    image = Image.new("RGBA", (200, 100))
    for line, ink in enumerate(inks):
        ImageDraw.Draw(image).text((5, 50 * line), "Hello", ink, font_size=40)
    shown = pixels(encoded(image))
    assert all(np.ptp(shown[50 * line : 50 * line + 50]) > 120 for line in range(len(inks)))


def test_only_a_large_jpeg_is_reduced():
    large = picture_of(encoded(Image.new("RGB", (4032, 3024)), "JPEG"), useful_side=512)
    assert (large.image.size, large.width, large.height) == ((1008, 756), 4032, 3024)
    assert picture_of(encoded(Image.new("RGB", (2048, 2048)), "JPEG"), useful_side=512).image.size == (2048, 2048)


def test_a_200_megapixel_photo_is_within_the_limit():
    assert picture_of(encoded(Image.new("L", (16320, 12240)), "JPEG"), useful_side=512).width == 16320


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [18_000, 100_000])
def test_an_oversized_image_is_refused_from_its_header(side):
    data = bytearray(encoded(Image.new("RGB", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ItemError, match="300,000,000 pixels"):
        picture_of(bytes(data))


def test_orientation_is_applied_though_another_tag_is_damaged():
    entries = [(274, 3, 1, 6), (282, 2, 2, 0x41), (34665, 4, 1, 9999)]  # a resolution as text, and a pointer to nowhere
    exif = b"Exif\0\0II*\0\x08\0\0\0\x03\0" + b"".join(struct.pack("<HHII", *entry) for entry in entries) + bytes(4)
    assert picture_of(encoded(Image.new("RGB", (40, 24)), "JPEG", exif=exif)).image.size == (24, 40)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel(options):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)).save("a.jpg", **options)
    whole = Path("a.jpg").read_bytes()
    for cut in 1, 2:
        assert read_picture(io.BytesIO(whole[:-cut])).image.tobytes() == Image.open("a.jpg").tobytes()
    at_markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xda\xd0-\xd7]", whole)]
    for end in [*at_markers, len(whole) // 2, len(whole) - 20]:
        with pytest.raises(ItemError, match="image"):
            read_picture(io.BytesIO(whole[:end]))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_have_a_trailer_or_padding_but_no_zeros_in_place_of_pixels(options):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (96, 256, 3), np.uint8))
    noise.save("a.jpg", **options)
    whole, pixels = Path("a.jpg").read_bytes(), Image.open("a.jpg").tobytes()
    trailer = b"\0\0\x01\x02\x0e\0\0\0Panorama_Video" + np.random.default_rng(1).bytes(200_000) + b"SEFT"
    for ending in trailer, bytes(1000) + b"\xff\xd9", b"\xff\xd9" + bytes(1000) + trailer:
        assert read_picture(io.BytesIO(whole[:-2] + ending)).image.tobytes() == pixels
    third = len(whole) // 3
    for damaged in whole[:third] + bytes(third) + whole[2 * third :], whole[:third] + trailer:
        with pytest.raises(ItemError):
            read_picture(io.BytesIO(damaged))


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_rows": 1}, {"progressive": True}])
def test_one_lost_sector_is_found_wherever_it_lies(options):
    whole = encoded(
        Image.fromarray(np.random.default_rng(0).integers(0, 255, (256, 256, 3), np.uint8)), "JPEG", **options
    )
    for start in range(1024, len(whole) - 600, 97):
        with pytest.raises(ItemError):
            read_picture(io.BytesIO(whole[:start] + bytes(512) + whole[start + 512 :]))


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}])
def test_gradients_and_stripes_are_no_holes(options):
    ramp = np.tile(np.arange(2048) % 256, (1024, 1)).astype(np.uint8)
    for pixels in ramp, ramp.T, 255 - ramp.T, ramp % 2 * 255, ramp % 8, ramp.T % 8 // 3:
        assert read_picture(io.BytesIO(encoded(Image.fromarray(pixels).convert("RGB"), "JPEG", **options)))


def test_a_flat_jpeg_may_be_coded_as_zeros():
    Image.new("L", (2000, 2000), 128).save("a.jpg", optimize=True)
    assert bytes(1000) in Path("a.jpg").read_bytes()
    assert read_picture(io.BytesIO(Path("a.jpg").read_bytes())).image.getextrema() == ((128, 128),) * 3


def test_a_png_may_have_a_large_profile_and_large_notes():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert picture_of(encoded(Image.new("RGB", (8, 6)), "PNG", icc_profile=bytes(2_000_000), pnginfo=notes)).width == 8


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("options", [{}, {"photometric": "RGB"}, {"interleave": "band", "compress": "deflate"}])
@pytest.mark.parametrize(
    ("dtype", "white"),
    [("uint16", 65535), ("uint16", 4080), ("int16", 10200), ("float32", 1), ("float32", 255), ("float64", 1)],
)
def test_a_deep_colour_tiff_looks_like_its_8_bit_twin(dtype, white, options):
    twin = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    twin[0] = 255
    with rasterio.open("a.tif", "w", "GTiff", 30, 20, 3, dtype=dtype, **options) as file:
        file.write((twin.transpose(2, 0, 1) * (white / 255)).astype(dtype))
    with open("a.tif", "rb") as file:
        assert header_size(file) == (30, 20)
        assert np.array_equal(read_picture(file).image, twin)
