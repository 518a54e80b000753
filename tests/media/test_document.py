"""PDFs: their pages' sizes and pixels, and their place in a conversation."""

import base64

import numpy as np
import pytest

from jaxmm import RequestError
from jaxmm.media import document_decoder
from jaxmm.media.document import Pdf
from tests.documents import pdf_of
from tests.intake.test_clips import builder_of, content_of, showing
from tests.isolation import faults
from tests.support import DATA, DECODERS, SHARED, build, measure, needs_shared

TWO = pdf_of(["One", "Two"])
TEXT = {"type": "text", "text": "and"}


@pytest.fixture(scope="module")
def qwen():
    return builder_of(DATA / "tiny-qwen3-vl")


def file(source, **settings):
    return {"type": "file", "file": source, **settings}


def test_a_page_is_upright_and_as_large_as_asked():
    plain, turned = (
        Pdf(pdf_of(["L"], (72, 144), rotation), DECODERS).page(0) for rotation in (0, 90)
    )
    assert (plain.size, turned.size) == ((200, 400), (400, 200))
    assert (plain.at_dpi(300).size, plain.decode((50, 80)).size) == ((300, 600), (50, 99))
    ink = np.asarray(plain.decode().convert("L")) < 128
    overlap = np.rot90(ink, -1) & (np.asarray(turned.decode().convert("L")) < 128)
    assert overlap.sum() > 0.8 * ink.sum() > 0


@needs_shared
def test_a_forms_values_are_drawn():
    import pypdfium2

    path = SHARED / "media/pdf/libreoffice-form.pdf"
    bare = pypdfium2.PdfDocument(path)[0].render(1, may_draw_forms=False).to_pil()
    assert np.asarray(Pdf(path, DECODERS).page(0).at_dpi(72)).sum() < np.asarray(bare).sum()


def test_a_file_part_becomes_its_pages_in_place(qwen):
    prompt = build(qwen, showing(TEXT, file(TWO), TEXT))
    pdf = Pdf(TWO, DECODERS)
    pages = [pdf.page(index) for index in range(2)]
    images = [{"type": "image", "image": p.decode(qwen.image_sizer.usual_size(p))} for p in pages]
    assert content_of(prompt) == content_of(build(qwen, showing(TEXT, *images, TEXT)))
    assert len({image.digest for image in prompt.images}) == 2
    data = base64.b64encode(TWO).decode()
    for spelling in (data, f"data:application/pdf;base64,{data}"):
        part = file({"filename": "a.pdf", "file_data": spelling})
        assert content_of(build(qwen, showing(TEXT, part, TEXT))) == content_of(prompt)


def test_it_is_counted_and_refused_before_any_page_is_drawn(qwen, monkeypatch):
    monkeypatch.setattr(document_decoder, "render_page", faults.crash)
    counted = measure(qwen, showing(file(TWO, max_image_tokens=12)))
    assert [each.embeddings for each in counted.media] == [8, 8]
    with pytest.raises(RequestError, match="maximum context length"):
        build(qwen, showing(file(pdf_of(["a"] * 100))))
    with pytest.raises(RequestError, match=r"page 1: the PDF cannot be read: its decoder crashed"):
        build(qwen, showing(file(TWO)))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "the PDF is empty"),
        (b"Dear Sir", "is not a PDF, or is damaged or cut short"),
        (TWO[:200], "is not a PDF, or is damaged or cut short"),
        (pdf_of(["a"] * 1001), "has 1,001 pages; the limit is 1,000"),
        (pdf_of(["a"], (3, 9000)), "page 1: the page is damaged or too thin"),
        ({"file_id": "file-1"}, "jaxmm stores no files"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_named(qwen, source, message):
    with pytest.raises(RequestError, match=message):
        build(qwen, showing(file(source)))


def test_pages_count_as_images_and_a_language_model_takes_none():
    limited = builder_of(DATA / "tiny-qwen3-vl", limit_mm_per_prompt={"image": 1})
    with pytest.raises(RequestError, match=r"At most 1 image\(s\).*not 2"):
        build(limited, showing(file(TWO)))
    with pytest.raises(RequestError, match=r"takes only text, but .* is a file"):
        build(builder_of(DATA / "checkpoints/llama"), showing(file(TWO)))
