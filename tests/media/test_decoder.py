"""A decoder's faults fail one image, and a caller's lazy PIL images stay undecoded."""

import io
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFile, ImageOps

from jaxmm import EngineError, OverloadedError, RequestError
from jaxmm.media import image_decoder
from jaxmm.media.decoders import Decoders
from jaxmm.media.document import Pdf
from jaxmm.media.picture import Picture
from tests.isolation import faults
from tests.media.test_picture import MIRRORED, MIRRORED_XMP, png_of
from tests.support import DECODERS, encoded, noise, wait_until

pillow_heif.register_heif_opener()
GOOD = noise(300, 500)  # several strips


def assert_good_images_decode(decoders=DECODERS):
    np.testing.assert_array_equal(Picture(encoded(GOOD), decoders).decode(), GOOD)


@pytest.fixture
def decoders():
    """None has started yet."""
    with closing(Decoders()) as decoders:
        yield decoders


@pytest.fixture
def started():
    """Gives the processes that have started during the test."""
    before = faults.descendants()
    return lambda: faults.descendants() - before


def test_a_crash_fails_one_image_among_many(monkeypatch):
    monkeypatch.setattr(image_decoder, "decode", faults.decode_or_crash)
    images = [noise(size, size) for size in range(5, 25)]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(Picture(encoded(image), DECODERS).decode) for image in images]
    for image, future in zip(images, futures, strict=True):
        if image.size == faults.FATAL_SIZE:
            with pytest.raises(RequestError, match=r"its decoder crashed \(Segmentation fault"):
                future.result()
        else:
            np.testing.assert_array_equal(future.result(), image)


@pytest.mark.parametrize("stage", ["read_header", "decode"])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (faults.crash, RequestError, "its decoder crashed"),
        (faults.spin, RequestError, "its decoder (took over|gave no answer)"),
        (faults.hang, RequestError, "its decoder gave no answer"),
        (faults.be_killed, OverloadedError, "was killed"),
        (faults.run_out_of_memory, OverloadedError, "short of resources"),
    ],
)
def test_a_decoders_fault_is_named(monkeypatch, stage, fault, error, message):
    with monkeypatch.context() as patch:
        patch.setattr(image_decoder, stage, fault)
        if fault in (faults.spin, faults.hang):
            patch.setattr("jaxmm.media.picture._FILE_SECONDS", 0.2)
        with pytest.raises(error, match=message):
            Picture(encoded(noise(9, 9)), DECODERS).decode()
    assert_good_images_decode()


def test_decoders_that_die_while_idle_fail_nothing_and_the_rest_end_on_closing(decoders, started):
    assert_good_images_decode(decoders)
    killed = started()
    assert len(killed) == 2
    for pid in killed:
        os.kill(pid, signal.SIGSEGV)
    wait_until(lambda: not any(map(faults.is_alive, killed)))
    assert_good_images_decode(decoders)
    decoders.close()
    assert not started()


def test_closing_one_engines_decoders_leaves_anothers_running(decoders, started):
    assert_good_images_decode(decoders)
    kept = started()
    other = Decoders()
    picture = Picture(encoded(GOOD), other)
    assert len(started()) == 2 * len(kept)
    other.close()
    assert_good_images_decode(decoders)
    assert started() == kept
    with pytest.raises(EngineError, match="closed"):
        picture.decode()
    with pytest.raises(EngineError, match="closed"):
        Pdf(b"%PDF-", other)  # whose kind of decoder had never started


def test_abandoning_a_picture_ends_its_decoding(decoders, started, monkeypatch):
    ended = threading.Event()
    picture = Picture(encoded(GOOD), decoders.until(ended.is_set))
    monkeypatch.setattr(image_decoder, "decode", faults.hang)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(picture.decode)
        with pytest.raises(TimeoutError):
            future.result(0.2)
        ended.set()
        with pytest.raises(RequestError, match="abandoned"):
            future.result(10)
    wait_until(lambda: len(started()) == 1)  # the fork server


