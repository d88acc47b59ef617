"""DocTags, in which Docling's models write a page's text and structure."""

import re
from importlib.util import find_spec

from mmtool.core.errors import missing_extra, require

_OPENING = re.compile(r"<(\w+)>(?=<loc_|<list_item>)")
"""An element begins with its place on the page, and a list with its first entry."""
_BULLET = re.compile(r"(<list_item>(?:<loc_\d+>)*)[\u00b7\u2022\u25a0\u25aa\u25cf-] ")
"""The model reads a list's printed bullets too, and Markdown adds its own."""
_NUMBER = re.compile(r"(\d+)[.)] ")
_RUNNING = re.compile(r"<(page_header|page_footer)>(<loc_\d+><loc_(\d+)><loc_\d+><loc_(\d+)>.*?)</\1>", re.DOTALL)
_TOP_MARGIN, _BOTTOM_MARGIN = 75, 425
"""A page is 500 high."""
_LESS_THAN = "\ue000"
"""Stands for a "<" in the page's own text. docling-core would drop all from there to the next ">"."""


def is_doctags(text: str) -> bool:
    return text.startswith("<doctag>") or bool(_OPENING.match(text))


def without_doctags(text: str) -> str:
    """The words alone."""
    if not is_doctags(text):
        return text
    return re.sub(r"(</?\w+>\s*)+", lambda tags: "\n" if re.search("\n|<nl>", tags[0]) else " ", text).strip()


def has_unread_table(text: str) -> bool:
    """Through a server, nothing keeps the model from closing a table before its first cell."""
    return bool(re.search(r"<otsl>(<loc_\d+>)*</otsl>", text))


def as_markdown(text: str) -> str:
    """Any other text is taken to be Markdown already."""
    if not is_doctags(text):
        return text
    require(find_spec("docling_core"), missing_extra("Turning DocTags into Markdown", "docling"))
    from docling_core.types.doc.document import DoclingDocument, DocTagsDocument, ListItem
    from docling_core.types.doc.tokens import DocumentToken

    known = {*DocumentToken.get_special_tokens(), "<page_break>"}

    def shielded(match: re.Match[str]) -> str:
        is_tag = match[0].replace("/", "") in known or re.fullmatch(r"</?\w*_[^<> ]*>", match[0])
        return match[0] if is_tag else _LESS_THAN + match[0][1:]

    text = re.sub(r"<[^<>]*>?", shielded, _RUNNING.sub(_as_body, _closed(_BULLET.sub(r"\1", text))))
    document = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([text], [None]))
    for part in (*document.texts, *(cell for table in document.tables for cell in table.data.table_cells)):
        part.text = part.text.replace(_LESS_THAN, "<")
    for entry in document.texts:
        if isinstance(entry, ListItem) and (number := _NUMBER.match(entry.text)):
            entry.marker, entry.text = f"{number[1]}.", entry.text[number.end() :]
    return str(document.export_to_markdown())


def _as_body(element: re.Match[str]) -> str:
    """Headers and footers are left out. But the model gives those tags to all text that lies sideways too."""
    is_in_margin = int(element[4]) <= _TOP_MARGIN or int(element[3]) >= _BOTTOM_MARGIN
    return element[0] if is_in_margin else f"<text>{element[2]}</text>"


def _closed(text: str) -> str:
    """Close the elements in which the page was cut, since docling-core would drop them."""
    text = re.sub(r"<[\w/]*$", "", text)
    openings = (tag for tag in _OPENING.finditer(text) if not tag[1].startswith("loc_"))
    unclosed = [tag[1] for tag in openings if f"</{tag[1]}>" not in text[tag.end() :]]
    return text + "".join(f"{'<nl>' * (name == 'otsl')}</{name}>" for name in reversed(unclosed))
