"""Reads the headers of a request's media, and puts a document's pages in its place."""

from jaxmm.chat.messages import Conversation
from jaxmm.errors import RequestError
from jaxmm.media.decoders import Decoders
from jaxmm.media.document import Document
from jaxmm.media.kinds import KINDS
from jaxmm.media.parts import IMAGE, MediaPart, OpenedPart, naming

_MAX_PIXELS = 2 * 10**9  # of the images of one request
MAX_PAGES = 1000  # of a PDF or a TIFF in a conversation


def open_part(part: MediaPart, decoders: Decoders) -> OpenedPart:
    """Its URLs have been fetched. The same `decoders` later decode it."""
    with naming(part):
        return OpenedPart(part, KINDS[part.kind].open(part, decoders))


def has_pages(opened: OpenedPart) -> bool:
    """Whether it is a document. For an image, only the header tells."""
    return isinstance(opened.media, Document)


def pixels_to_decode(opened: list[OpenedPart]) -> int:
    """The pixels of a request's images in all. It refuses a request with too many."""
    pixels = sum(page.media.pixels for each in opened for page in _pages(each))
    if pixels > _MAX_PIXELS:
        raise RequestError(f"The images are over the limit of {_MAX_PIXELS:,} pixels in all.")
    return pixels


def with_pages(conversation: Conversation[OpenedPart]) -> Conversation[OpenedPart]:
    documents = list(filter(has_pages, conversation.media))
    if not documents:
        return conversation
    if conversation.raw:
        part, document = documents[0]
        raise RequestError(
            f"{part.where}: it has {len(document)} pages, and a raw prompt has a place for one "
            "image. Send it in a chat, or send each page as an image."
        )
    waiting = iter(conversation.media)
    media = []
    turns = []
    for turn in conversation.turns:
        content = []
        for piece in turn["content"]:
            if piece["type"] == "text":
                content.append(piece)
            else:
                pages = _pages(next(waiting))
                media += pages
                content += [{"type": page.part.kind} for page in pages]
        turns.append({**turn, "content": content})
    return conversation._replace(turns=turns, media=media)


def _pages(opened: OpenedPart) -> list[OpenedPart]:
    """A document's pages, as images. Anything else stays as it is."""
    part, document = opened
    if not has_pages(opened):
        return [opened]
    if len(document) > MAX_PAGES:
        raise RequestError(
            f"{part.where}: the {document.noun} has {len(document):,} pages; the limit is "
            f"{MAX_PAGES:,}. jaxmm batch takes longer ones."
        )
    pages = []
    for index in range(len(document)):
        page = part._replace(where=f"{part.where}, page {index + 1}", kind=IMAGE)
        with naming(page):
            pages.append(OpenedPart(page, document.page(index)))
    return pages
