import base64
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from jaxmm import RequestError
from jaxmm.media.picture import Picture
from tests.support import DECODERS, SHARED, data_url, encoded, needs_shared, noise

pillow_heif.register_heif_opener()  # to write HEIF


def pixels(source):
    picture = Picture(source, DECODERS)
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", picture.size)
    return np.asarray(image)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_formats_are_read_by_content(format):
    data = encoded(Image.new("RGB", (64, 48), (200, 30, 90)), format)
    np.testing.assert_allclose(pixels(data_url(data))[20, 20], (200, 30, 90), atol=4)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["WEBP", "PNG", "TIFF"])
def test_exif_orientation_is_applied(format, orientation):
    image = noise(6, 4)
    image.getexif()[0x0112] = orientation
    data = encoded(image, format, exif=image.getexif(), lossless=True)
    np.testing.assert_array_equal(pixels(data), ImageOps.exif_transpose(image))


@pytest.mark.filterwarnings("ignore")
def test_damaged_exif_is_ignored():
    assert pixels(encoded(noise(6, 4), "JPEG", exif=b"Exif\0\0garbage")).shape == (4, 6, 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_black_becomes_white(mode):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))
    assert pixels(encoded(image.convert(mode))).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_16_bit_grey_is_divided_by_257():
    ramp = np.arange(100, dtype=np.uint16)[None]
    np.testing.assert_array_equal(pixels(encoded(Image.fromarray(ramp * 257)))[..., 0], ramp)


def test_a_very_thin_image_is_padded():
    assert pixels(noise(1093, 5)).shape == (6, 1093, 3)


def test_every_way_to_give_an_image_agrees(tmp_path):
    image = noise(5, 5)
    data = encoded(image) + b"\0" * (1 - len(encoded(image)) % 3 + 3)
    (path := tmp_path / "a.jpg").write_bytes(data)
    wrapped = "DATA:image/jpeg;charset=utf-8;base64," + base64.encodebytes(data).decode()
    for source in (data, path, str(path), wrapped, data_url(data).rstrip("=")):
        np.testing.assert_array_equal(pixels(source), image)


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n\0\0\0\r"
        + chunk
        + struct.pack(">I", zlib.crc32(chunk))
        + b"\0\0\0\0IDAT"
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"%PDF-1.7", "not a readable PNG, JPEG"),
        (encoded(noise(4, 4), "PPM"), "not a readable PNG, JPEG"),
        (encoded(noise(64, 64), "JPEG")[:-128], "damaged or cut short"),
        (data_url(encoded(noise(64, 64)))[:-2001], "cut short"),
        ("data:image/png;base64,@@@@", "base64"),
        (png_header(20000, 20000), "limit"),
        (png_header(12000, 12000), "12000x12000"),
        (png_header(1_000_000, 1), "too thin"),
        ("missing.png", "cannot read 'missing.png'"),
        (3, "not int"),
    ],
    ids=range(10),
)
def test_bad_images_name_their_fault(source, message):
    with pytest.raises(RequestError, match=message) as caught:
        pixels(source)
    assert "0x" not in str(caught.value).replace("12000x", "").replace("1000000x", "")


@needs_shared
def test_real_images_decode_upright():
    files = [f for f in (SHARED / "images").glob("*/*") if f.suffix != ".txt"]
    decoded = {file.name: pixels(file) for file in files}
    for n in range(2, 9):
        difference = decoded[f"Landscape_{n}.jpg"].astype(int) - decoded["Landscape_1.jpg"]
        assert np.abs(difference).mean() < 5  # each has its own digit drawn on it


@pytest.mark.parametrize(
    ("orientation", "least", "size"), [(1, (150, 90), (200, 100)), (6, (90, 300), (200, 400))]
)
def test_a_jpeg_draft_is_smaller_but_never_below_what_is_needed(orientation, least, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.linear_gradient("L").resize((800, 400)), "JPEG", exif=exif)
    draft, whole = Picture(data, DECODERS).decode(least), Picture(data, DECODERS).decode()
    assert draft.size == size
    assert np.abs(np.asarray(draft, int) - np.asarray(whole.resize(size), int)).max() <= 3


def png_of(depth, colour_type, row, width, before=(), after=()):
    """One row of pixels, with more chunks before and after it."""
    header = struct.pack(">IIBBBBB", width, 1, depth, colour_type, 0, 0, 0)
    chunks = (b"IHDR", header), *before, (b"IDAT", zlib.compress(b"\0" + row)), *after
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))
        for kind, data in (*chunks, (b"IEND", b""))
    )


VAST_TEXT = zlib.compress(b" " * 2**22)
MIRRORED = b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, 2, 0, 0)
MIRRORED_XMP = b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b'<x tiff:Orientation="2"/>')
DEEP_GREY = Image.fromarray(np.array([[0, 100 * 257]], np.uint16))


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        (png_of(8, 0, b"\1\2", 2, [(b"zTXt", b"XML:com.adobe.xmp\0\0" + VAST_TEXT)]), [1, 2]),
        (png_of(8, 0, b"\1\2", 2, [(b"iCCP", b"a\0\0" + VAST_TEXT)]), [1, 2]),
        (png_of(8, 0, b"\1\2", 2, after=[(b"eXIf", MIRRORED)]), [2, 1]),
        (png_of(8, 0, b"\1\2", 2, [(b"iTXt", MIRRORED_XMP)]), [2, 1]),
        (png_of(4, 0, b"\x12", 2, [(b"tRNS", b"\0\2")]), [17, 255]),
        (png_of(16, 2, b"\0\0" * 3 + b"\x40\0" * 3, 2, [(b"tRNS", b"\x40\0" * 3)]), [0, 255]),
        (encoded(Image.fromarray(np.array([[0.2, 1]], np.float32)), "TIFF"), [51, 255]),
        (Image.fromarray(np.array([[7, 200]], np.int32)), [7, 200]),
        (DEEP_GREY.convert("I"), [0, 100]),
        (encoded(DEEP_GREY, "TIFF", tiffinfo={262: 0}), [255, 155]),
    ],
    ids=range(10),
)
def test_metadata_colour_keys_and_wide_levels(source, levels):
    assert np.asarray(Picture(source, DECODERS).decode())[0, :, 0].tolist() == levels
