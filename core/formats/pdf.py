"""PDFs, through PDFium. Each page is an item."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

from mmtool.core.errors import ItemError
from mmtool.core.formats.isolation import isolated
from mmtool.core.media.images import EXACT_SIDE, Picture
from mmtool.core.media.pieces import Page, pages_of
from mmtool.core.registry.modalities import DecodeOptions, Modality
from mmtool.core.storage.kinds import FileKind, extensions

MAX_POINTS = 14_400
"""200 inches, the longest side that the PDF standard allows."""


def _split(file: BinaryIO, _: DecodeOptions) -> Iterable[Page]:
    return pages_of(isolated(_page_count, file))


def _page_count(file: BinaryIO) -> int:
    with _document(file) as document:
        return len(document)


def _rendered(file: BinaryIO, options: DecodeOptions) -> Picture:
    """The shorter side is the one that the model can use, unless the longer would then pass `EXACT_SIDE`."""
    with _page(file, options) as page:
        short, long = sorted(page.get_size())
        if long > MAX_POINTS:
            raise ItemError(f"the page is too large: a side of {long / 72:,.0f} inches is over the limit of 200")
        side = options.useful_side or EXACT_SIDE
        scale = min(side / short, max(side, EXACT_SIDE) / long) * (1 - 1e-6)  # sizes are rounded up
        image = page.render(scale=scale, rev_byteorder=True).to_pil().convert("RGB")
    return Picture(image, *image.size)


def _text_layer(file: BinaryIO, options: DecodeOptions) -> str:
    with _page(file, options) as page:
        return "\n".join(page.get_textpage().get_text_bounded().splitlines()).strip()


@contextmanager
def _document(file: BinaryIO) -> Iterator[Any]:
    import pypdfium2 as pdfium

    try:
        document = pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        problem = "is encrypted; save a copy without its password" if is_locked else "is damaged, or has no pages"
        raise ItemError(f"the PDF {problem}") from error
    with closing(document):
        yield document


@contextmanager
def _page(file: BinaryIO, options: DecodeOptions) -> Iterator[Any]:
    from pypdfium2 import PdfiumError

    with _document(file) as document:
        if options.piece is None and len(document) > 1:
            raise ItemError(f"the PDF has {len(document)} pages; name it as a file, without --redo, for a row each")
        document.init_forms()  # or what was typed into a form is not drawn
        try:
            yield document[options.piece.number - 1 if isinstance(options.piece, Page) else 0]
        except PdfiumError as error:
            raise ItemError("the page is damaged or missing") from error


PDF = Modality(
    "pdf",
    None,
    None,
    FileKind("PDFs", extensions("pdf"), rb"%PDF-", lookalikes=extensions("ai")),
    lambda file, options: isolated(_rendered, file, options),
    split=_split,
    text=lambda file, options: isolated(_text_layer, file, options),
    on_request=True,
)
