"""Images and pages arrive with the colours and the shape that a person sees, or are refused."""

import io
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, PngImagePlugin

from jaxmm import RequestError
from jaxmm.chat.messages import RawPrompt
from jaxmm.media import shared_file
from jaxmm.media.document import Pdf, Tiff
from tests.documents import in_a_font_not_embedded, pdf_drawing, scan_of, stream
from tests.intake.test_clips import builder_of, content_of, showing
from tests.media.test_picture import pixels
from tests.media.test_video_frames import pq
from tests.support import DATA, DECODERS, build, encoded, measure, noise

# The primaries' XYZ under D50, a row each for X, Y and Z, from ISO 22028-2 and IEC 61966-2-1.
PROPHOTO = np.array([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8249]])
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
RED = np.array([220, 30, 30])


def profile_of(space, gamma, primaries=None):
    def xyz(values):
        return b"XYZ " + struct.pack(">4i", 0, *(round(65536 * each) for each in values))

    curve = b"curv" + struct.pack(">IIHH", 0, 1, round(256 * gamma), 0)
    tags = {b"wtpt": xyz(PROPHOTO.sum(axis=1)), b"kTRC": curve}
    if primaries is not None:
        for channel, column in zip((b"r", b"g", b"b"), primaries.T, strict=True):
            tags |= {channel + b"XYZ": xyz(column), channel + b"TRC": curve}
    table, body = struct.pack(">I", len(tags)), b""
    start = 132 + 12 * len(tags)
    for name, content in tags.items():
        table += name + struct.pack(">II", start + len(body), len(content))
        body += content
    header = struct.pack(">III", start + len(body), 0, 0x02100000) + b"mntr" + space + b"XYZ "
    return (header + bytes(12) + b"acsp").ljust(128, b"\0") + table + body


def linear(levels):
    return np.where(levels <= 10, levels / 255 / 12.92, ((levels / 255 + 0.055) / 1.055) ** 2.4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_a_wide_profile_is_converted_to_srgb(format):
    stored = np.rint(255 * np.linalg.solve(PROPHOTO, SRGB @ linear(RED)) ** (1 / 1.8))
    image = Image.new("RGB", (32, 32), tuple(stored.astype(int).tolist()))
    profile = profile_of(b"RGB ", 1.8, PROPHOTO)
    data = encoded(image, format, icc_profile=profile, quality=100, lossless=True)
    lazy, converted = Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data)).convert("RGB")
    for source in (data, lazy, converted):
        np.testing.assert_allclose(pixels(source)[9, 9], RED, atol=4)


def coded(image, format, primaries, transfer):
    """A file that states its colours by the numbers of ITU-T H.273."""
    if format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        return encoded(image, pnginfo=chunks)
    if format == "AVIF":
        stated = struct.pack(">8sHH", b"colrnclx", primaries, transfer)
        return re.sub(rb"(?s)colrnclx....", lambda _: stated, encoded(image, "AVIF", quality=100))
    file = io.BytesIO()
    options = {"color_primaries": primaries, "transfer_characteristics": transfer, "quality": 100}
    pytest.importorskip("pillow_heif").from_pillow(image).save(file, **options)
    return file.getvalue()


@pytest.mark.parametrize("format", ["PNG", "AVIF", "HEIF"])
def test_an_hdr_still_is_converted_to_srgb(format):
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    stored = np.rint(255 * pq(203 * (to_bt2020 @ linear(RED))))
    image = Image.new("RGB", (64, 64), tuple(stored.astype(int).tolist()))
    # In 8 bits, one level of PQ is about 5% of the light.
    converted = pixels(coded(image, format, 9, 16))[9, 9]
    np.testing.assert_allclose(linear(converted), linear(RED), atol=0.03)
    np.testing.assert_allclose(pixels(coded(image, format, 1, 13))[9, 9], stored, atol=2)


def test_a_grey_profile_is_converted_too():
    data = encoded(Image.new("L", (8, 8), 55), icc_profile=profile_of(b"GRAY", 1))
    np.testing.assert_allclose(linear(pixels(data)[0, 0]), 55 / 255, atol=0.005)


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        b"damaged",
        profile_of(b"GRAY", 1),
    ],
    ids=["sRGB", "damaged", "unsuited"],
)
def test_other_profiles_change_nothing(profile):
    np.testing.assert_array_equal(
        pixels(encoded(noise(40, 30), icc_profile=profile)), noise(40, 30)
    )


def fax():
    """A black square of an inch on a page of 204 by 98 dots an inch."""
    page = Image.new("1", (1728, 1078), 1)
    ImageDraw.Draw(page).rectangle((204, 98, 2 * 204 - 1, 2 * 98 - 1), fill=0)
    return page


