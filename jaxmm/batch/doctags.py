"""Turns a page's DocTags into Markdown with docling-core, and keeps the text that it would drop."""

import html
import re

from docling_core.types.doc import ContentLayer, DoclingDocument, DocumentToken
from docling_core.types.doc.document import DocTagsDocument

_TAGS = frozenset(DocumentToken.get_special_tokens())
_NUMBERED_TAG = re.compile(r"</?(loc|key|value|link|section_header_level)_\d+>")
_TAG_OR_SIGN = re.compile(r"<[^<>]*>|<")
_TAG = re.compile(r"<[^<>]*>")
_NOT_A_TAG = "\ufdd0"  # stands for a page's own <, as docling-core drops all that looks like a tag
_LAYERS = {ContentLayer.BODY, ContentLayer.FURNITURE}  # the second has headers and footers


def to_markdown(answer: str) -> str:
    doctags = _closed(_TAG_OR_SIGN.sub(_tag_or_text, answer))
    try:
        markdown = _converted(doctags)
    except Exception:  # a model's tags can be wrong in any way. Its text is kept below.
        markdown = ""
    return "\n\n".join(filter(None, [markdown, *_left_out(doctags, markdown)]))


def _tag_or_text(found: re.Match[str]) -> str:
    is_tag = found[0] in _TAGS or _NUMBERED_TAG.fullmatch(found[0])
    return found[0] if is_tag else _NOT_A_TAG + found[0][1:]


def _closed(doctags: str) -> str:
    """An answer that was stopped ends inside an element, which docling-core would empty."""
    closers: list[str] = []
    for tag in _TAG.findall(doctags):
        if tag in closers:
            del closers[closers.index(tag) :]
        elif (closer := f"</{tag[1:]}") in _TAGS:
            closers.append(closer)
    return doctags + "".join(reversed(closers))


def _converted(doctags: str) -> str:
    pages = DocTagsDocument.from_doctags_and_image_pairs([doctags], None)
    document = DoclingDocument.load_from_doctags(pages)
    cells = [cell for table in document.tables for cell in table.data.table_cells]
    for text in document.texts:
        text.text = text.text.replace(_NOT_A_TAG, "<")
    for cell in cells:
        cell.text = cell.text.replace(_NOT_A_TAG, "<")
    markdown = document.export_to_markdown(included_content_layers=_LAYERS)
    return markdown.replace(_NOT_A_TAG, "&lt;")


def _left_out(doctags: str, markdown: str) -> list[str]:
    """The text that is not in the Markdown, such as a form's fields or text outside any element."""
    written = _letters(html.unescape(markdown))
    texts = (text.replace(_NOT_A_TAG, "<").strip() for text in _TAG.split(doctags))
    return [
        html.escape(text, quote=False)
        for text in texts
        if _letters(html.unescape(text)) not in written
    ]


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))
