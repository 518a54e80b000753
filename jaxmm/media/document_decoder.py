"""What runs in a document decoder's process to read a PDF. tiff_decoder.py shares its processes."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from PIL import Image

from jaxmm.errors import RequestError
from jaxmm.media.image_decoder import MAX_PIXELS
from jaxmm.media.page_contents import has_damaged_contents
from jaxmm.media.page_faults import check_page
from jaxmm.media.shared_file import ParentsFile
from jaxmm.media.strips import Strips, strips_of

MAX_PAGES = 100_000
READ_BYTES = 2**16
_PAGES_PER_OPENING = 50  # PDFium keeps all that it has parsed, images too, until the file is closed
_MOST_POINTS_A_UNIT = 75_000  # as in Acrobat


class PageHeader(NamedTuple):
    """Its size is upright. A page that cannot be found has a size of 0."""

    width: float
    height: float
    points_a_unit: float = 1
    object_number: int | None = None  # None if only PDFium can make sense of the file


@dataclass
class PdfState:
    """Opening a PDF takes time that grows with its pages, so the last one stays open."""

    pdfium: Any = None
    pypdf: Any = None  # for the little that PDFium does not tell
    missing_package: str | None = None
    key: str = ""
    pdf: Any = None
    reader: Any = None  # pypdf's, of the same file
    uses: int = 0


def set_up() -> PdfState:
    Image.init()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    try:
        import_module("simplejpeg")
        logging.getLogger("pypdf").setLevel(logging.CRITICAL)
        return PdfState(import_module("pypdfium2"), import_module("pypdf"))
    except ModuleNotFoundError as error:
        return PdfState(missing_package=error.name)


def read_page_headers(state: PdfState, length: int, key: str) -> list[PageHeader]:
    with _opened(state, length, key) as pdf:
        check_count(len(pdf))
        if pdf.get_formtype() == state.pdfium.raw.FORMTYPE_XFA_FULL:
            raise RequestError(
                "the PDF is a dynamic XFA form, whose pages only Adobe's readers can draw. Print "
                "it to a PDF from one of them"
            )
        sizes = [_size_of(state, pdf, index) for index in range(len(pdf))]
    with suppress(Exception):  # damaged files make pypdf raise nearly anything
        return [
            PageHeader(*size, _points_a_unit(page), page.indirect_reference.idnum)
            for size, page in zip(sizes, _reader(state, length).pages, strict=True)
        ]
    return [PageHeader(*size) for size in sizes]


def render_page(
    state: PdfState, length: int, key: str, index: int, object_number: int | None, scale: float
) -> Strips:
    """`scale` is in pixels a unit."""
    with _opened(state, length, key) as pdf:
        page = pdf[index]
        try:
            check_page(state.pdfium, page)
            if object_number and has_damaged_contents(state.reader, object_number):
                raise RequestError("the page's contents are damaged, so it cannot be drawn")
            image = page.render(scale, rev_byteorder=True).to_pil().convert("RGB")
        finally:
            page.close()
    return strips_of(image)


def check_count(pages: int) -> None:
    if pages > MAX_PAGES:
        raise RequestError(f"it has {pages:,} pages; the limit is {MAX_PAGES:,}")


def _size_of(state: PdfState, pdf: Any, index: int) -> tuple[float, float]:
    try:
        return pdf.get_page_size(index)
    except state.pdfium.PdfiumError:
        return 0, 0


def _points_a_unit(page: Any) -> float:
    """PDFium ignores it."""
    unit = float(page.user_unit)
    return unit if 0 < unit <= _MOST_POINTS_A_UNIT else 1


def _reader(state: PdfState, length: int) -> Any:
    """None for a file that only PDFium can make sense of."""
    with suppress(Exception):
        return state.pypdf.PdfReader(io.BufferedReader(ParentsFile(length), READ_BYTES))
    return None


@contextmanager
def _opened(state: PdfState, length: int, key: str) -> Iterator[Any]:
    """`key` names the file. Whatever PDFium raises becomes the request's error."""
    pdfium = state.pdfium
    if state.missing_package:
        raise RequestError(
            f"a PDF needs the package {state.missing_package}, which is not installed"
        )
    try:
        if state.key != key or state.uses == _PAGES_PER_OPENING:
            state.key = ""
            if state.pdf is not None:
                state.pdf.close()
            state.pdf = pdfium.PdfDocument(io.BufferedReader(ParentsFile(length), READ_BYTES))
            state.pdf.init_forms()  # or the values in a form's fields would not be drawn
            state.reader = _reader(state, length)
            state.key = key
            state.uses = 0
        state.uses += 1
        yield state.pdf
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise RequestError("the PDF is locked with a password") from None
        if not state.key:
            raise RequestError("the file is not a PDF, or is damaged or cut short") from None
        raise RequestError(f"the PDF is damaged ({error})") from None