def dark_extent(image):
    rows, columns = np.nonzero(np.asarray(image)[..., 0] < 128)
    return np.ptp(columns) + 1, np.ptp(rows) + 1


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "a page", "turned"])
def test_a_fax_has_the_pages_own_shape(kind):
    options = {"compression": "group4", "tiffinfo": {274: 6 if kind == "turned" else 1}}
    data = encoded(fax(), "PNG" if kind == "PNG" else "TIFF", dpi=(204, 98), **options)
    image = np.asarray(Tiff(data, DECODERS).page(0).decode()) if kind == "a page" else pixels(data)
    size = image.shape[:2] if kind == "turned" else image.shape[1::-1]
    np.testing.assert_allclose(size, (1728, 11 * 204), atol=1)
    np.testing.assert_allclose(dark_extent(image), 204, atol=1)


def test_a_fax_that_was_resized_or_a_nonsense_resolution_is_left_alone():
    resized = Image.open(io.BytesIO(encoded(fax(), "TIFF", dpi=(204, 98)))).resize((85, 110))
    assert pixels(resized).shape == (110, 85, 3)
    assert pixels(encoded(noise(9, 9), "TIFF", dpi=(72, 1))).shape == (9, 9, 3)
    assert pixels(encoded(noise(9, 9), "JPEG", dpi=(72, 96))).shape == (9, 9, 3)


def test_each_page_of_a_tiff_has_its_own_resolutions():
    without_unit = noise(40, 20)
    without_unit.encoderinfo = {"dpi": None, "tiffinfo": {282: 300, 283: 100, 296: 1}}
    plain = noise(40, 20)
    plain.encoderinfo = {"dpi": None}
    tiff = Tiff(tiff_of([noise(40, 20), without_unit, plain], dpi=(200, 100)), DECODERS)
    assert [tiff.page(index).size for index in range(3)] == [(40, 40), (40, 60), (40, 20)]


def test_a_tiff_that_is_cut_between_its_pages_says_where():
    data = tiff_of([noise(40, 20, seed) for seed in range(3)])
    third = Image.open(io.BytesIO(data))
    third.seek(2)
    with pytest.raises(RequestError, match="cut short after page 2"):
        Tiff(data[: third.tag_v2.offset], DECODERS)


def tiff_of(images, **options):
    return encoded(images[0], "TIFF", save_all=True, append_images=images[1:], **options)


def test_a_tiff_in_a_chat_becomes_its_pages():
    qwen = builder_of(DATA / "tiny-qwen3-vl")
    first, *pages, last = [noise(90 + 20 * seed, 70, seed) for seed in range(5)]

    def prompt(*images):
        parts = [{"type": "image", "image": each, "max_image_tokens": 16} for each in images]
        return content_of(build(qwen, showing(*parts)))

    assert prompt(first, tiff_of(pages), last) == prompt(first, *pages, last)
    raw = RawPrompt("<|image_pad|>", [tiff_of(pages)])
    with pytest.raises(RequestError, match="it has 3 pages, and a raw prompt"):
        measure(qwen, raw)


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "tiff_lzw"}, {"compression": "jpeg"}, {"big_tiff": True}],
    ids=["raw", "LZW", "JPEG", "BigTIFF"],
)
def test_a_tiffs_page_is_read_without_the_others(options, monkeypatch):
    data = tiff_of([noise(256, 256, seed) for seed in range(60)], **options)
    tiff = Tiff(data, DECODERS)
    reference = Image.open(io.BytesIO(data))
    asked = []

    class Watched(io.BytesIO):
        def read(self, count):
            asked.append(count)
            return super().read(count)

    monkeypatch.setattr(shared_file.SharedFile, "_open", lambda _: Watched(data))
    for number in (59, 0, 31):
        asked.clear()
        reference.seek(number)
        np.testing.assert_array_equal(tiff.page(number).decode(), reference.convert("RGB"))
        assert 0 < sum(asked) < len(data) / 6


def test_user_units_scale_a_page():
    page = Pdf(
        pdf_drawing(["7.2 7.2 7.2 7.2 re f"], (59.5, 84.2), page="/UserUnit 10"), DECODERS
    ).page(0)
    assert page.size == page.decode().size == (1653, 2339)
    np.testing.assert_allclose(dark_extent(page.at_dpi(100)), 100, atol=2)


def test_a_dynamic_form_is_refused_and_a_static_one_drawn():
    form = "/AcroForm << /Fields [] /XFA [(template) 5 0 R] >> "
    square = ["72 72 72 72 re f"]
    np.testing.assert_allclose(
        dark_extent(Pdf(pdf_drawing(square, catalog=form), DECODERS).page(0).at_dpi(72)), 72
    )
    with pytest.raises(RequestError, match="dynamic XFA form"):
        Pdf(pdf_drawing(square, catalog=form + "/NeedsRendering true"), DECODERS)


def zeroed(data, start, count=2048):
    return data[:start] + bytes(count) + data[start + count :]


def only_flushed(data):
    deflater = zlib.compressobj()
    return deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)


