"""An error that a caller keeps does not keep its prompt's media."""

import gc
import weakref

import pytest

from jaxmm import RequestError
from jaxmm.media.picture import Picture
from tests.support import encoded, noise, user


def test_a_refused_prompts_images_are_freed_while_its_error_lives(tiny_llm, monkeypatch):
    real, pictures = Picture.__init__, []

    def open_picture(picture, *arguments):
        real(picture, *arguments)
        pictures.append(weakref.ref(picture))

    monkeypatch.setattr(Picture, "__init__", open_picture)
    with pytest.raises(RequestError, match="maximum context length") as kept:
        tiny_llm.chat(user({"url": encoded(noise(9, 9))}, "word " * 20_000))
    gc.collect()
    assert kept.value.__traceback__ and [picture() for picture in pictures] == [None]