def test_abandoning_a_picture_ends_the_sending_of_its_file(decoders, started):
    ended = threading.Event()
    data = encoded(noise(800, 800))  # more than a socket holds
    picture = Picture(data, decoders.until(ended.is_set))
    [idle_decoder] = [pid for pid in started() if not faults.descendants(pid)]
    os.kill(idle_decoder, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(picture.decode)
        with pytest.raises(TimeoutError):
            future.result(0.2)
        ended.set()
        with pytest.raises(RequestError, match="abandoned"):
            future.result()
    wait_until(lambda: not faults.is_alive(idle_decoder))
    assert_good_images_decode(decoders)


@contextmanager
def no_more_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_lack_of_files_is_an_overload_that_names_no_path(decoders, tmp_path):
    path = tmp_path / "good.png"
    GOOD.save(path)
    data = path.read_bytes()
    for source in (path, data):
        with pytest.raises(OverloadedError, match="Too many open files") as caught, no_more_files():
            Picture(source, decoders)
        assert "/" not in str(caught.value)
    assert_good_images_decode(decoders)
    with no_more_files():  # a decoder that has started needs none
        np.testing.assert_array_equal(Picture(data, decoders).decode(), GOOD)


@pytest.mark.parametrize(
    ("raised", "error"),
    [
        (OSError(24, "Too many open files", "/srv/PIL/Plugin.py"), OverloadedError),
        (MemoryError(), OverloadedError),
        (OSError("out of memory when reading image file"), OverloadedError),
        (OSError(5, "Input/output error", "/srv/a.png"), RequestError),
    ],
)
def test_a_shortage_in_this_process_is_no_damage(monkeypatch, raised, error):
    def load():
        raise raised

    image = noise(4, 4)
    monkeypatch.setattr(image, "load", load)
    with pytest.raises(error) as caught:
        Picture(image, DECODERS)
    assert "/srv" not in str(caught.value)


def rotated(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(noise(40, 24), format, exif=exif.tobytes())


def frames(format):
    more = [noise(40, 24, seed) for seed in (1, 2)]
    return encoded(noise(40, 24), format, save_all=True, append_images=more)


def leave(image):
    pass


def seek(image):
    image.seek(2)


def draft(image):
    image.draft("L", (11, 7))


def draw(image):
    image.paste("red", (0, 0, 5, 5))


def turn(image):
    image.getexif()[0x0112] = 3


def forget_exif(image):
    del image.info["exif"]


def key_out(image):
    image.info["transparency"] = 1


FORMATS = ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"]
LAZY = {
    **{name: (rotated(name), leave) for name in FORMATS},
    **{name: (encoded(noise(40, 24), name), leave) for name in ("GIF", "BMP", "PPM")},
    **{f"{name}-seek": (frames(name), seek) for name in ("TIFF", "MPO", "WEBP", "AVIF")},
    "draft": (encoded(noise(101, 61), "JPEG"), draft),
    "JPEG-turn": (rotated("JPEG"), turn),
    "PNG-turn": (rotated("PNG"), turn),
    "PNG-forget": (rotated("PNG"), forget_exif),
    "late-exif": (png_of(8, 0, b"\1\2", 2, after=[(b"eXIf", MIRRORED)]), leave),
    "late-xmp": (png_of(8, 0, b"\1\2", 2, after=[(b"iTXt", MIRRORED_XMP)]), leave),
    "key": (png_of(8, 0, b"\1\2", 2), key_out),
}
LOADED = {
    "drawn": (rotated("JPEG"), draw),
    "HEIF-seek": (frames("HEIF"), seek),
    "GIF-seek": (frames("GIF"), seek),
    "PNG-seek": (frames("PNG"), seek),
    "TIFF-turn": (rotated("TIFF"), turn),
}


@pytest.mark.parametrize("name", [*LAZY, *LOADED])
def test_a_pil_image_gives_what_loading_it_would(tmp_path, name):
    data, prepare = {**LAZY, **LOADED}[name]
    path = tmp_path / "image"
    path.write_bytes(data)
    with Image.open(path) as image, Image.open(path) as twin:
        prepare(image)
        prepare(twin)
        twin.load()
        upright = ImageOps.exif_transpose(twin).convert("RGBA")
        expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)

        picture = Picture(image, DECODERS)
        assert picture.size == expected.size
        np.testing.assert_array_equal(picture.decode(), expected.convert("RGB"))
        if name in LAZY:
            assert image._im is None
        np.testing.assert_array_equal(image, twin)  # the caller can still use it


def test_a_lazy_image_is_read_from_its_open_file_and_not_by_name(tmp_path):
    path = tmp_path / "a.png"
    GOOD.save(path)
    with Image.open(path) as image:
        path.unlink()
        noise(9, 9).save(path)
        with ThreadPoolExecutor(4) as pool:
            for decoded in pool.map(lambda _: Picture(image, DECODERS).decode(), range(8)):
                np.testing.assert_array_equal(decoded, GOOD)


def test_pillows_setting_for_cut_files_reaches_the_decoder(monkeypatch):
    data = encoded(noise(64, 64), "JPEG")[:-128]
    with pytest.raises(RequestError, match="cut short"):
        Picture(Image.open(io.BytesIO(data)), DECODERS).decode()
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    decoded = Picture(Image.open(io.BytesIO(data)), DECODERS).decode()
    np.testing.assert_array_equal(decoded, Image.open(io.BytesIO(data)))