SCAN = noise(50, 50).resize((600, 600))
JPEG = encoded(SCAN, "JPEG")
PROGRESSIVE = encoded(SCAN, "JPEG", progressive=True)
FLATE = zlib.compress(SCAN.tobytes())


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (zeroed(JPEG, 0), "DCTDecode"),
        (zeroed(JPEG, 200), "DCTDecode"),
        (zeroed(JPEG, len(JPEG) // 2), "DCTDecode"),
        (zeroed(PROGRESSIVE, len(PROGRESSIVE) // 2), "DCTDecode"),
        (JPEG[: len(JPEG) // 2], "DCTDecode"),
        (zeroed(FLATE, len(FLATE) // 2), "FlateDecode"),
        (FLATE[: len(FLATE) // 2], "FlateDecode"),
        (zeroed(JPEG, len(JPEG) - 3000, 512), "DCTDecode"),
    ],
    ids=["header", "tables", "pixels", "progressive", "cut short", "Flate", "cut Flate", "late"],
)
def test_a_damaged_scan_is_an_error(data, kind):
    with pytest.raises(RequestError, match="an image on the page is damaged"):
        Pdf(scan_of(data, SCAN.size, kind), DECODERS).page(0).decode()


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (JPEG[:-2], "DCTDecode"),
        (JPEG[:-2] + bytes(500) + JPEG[-2:], "DCTDecode"),
        (JPEG + bytes(500), "DCTDecode"),
        (FLATE[:-4], "FlateDecode"),
        (FLATE[:-4] + bytes(4), "FlateDecode"),
        (only_flushed(SCAN.tobytes()), "FlateDecode"),
    ],
    ids=["no end mark", "padded", "padded after", "no checksum", "zero checksum", "no last block"],
)
def test_a_sloppy_scan_is_drawn(data, kind):
    drawn = Pdf(scan_of(data, SCAN.size, kind), DECODERS).page(0).at_dpi(72)
    assert np.abs(np.asarray(drawn, int) - np.asarray(SCAN, int)).mean() < 5


def test_damaged_contents_are_an_error_and_an_empty_page_is_not():
    empty = pdf_drawing(["    "])
    assert np.asarray(Pdf(empty, DECODERS).page(0).at_dpi(10)).min() == 255
    damaged = empty.replace(
        stream("", "    ").encode(), stream("/Filter /FlateDecode ", "\0" * 4).encode()
    )
    with pytest.raises(RequestError, match="contents are damaged"):
        Pdf(damaged, DECODERS).page(0).decode()


SQUARES = zlib.compress(" ".join(f"{n % 97} {n // 97} 1 1 re f" for n in range(5000)).encode())
FORM = "/Subtype /Form /BBox [0 0 99 99] /Filter /FlateDecode "


def with_contents(references, data):
    """Object 3 is a form with these data, and object 5 draws a square and then that form."""
    pdf = pdf_drawing(["0 0 9 9 re f /F Do"], resource=stream(FORM, data.decode("latin-1")))
    return pdf.replace(b"/Contents 5 0 R", b"/Contents " + references)


@pytest.mark.parametrize("references", [b"3 0 R", b"5 0 R"], ids=["contents", "form"])
def test_contents_that_are_damaged_partway_are_an_error(references):
    whole = Pdf(with_contents(references, SQUARES), DECODERS).page(0).at_dpi(72)
    assert dark_extent(whole) == (97, 52)
    middle = len(SQUARES) // 2
    for data in (zeroed(SQUARES, middle, 512), SQUARES[:middle]):
        with pytest.raises(RequestError, match="contents are damaged"):
            Pdf(with_contents(references, data), DECODERS).page(0).decode()


@pytest.mark.parametrize("number", [3, 5], ids=["image", "contents"])
def test_a_page_that_has_lost_an_object_is_an_error(number):
    pdf = scan_of(JPEG, SCAN.size)
    with pytest.raises(RequestError, match="contents are damaged"):
        Pdf(zeroed(pdf, pdf.index(b"\n%d 0 obj" % number), 20), DECODERS).page(0).decode()


@pytest.mark.parametrize(
    ("text", "font", "ordering", "encoding"),
    [
        ("세금계산서", "HYSMyeongJo-Medium", "Korea1", "UniKS-UCS2-H"),
        ("增值税发票", "STSong-Light", "GB1", "UniGB-UCS2-H"),
        ("請求書です", "HeiseiMin-W3", "Japan1", "UniJIS-UCS2-H"),
    ],
    ids=["Korean", "Chinese", "Japanese"],
)
def test_text_in_an_absent_font_is_drawn_or_refused(text, font, ordering, encoding):
    """Which one depends on the fonts that this machine has."""
    try:
        drawn = (
            Pdf(in_a_font_not_embedded(text, font, ordering, encoding), DECODERS).page(0).at_dpi(72)
        )
    except RequestError as error:
        assert font in str(error) and "fonts-noto-cjk" in str(error)
    else:
        letters = np.split(np.asarray(drawn)[:, 10 : 10 + 5 * 28], 5, axis=1)
        assert all(letter.min() < 128 for letter in letters)
        assert len({letter.tobytes() for letter in letters}) == 5
    invisible = in_a_font_not_embedded(text, font, ordering, encoding, mode=3)
    assert np.asarray(Pdf(invisible, DECODERS).page(0).at_dpi(72)).min() == 255
