"""The model's tokenizer: from a prompt's text to token ids, and from ids to text or bytes."""

import math
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from jaxmm.chat.internlm2 import load_internlm2
from jaxmm.chat.placeholders import Markup, Placeholders
from jaxmm.chat.plain_marks import PlainMarks
from jaxmm.chat.reranking import check_reranker
from jaxmm.chat.template import ChatTemplate
from jaxmm.errors import ModelError, RequestError, first_line
from jaxmm.media.parts import IMAGE
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder, quiet_transformers, read_template
from jaxmm.model_files.pooling import Pooling
from jaxmm.options.parsers import check_number

_COUNTED_AT_ONCE = 2**16  # characters
_MAX_TOKENS_PER_CHARACTER = 4
_MAX_DECODED = 2**21  # token ids at once
_PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% if turn.content is string %}{{ turn.content }}"
    "{% else %}{% for part in turn.content %}{{ part.get('text', 'PLACEHOLDER') }}{% endfor %}"
    "{% endif %}\n{% endfor %}assistant:"
)
_NO_TEMPLATE = "{{ raise_exception('this model has none. Give one with --chat-template.') }}"
_PLAIN_END = "<|end|>"
# A model for which one of these is a special token writes documents in such tokens. They open a
# page in DocTags and in DocLang, and a table's cell in OTSL.
_MARKUP_TOKENS = {"<doctag>", "<doclang>", "<fcel>"}


