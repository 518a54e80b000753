"""Reads the headers of a request's media."""

import math
from typing import Any

from jaxmm.chat.messages import Conversation
from jaxmm.errors import RequestError
from jaxmm.media.clip import FrameList, Sound, Video, clip_file
from jaxmm.media.document import Page, Pdf, Tiff, TiffPage
from jaxmm.media.parts import FILE, IMAGE, VIDEO, ImagePart, MediaPart, has_frames, naming
from jaxmm.media.picture import Picture, SizeOnly

_MAX_PIXELS = 2 * 10**9  # of the images of one request
# Each holds its source until it is discarded.
OPENED = (Picture, Video, FrameList, Sound, Pdf, Page, Tiff, TiffPage)
MAX_PAGES = 1000  # of a PDF or a TIFF in a conversation


def open_media(parts: list[MediaPart]) -> list[MediaPart]:
    """The parts with their headers read: each one's source is one of `OPENED`, or a `SizeOnly`."""
    opened = []
    for part in parts:
        with naming(part):
            opened.append(part._replace(source=_open(part)))
    return opened


def with_pages(conversation: Conversation) -> Conversation:
    """The conversation with its media opened, and each document's pages in its place."""
    opened = open_media(conversation.media)
    documents = [part for part in opened if isinstance(part.source, Pdf | Tiff)]
    if not documents:
        return conversation._replace(media=opened)
    if conversation.raw:
        raise RequestError(
            f"{documents[0].where}: it has {len(documents[0].source)} pages, and a raw prompt has "
            "a place for one image. Send it in a chat, or send each page as an image."
        )
    media: list[MediaPart] = []
    counts = []
    for part in opened:
        pages = _pages(part) if isinstance(part.source, Pdf | Tiff) else [part]
        media += pages
        if part.kind in (IMAGE, FILE):
            counts.append(len(pages))
    turns = []
    for turn in conversation.turns:
        content = []
        for piece in turn["content"]:
            count = counts.pop(0) if piece["type"] in (IMAGE, FILE) else 1
            content += [{"type": IMAGE} if piece["type"] == FILE else piece] * count
        turns.append({**turn, "content": content})
    return conversation._replace(turns=turns, media=media)


def _pages(part: Any) -> list[MediaPart]:
    document: Pdf | Tiff = part.source
    if len(document) > MAX_PAGES:
        raise RequestError(
            f"{part.where}: the {document.noun} has {len(document):,} pages; the limit is "
            f"{MAX_PAGES:,}. jaxmm batch takes longer ones."
        )
    whole = part if part.kind == IMAGE else ImagePart(part.where, None, **part.settings)
    pages: list[MediaPart] = []
    for index in range(len(document)):
        page = whole._replace(where=f"{part.where}, page {index + 1}")
        with naming(page):
            pages.append(page._replace(source=document.page(index)))
    return pages


def pixels_to_decode(opened: list[MediaPart]) -> int:
    """The pixels of a request's images in all. It refuses a request with too many."""
    images = []
    for part in opened:
        if isinstance(part.source, Tiff):
            images += [page.source for page in _pages(part)]
        elif part.kind == IMAGE:
            images.append(part.source)
        elif isinstance(part.source, FrameList):
            images += part.source.pictures
    pixels = sum(math.prod(image.size) for image in images)
    if pixels > _MAX_PIXELS:
        raise RequestError(f"The images are over the limit of {_MAX_PIXELS:,} pixels in all.")
    return pixels


def _open(part: MediaPart) -> Any:
    source = part.source
    if isinstance(source, OPENED) or (part.kind == IMAGE and isinstance(source, SizeOnly)):
        return source
    if part.kind == IMAGE:
        return _open_image(source)
    if part.kind == FILE:
        return Pdf(source)
    if has_frames(part):
        return FrameList(source)
    file = clip_file(source, part.kind)
    return Video(file) if part.kind == VIDEO else Sound(file)


def _open_image(source: Any) -> Picture | Tiff:
    picture = Picture(source)
    if picture.paged_file and len(tiff := Tiff(picture.paged_file)) > 1:  # or the rest are previews
        return tiff
    return picture
