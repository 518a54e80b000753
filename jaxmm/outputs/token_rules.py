"""The tokens that `allowed_token_ids` and `bad_words` forbid."""

from collections.abc import Sequence

import numpy as np

from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.common.units import cdiv
from jaxmm.params import SamplingParams


def token_bits(token_ids: Sequence[int] | np.ndarray, vocab: int) -> np.ndarray:
    """uint32 words, with a bit for each of the vocabulary's tokens that is among these."""
    chosen = np.zeros(32 * cdiv(vocab, 32), bool)
    chosen[np.asarray(token_ids, int)] = True
    return np.packbits(chosen, bitorder="little").view(np.uint32)


def bans_all(bits: np.ndarray, vocab: int) -> bool:
    return bool(np.unpackbits(bits.view(np.uint8), count=vocab, bitorder="little").all())


class TokenRules:
    """A bad word's last token is banned when the output ends with its others."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, vocab: int) -> None:
        self._vocab = vocab
        self._endings: dict[tuple[int, ...], list[int]] = {}  # by the tokens before
        for word in params.bad_words or ():
            for spelling in _spellings(word, tokenizer):
                if spelling and max(spelling) < vocab:
                    self._endings.setdefault(tuple(spelling[:-1]), []).append(spelling[-1])
        self._always = token_bits(self._endings.pop((), []), vocab)
        if params.allowed_token_ids:
            self._always |= ~token_bits(params.allowed_token_ids, vocab)
        self._lengths = sorted({len(start) for start in self._endings})

    @property
    def reads_output(self) -> bool:
        return bool(self._endings)

    def bans(self, token_ids: Sequence[int], prompt_length: int) -> np.ndarray:
        """For the token after these."""
        endings = []
        for length in self._lengths:
            if length <= len(token_ids) - prompt_length:
                endings += self._endings.get(tuple(token_ids[-length:]), [])
        return self._always | token_bits(endings, self._vocab) if endings else self._always


def _spellings(word: str, tokenizer: Tokenizer) -> list[list[int]]:
    """The word's tokens at the start of a text, and after a space."""
    texts = word.lstrip(), f" {word.lstrip()}"
    return [tokenizer.backend.encode(text, add_special_tokens=False).ids for text in texts]
