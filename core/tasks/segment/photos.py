"""Reading a photo for `segment`: whole, and as a viewer shows it."""

from PIL import Image

from mmtool.core.errors import ItemError, describe
from mmtool.core.media.images import read_picture
from mmtool.core.sources.items import Item
from mmtool.core.storage.content import open_content


def read_photo(item: Item) -> Image.Image:
    try:
        with open_content(item.parts[0]) as file:
            return read_picture(file).image
    except OSError as error:
        raise ItemError(f"cannot read the file: {describe(error)}") from error
