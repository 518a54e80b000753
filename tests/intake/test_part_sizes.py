"""Sizes that an image's own part sets, as Qwen's examples write them."""

import numpy as np
import pytest

from jaxmm import RequestError
from tests.chat.test_template import builder_of
from tests.support import DATA, TINY, build, measure, noise

PHOTO = noise(200, 150)


@pytest.fixture(scope="module")
def qwen():
    builder = builder_of(DATA / "tiny-qwen3-vl")
    assert builder.processors.image.patch_size * builder.processors.image.merge == 16
    return builder


def showing(image, kind="image", **settings):
    return [{"role": "user", "content": [{"type": kind, kind: image, **settings}]}]


@pytest.mark.parametrize("kind", ["image", "image_url"])
@pytest.mark.parametrize(
    ("settings", "kwargs", "size"),
    [  # The first five sizes are those of smart_resize in qwen-vl-utils, with a factor of 16.
        ({"max_pixels": 12_544}, None, (128, 96)),
        ({"min_pixels": 125_000}, None, (416, 320)),
        ({"min_pixels": 12_544, "max_pixels": 12_544}, None, (128, 96)),
        ({"resized_height": 140, "resized_width": 50}, None, (48, 144)),
        ({"resized_height": 10, "resized_width": 10}, None, (32, 32)),
        ({"resized_height": 140, "resized_width": 50}, {"max_pixels": 1024}, (48, 144)),
        ({"max_pixels": 12_544}, {"max_pixels": 1024}, (128, 96)),
        ({"min_pixels": 125_000}, {"max_pixels": 1024}, (416, 320)),
        ({"max_image_tokens": 12}, None, (64, 48)),
    ],
)
def test_a_parts_size_is_honoured(qwen, kind, settings, kwargs, size):
    [image] = measure(qwen, showing(PHOTO, kind, **settings), mm_processor_kwargs=kwargs).media
    assert image.layout.sizes == (size,)


def test_a_resized_image_has_the_pixels_of_one_resized_beforehand(qwen):
    [asked] = build(qwen, showing(PHOTO, resized_height=144, resized_width=48)).images
    [given] = build(qwen, showing(PHOTO.resize((48, 144)))).images
    np.testing.assert_array_equal(asked.crops[0].pixels, given.crops[0].pixels)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resized_height": 280}, "must be given together"),
        ({"resized_height": "280", "resized_width": 280}, "resized_height must be a whole"),
        ({"resized_height": 1, "resized_width": 10**6}, "over 200 times"),
        ({"resized_height": 3200, "resized_width": 3200}, "planned for 999"),
        ({"min_pixels": 9000, "max_pixels": 8000}, "min_pixels is above"),
        ({"max_pixels": 0}, "max_pixels must be"),
    ],
)
def test_a_size_that_cannot_be_honoured_is_refused(qwen, settings, message):
    with pytest.raises(RequestError, match=rf"content\[0\]: .*{message}"):
        build(qwen, showing(PHOTO, **settings))


def test_a_model_of_tiles_takes_only_the_largest_area():
    builder = builder_of(TINY)
    assert len(build(builder, showing(PHOTO, max_pixels=64 * 64)).images[0].indices) == 16
    for settings in ({"min_pixels": 9}, {"resized_height": 64, "resized_width": 64}):
        with pytest.raises(RequestError, match="does not take"):
            build(builder, showing(PHOTO, **settings))
