"""Tokenises a prompt in which some marks were typed as text, and the same marks are also meant."""

import re
import secrets
from collections.abc import Collection

import tokenizers


class PlainMarks:
    """A twin of the tokenizer, in which each reserved token is spelled by a secret alias.

    The prompt is still tokenised in one piece, so white space beside its marks is treated as usual.
    """

    def __init__(self, backend: tokenizers.Tokenizer, reserved: Collection[str]) -> None:
        self._twin = tokenizers.Tokenizer(backend.model)  # which is shared, not copied
        if backend.normalizer:
            self._twin.normalizer = backend.normalizer
        if backend.pre_tokenizer:
            self._twin.pre_tokenizer = backend.pre_tokenizer
        secret = secrets.token_hex(16)
        self._aliases: dict[str, str] = {}
        self._own_ids: dict[int | None, int] = {}  # by the twin's
        added = backend.get_added_tokens_decoder()
        for token in added.values():
            name = token.content
            self._aliases[name] = secret + name if name in reserved else name
        self._twin.add_tokens([self._aliased(token) for token in added.values()])
        for token_id, token in added.items():
            self._own_ids[self._twin.token_to_id(self._aliases[token.content])] = token_id
        self._spellings = _spellings(backend.model, reserved)
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, text: str, escape_mark: str) -> list[int]:
        """A reserved token that `escape_mark` breaks up is spelled out."""
        aliased = self._added_token.sub(lambda found: self._aliases[found[0]], text)
        [encoding] = self._twin.encode_batch_fast([aliased.replace(escape_mark, "")])
        ids = encoding.ids
        if not self._spellings.keys().isdisjoint(ids):
            ids = [part for token_id in ids for part in self._spellings.get(token_id, [token_id])]
        return [self._own_ids.get(token_id, token_id) for token_id in ids]

    def _aliased(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        return tokenizers.AddedToken(
            self._aliases[token.content],
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )


def _spellings(model: tokenizers.models.Model, marks: Collection[str]) -> dict[int, list[int]]:
    """Each mark's characters, by its id, if it is in the vocabulary, where merges could make it."""
    return {
        token_id: [token.id for character in mark for token in model.tokenize(character)]
        for mark in marks
        if (token_id := model.token_to_id(mark)) is not None
    }