class Tokenizer:
    def __init__(self, pretrained: Any, template: str, processors: Processors) -> None:
        self.pretrained = pretrained
        self.placeholders = Placeholders(processors)
        self.template = ChatTemplate(pretrained, template, processors, self.placeholders.escape)
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.size: int = self.backend.get_vocab_size()

        self.info = {
            "tokenizer_class": type(pretrained).__name__,
            "chat_template": None if template == _NO_TEMPLATE else template,
            **pretrained.special_tokens_map,
        }

        self.stop_ids = {pretrained.eos_token_id}
        self.stop_ids.update(map(self.backend.token_to_id, self.template.end_marks))
        self.slot_ids: dict[str, int] = {}  # by kind, the token whose place an embedding takes
        for kind, processor in processors.by_kind.items():
            if (token_id := self.backend.token_to_id(processor.token)) is not None:
                self.slot_ids[kind] = token_id
        self.tokenize_apart = False
        if images := processors.image:
            self.stop_ids.update(map(self.backend.token_to_id, images.stop_tokens))
            self.tokenize_apart = images.tokenize_apart
            if IMAGE not in self.slot_ids:
                raise ModelError(f"The tokenizer has no {images.token} token.")

        added = self.backend.get_added_tokens_decoder()
        # Replies leave special tokens out, but for the marks that their parser finds in the text.
        self.special_ids = {
            token_id
            for token_id, token in added.items()
            if token.special and str(token) not in self.template.marks
        } | self.template.mark_tokens.keys()
        self.writes_markup = any(str(added[each]) in _MARKUP_TOKENS for each in self.special_ids)
        self._added_tokens = set(map(str, added.values()))
        # What the tokenizer puts around any text. Only an embedder's prompts get the end.
        sample = self.backend.encode("a")
        own = [at for at, is_added in enumerate(sample.special_tokens_mask) if not is_added] or [0]
        self.start_ids: list[int] = sample.ids[: own[0]]
        self.end_ids: list[int] = sample.ids[own[-1] + 1 :]
        is_byte_level = isinstance(self.backend.decoder, decoders.ByteLevel)
        self._byte_of = _byte_level_alphabet() if is_byte_level else None

    @classmethod
    def load(
        cls,
        folder: ModelFolder,
        processors: Processors,
        chat_template: str | os.PathLike[str] | None = None,
        pooling: Pooling | None = None,
    ) -> "Tokenizer":
        """`chat_template` is a file or a template's text, in place of the model's own."""
        from transformers import AutoTokenizer

        files = folder.tokenizer_files
        decoder = folder.read("config.json").get("text_config") or {}
        try:
            with quiet_transformers():
                pretrained = load_internlm2(files) or AutoTokenizer.from_pretrained(
                    files.path,
                    trust_remote_code=False,
                    mistral_format=False,  # or mistral-common's class, if it is installed
                    # Mistral Small's files split words otherwise than its training did.
                    fix_mistral_regex=decoder.get("model_type") == "mistral",
                )
        except Exception as error:
            cause = first_line(error)
            raise ModelError(f"Cannot load the tokenizer of {folder.name}: {cause}") from error
        template = folder.chat_template()
        if chat_template:
            template = _given_template(chat_template)
        elif pooling and pooling.template_name:
            template = folder.named_template(pooling.template_name)
        is_reranker = pooling is not None and pooling.task == "score"
        if not (template or processors.image or is_reranker):  # it still takes raw prompts
            return cls(pretrained, _NO_TEMPLATE, processors)
        if not template:
            raise ModelError(f"{folder.name} has no chat template. Give one with --chat-template.")
        tokenizer = cls(pretrained, template, processors)
        if pooling and is_reranker:
            check_reranker(tokenizer.template, pooling, folder)
        else:
            tokenizer.template.check(folder.name)
        return tokenizer

    @classmethod
    def of_bytes(cls, processors: Processors) -> "Tokenizer":
        """One token a byte: a stand-in for dummy weights that come with only a config."""
        from transformers import PreTrainedTokenizerFast

        backend = tokenizers.Tokenizer(models.BPE(_byte_level_alphabet(), []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        template = _PLAIN_TEMPLATE
        backend.add_special_tokens([each.token for each in processors.by_kind.values()])
        if processors.image:
            template = template.replace("PLACEHOLDER", processors.image.placeholder)
        backend.add_special_tokens([_PLAIN_END])
        pretrained = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_PLAIN_END)
        return cls(pretrained, template, processors)

    def encode(
        self, text: str, markups: Sequence[Markup], *, add_special_tokens: bool = False
    ) -> list[int]:
        """A prompt's ids, with each placeholder replaced by its markup."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The prompt holds half of a surrogate pair.") from None
        first, *after_images = self.placeholders.split(text, markups)
        ids = list(self.start_ids) if add_special_tokens else []
        if self.tokenize_apart:
            ids += self._encode(first)
            for markup, stretch in zip(markups, after_images, strict=True):
                ids += self._encode(markup.text) + self.start_ids + self._encode(stretch)
            return ids
        pieces = [first]
        for markup, stretch in zip(markups, after_images, strict=True):
            pieces += [markup.text, stretch]
        return ids + self._encode("".join(pieces))

    def exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text has more than about this many tokens. It stops counting there."""
        if len(text) * _MAX_TOKENS_PER_CHARACTER <= tokens:
            return False
        total = 0
        for start in range(0, len(text), _COUNTED_AT_ONCE):
            piece = text[start : start + _COUNTED_AT_ONCE]
            without_surrogates = piece.encode(errors="replace").decode()
            total += len(self._encode(without_surrogates))
            if total > tokens:
                return True
        return False

    def decode(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) > _MAX_DECODED:
            raise RequestError(f"There are {len(token_ids):,} ids; the limit is {_MAX_DECODED:,}.")
        check_token_ids("Each token id", token_ids, self.size - 1)
        # Unlike `decode`, this lets go of the GIL.
        return self.backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]

    def token_bytes(self, token_id: int) -> bytes:
        """A token's own bytes, which may be part of a character.

        The library's decoders return only text, with U+FFFD in place of such a part.
        """
        token = self.backend.id_to_token(token_id) or ""
        if token in self._added_tokens:
            return token.encode()
        if self._byte_of is not None:
            return bytes(self._byte_of[character] for character in token)
        if re.fullmatch("<0x[0-9A-F]{2}>", token):  # SentencePiece's byte fallback
            return bytes.fromhex(token[3:5])
        return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    @cached_property
    def word_ids(self) -> list[int]:
        """The ids of an ordinary word, which can stand for the text before a continuation."""
        return self.backend.encode("a", add_special_tokens=False).ids

    def _encode(self, text: str) -> list[int]:
        if self.placeholders.escape_mark in text:
            return self._plain_marks.encode(text, self.placeholders.escape_mark)
        # Unlike encode(), the batch call releases the GIL, which the engine's thread needs.
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    @cached_property
    def _plain_marks(self) -> PlainMarks:
        return PlainMarks(self.backend, self.placeholders.reserved | self.template.written_marks)


def _given_template(given: str | os.PathLike[str]) -> str:
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    return read_template(Path(given).expanduser())


def check_token_ids(name: str, token_ids: Sequence[Any], highest: float = math.inf) -> None:
    """The usual list, of plain numbers in range, passes without a Python call for each."""
    if set(map(type, token_ids)) == {int} and min(token_ids) >= 0 and max(token_ids) <= highest:
        return
    for token in token_ids:
        check_number(name, token, 0, highest, required=True)


def _byte_level_alphabet() -> dict[str, int]:
    """The byte that each character of a byte-level BPE vocabulary stands for."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
