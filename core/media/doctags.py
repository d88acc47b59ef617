"""DocTags, in which Docling's models write a page's text and structure."""

import re
from importlib.util import find_spec

from mmtool.core.errors import missing_extra, require

_OPENING = re.compile(r"<(\w+)>(?=<loc_|<list_item>)")
"""An element begins with its place on the page, and a list with its first entry."""


def is_doctags(text: str) -> bool:
    return text.startswith("<doctag>") or bool(_OPENING.match(text))


def without_doctags(text: str) -> str:
    """The words alone."""
    return re.sub(r"(</?\w+>\s*)+", " ", text) if is_doctags(text) else text


def as_markdown(text: str) -> str:
    """Any other text is taken to be Markdown already."""
    if not is_doctags(text):
        return text
    require(find_spec("docling_core"), missing_extra("Turning DocTags into Markdown", "docling"))
    from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

    tags = DocTagsDocument.from_doctags_and_image_pairs([_closed(text)], [None])
    return str(DoclingDocument.load_from_doctags(tags).export_to_markdown())


def _closed(text: str) -> str:
    """Close the elements in which the page was cut, since docling-core would drop them."""
    text = re.sub(r"<[\w/]*$", "", text)
    openings = (tag for tag in _OPENING.finditer(text) if not tag[1].startswith("loc_"))
    unclosed = [tag[1] for tag in openings if f"</{tag[1]}>" not in text[tag.end() :]]
    return text + "".join(f"{'<nl>' * (name == 'otsl')}</{name}>" for name in reversed(unclosed))
