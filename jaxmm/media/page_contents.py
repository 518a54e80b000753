"""Finds damage in the streams that say what is on a PDF's page, which PDFium does not give out."""

import re
from contextlib import suppress
from typing import Any

from jaxmm.media.page_faults import fails_to_inflate

_DRAWN_OBJECT = re.compile(rb"(/[^\s/\x80-\xff]{1,127})\s+Do\b")


def has_damaged_contents(reader: Any, page_number: int) -> bool:
    """`reader` is pypdf's, and `page_number` is that of the page's object.

    A page that pypdf cannot parse at all is left to PDFium.
    """
    with suppress(Exception):  # damaged files make it raise nearly anything
        page = reader.get_object(page_number)
        if "/Contents" not in page:
            return False
        contents = page["/Contents"]
        references = contents if isinstance(contents, list) else [page.raw_get("/Contents")]
        streams = [_read_once(reader, reference) for reference in references]
        return _is_damaged(reader, streams, page.get_inherited("/Resources", {}), set())
    return False


def _is_damaged(reader: Any, streams: list[Any], resources: Any, seen: set[int]) -> bool:
    """Whether any of these streams, or of the forms and images that they draw, is lost."""
    if any(stream is None or _is_unreadable(stream) for stream in streams):
        return True
    objects = resources.get_object().get("/XObject") if resources else None
    if not objects:
        return False
    objects = objects.get_object()
    operators = b"\n".join(stream.get_data() for stream in streams)
    for name in {name.decode() for name in _DRAWN_OBJECT.findall(operators)} & objects.keys():
        reference = objects.raw_get(name)
        if reference.idnum in seen:
            continue
        seen.add(reference.idnum)
        drawn = _read_once(reader, reference)
        if drawn is None:
            return True
        is_form = drawn.get("/Subtype") == "/Form"
        if is_form and _is_damaged(reader, [drawn], drawn.get("/Resources", resources), seen):
            return True
    return False


def _read_once(reader: Any, reference: Any) -> Any:
    """None if the file has no such object. pypdf would otherwise keep every scan in memory."""
    stream = reference.get_object()
    reader.resolved_objects.pop((reference.generation, reference.idnum), None)
    return stream


def _is_unreadable(stream: Any) -> bool:
    # pypdf would mend the damage, and has no public name for a stream's stored bytes.
    is_deflated = stream.get("/Filter") in ("/FlateDecode", ["/FlateDecode"])
    return is_deflated and fails_to_inflate(stream._data)
