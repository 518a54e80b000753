import numpy as np
import pytest

from jaxmm import SamplingParams
from jaxmm.engine.detokenizer import Detokenizer
from jaxmm.engine.request import Request, Sampling
from jaxmm.folder import ModelFolder
from jaxmm.inputs.idefics3 import Idefics3Rule
from jaxmm.inputs.prompt import Prompt
from jaxmm.inputs.tokenizer import Tokenizer
from tests.support import TINY

END = 256


def pieces_of(tokens, **params):
    """The tiny model's tokens are bytes."""
    folder = ModelFolder(TINY)
    request = Request(Prompt([0], np.zeros((3, 1)), []), 1 + len(tokens), Sampling())
    tokenizer = Tokenizer.load(folder, Idefics3Rule(folder))
    detokenizer = Detokenizer(request, SamplingParams(**params), tokenizer, {END})
    pieces = []
    for token in tokens:
        request.token_ids.append(token)
        pieces.append(detokenizer.piece(np.array([token]), np.array([-1.0])))
        if pieces[-1].finish_reason:
            break
    return pieces


def test_characters_that_span_tokens_are_streamed_whole():
    text = "a🦜𠜎é"
    pieces = pieces_of(text.encode(), logprobs=0)
    assert [piece.text for piece in pieces if piece.text] == list(text)
    assert b"".join(piece.logprobs[0].utf8 for piece in pieces) == text.encode()


@pytest.mark.parametrize(
    ("tokens", "stop", "text", "reason"),
    [
        (b"one STOP two", "STOP", "one ", "stop"),
        (b"aaab", ["aab"], "a", "stop"),
        (b"x STO y", "STOP", "x STO y", "length"),
        (b"x STO", "STOP", "x STO", "length"),
        ([*b"x STO", END, 65], "STOP", "x STO", "stop"),
        (b"abcd", ["bcd", "c"], "ab", "stop"),
    ],
)
def test_no_part_of_a_stop_string_is_streamed(tokens, stop, text, reason):
    pieces = pieces_of(tokens, stop=stop)
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (text, reason)
