"""Turns a conversation into a prompt, and refuses one that can never fit before decoding it."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxmm.chat.expectation import Expectation
from jaxmm.chat.history import with_argument_objects
from jaxmm.chat.limits import TemplateBudget
from jaxmm.chat.messages import Conversation
from jaxmm.chat.placeholders import Markup
from jaxmm.chat.tokenizer import Tokenizer, check_token_ids
from jaxmm.chat.tools import parse_tools
from jaxmm.errors import RequestError
from jaxmm.intake.opening import with_pages
from jaxmm.isolation.turns import pause
from jaxmm.media.kinds import KINDS
from jaxmm.media.kinds.image import ImageSizer
from jaxmm.media.measured import MeasuredMedia, MediaLimits, positions_of
from jaxmm.media.parts import IMAGE, MediaPart, OpenedPart, naming
from jaxmm.media.processors import Processors
from jaxmm.params import PromptOptions
from jaxmm.scheduler.prompt import Prompt

_MAX_COUNTED = 2**19  # tokens of text, and of media, in a prompt that passes the context
_CHARACTERS_PER_TOKEN = 8  # allowed for each token that may be counted
_ANSWER_TOKENS = 1024  # that a thinned video leaves at least, or an eighth of a short context
# Host memory that a decoded prompt holds, beside its pixels.
_TOKEN_BYTES = 48  # for each token
_CHOICE_TOKEN_BYTES = 8  # for each token, in each choice's own list


class MeasuredPrompt(NamedTuple):
    """A prompt whose media have been measured but not decoded."""

    token_ids: list[int]
    expected: Expectation
    media: list[MeasuredMedia]


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    processors: Processors
    max_model_len: int
    max_image_tokens: int
    processor_kwargs: Mapping[str, Any]  # the server's
    max_parts: Mapping[str, int] = field(default_factory=dict)  # by kind
    jpeg_draft: bool = False
    max_video_tokens: int | None = None
    image_cap_origin: str = "--max-image-tokens"  # for errors: what set `max_image_tokens`
    has_whole_context: bool = False  # whether `max_model_len` is the model's own limit

    @property
    def image_sizer(self) -> ImageSizer | None:
        if self.processors.image is None:
            return None
        return ImageSizer(self._limits(self.max_model_len), PromptOptions(), count=0)

    def check_count(self, parts: list[MediaPart]) -> None:
        for name, count in Counter(part.kind for part in parts).items():
            kind = KINDS[name]
            limit = self.max_parts.get(name, kind.most_parts)
            if count > limit:
                raise RequestError(
                    f"At most {limit} {name}(s) may be provided in one prompt, not {count} "
                    "(--limit-mm-per-prompt)."
                )
            where = next(part.where for part in parts if part.kind == name)
            taken_as = name if kind.sizer else IMAGE
            self._limits(self.max_model_len).check_taken(taken_as, f"{where} is {kind.noun}")

    def host_bytes(self, measured: MeasuredPrompt, choices: int) -> int:
        """About how much host memory the prompt will hold once it is decoded."""
        text_bytes = len(measured.token_ids) * (_TOKEN_BYTES + _CHOICE_TOKEN_BYTES * choices)
        return text_bytes + sum(each.host_bytes for each in measured.media)

    def measure(
        self,
        conversation: Conversation[OpenedPart],
        options: PromptOptions,
        output_tokens: int | None = None,
    ) -> MeasuredPrompt:
        """Given `output_tokens`, it refuses a prompt that leaves the context no room for them."""
        raw = conversation.raw
        if raw is not None and not isinstance(raw.text, str):
            self._check_id_count(raw.text, output_tokens)
        conversation = with_pages(conversation)
        self.check_count([each.part for each in conversation.media])  # a page counts as an image
        if raw is not None and isinstance(raw.text, str):
            conversation = conversation.with_media(self._as_placed(raw.text, conversation.media))
        context = self.max_model_len if output_tokens else _MAX_COUNTED
        media = self._measure_media(conversation.media, options, context)
        if any(each.flexible_embeddings for each in media):
            media = self._thinned(conversation, options, media, output_tokens or 0)
        if _embeddings(media) > context:
            # Spelling these out would take time and memory far beyond the request's own size.
            text_tokens = self._count_text(conversation, options, media)
            self._check_length(text_tokens + _embeddings(media), media, output_tokens or 1)
        token_ids, expected = self._tokenize(conversation, options, _markups(media))
        if output_tokens:
            self._check_length(len(token_ids), media, output_tokens)
        return MeasuredPrompt(token_ids, expected, media)

    def decode(self, measured: MeasuredPrompt) -> Prompt:
        """Decodes its media and cuts them into crops."""
        units = []
        runs = []
        for each, indices in zip(measured.media, self._slots(measured), strict=True):
            pause()
            with naming(each.part):
                decoded = each.decode(indices)
            units += decoded.units
            runs += decoded.runs
        return Prompt(measured.token_ids, positions_of(len(measured.token_ids), runs), units)

    def _as_placed(self, text: str, media: list[OpenedPart]) -> list[OpenedPart]:
        """A raw prompt lists each kind apart, and its text gives their order."""
        kinds = [each.part.kind for each in media]
        queues = {
            kind: deque(each for each in media if each.part.kind == kind) for kind in set(kinds)
        }
        return [
            queues[kind].popleft() for kind in self.tokenizer.placeholders.raw_kinds(text, kinds)
        ]

    def _limits(self, context: int) -> MediaLimits:
        return MediaLimits(
            self.processors,
            self.tokenizer.slot_ids,
            context,
            self.max_image_tokens,
            self.max_video_tokens,
            self.processor_kwargs,
            self.jpeg_draft,
            self.image_cap_origin,
        )

    def _measure_media(
        self, opened: list[OpenedPart], options: PromptOptions, context: int
    ) -> list[MeasuredMedia]:
        if self.processors.image is None:
            sizes = options.max_image_tokens is not None or options.mm_processor_kwargs
            if sizes or options.media_io_kwargs:
                raise RequestError(
                    "This model takes only text, but the request sets max_image_tokens, "
                    "mm_processor_kwargs or media_io_kwargs."
                )
            return []
        counts = Counter(each.part.kind for each in opened)
        sizers = {
            name: kind.sizer(self._limits(context), options, counts[name])
            for name, kind in KINDS.items()
            if kind.sizer
        }
        media = []
        for each in opened:
            with naming(each.part):
                media.append(sizers[each.part.kind].measure(each))
        return media

    def _thinned(
        self,
        conversation: Conversation,
        options: PromptOptions,
        media: list[MeasuredMedia],
        output_tokens: int,
    ) -> list[MeasuredMedia]:
        """The media, with the videos thinned until the prompt leaves room for an answer."""
        answer_tokens = max(output_tokens, min(_ANSWER_TOKENS, self.max_model_len // 8))
        room = self.max_model_len - answer_tokens
        text_tokens = self._count_text(conversation, options, media)
        while True:
            flexible = sum(each.flexible_embeddings for each in media)
            tokens = text_tokens + _embeddings(media)
            labels = 0  # the tokens of times and fences, which shrink with their videos
            if tokens <= room:
                labels = len(self._tokenize(conversation, options, _markups(media))[0]) - tokens
            excess = tokens + labels - room
            if excess <= 0:
                return media
            kept = max(0, 1 - excess / (flexible + labels))
            thinner = [each.thinned(kept) for each in media]
            if _embeddings(thinner) >= _embeddings(media):
                return media
            media = thinner

    def _count_text(
        self, conversation: Conversation, options: PromptOptions, media: list[MeasuredMedia]
    ) -> int:
        blanks = [Markup(each.part.kind, "") for each in media]
        return len(self._tokenize(conversation, options, blanks)[0])

    def _tokenize(
        self, conversation: Conversation, options: PromptOptions, markups: list[Markup]
    ) -> tuple[list[int], Expectation]:
        tokenizer = self.tokenizer
        budget = TemplateBudget(self._max_text_tokens * _CHARACTERS_PER_TOKEN, self.max_model_len)
        budget.add("tools", options.tools)
        budget.add("tool_choice", options.tool_choice)
        tools = parse_tools(options)
        raw = conversation.raw
        if raw is None:
            budget.add("messages", conversation.turns)
            turns = [with_argument_objects(turn, budget) for turn in conversation.turns]
            # A template may write a variable, such as eos_token, in every turn.
            budget.add("chat_template_kwargs", options.chat_template_kwargs, copies=len(turns))
            text = tokenizer.template.render(turns, tools, options)
            expected = tokenizer.template.expectation(text, tools, options)
            add_special_tokens = tokenizer.tokenize_apart
        elif tools:
            raise RequestError("Tools need messages. A raw prompt has no place for them.")
        elif isinstance(raw.text, str):
            budget.add_characters("the prompt", len(raw.text))
            text = tokenizer.placeholders.normalize_raw(raw.text, [each.kind for each in markups])
            expected = Expectation(continues=True)
            add_special_tokens = bool(raw.add_special_tokens)
        else:
            check_token_ids("Each token id of the prompt", raw.text)
            return list(map(int, raw.text)), Expectation(continues=True)
        self._check_text_size(text)
        return tokenizer.encode(text, markups, add_special_tokens=add_special_tokens), expected

    def _slots(self, measured: MeasuredPrompt) -> list[np.ndarray]:
        """For each of the media, the indices of the tokens that its embeddings replace."""
        if not measured.media:
            return []
        counts = [each.embeddings for each in measured.media]
        indices = np.flatnonzero(
            np.isin(measured.token_ids, list(self.tokenizer.slot_ids.values()))
        )
        if len(indices) != sum(counts):
            raise RequestError(f"The prompt has {len(indices)} image slots, not {sum(counts)}.")
        return np.split(indices, np.cumsum(counts)[:-1])

    @property
    def _max_text_tokens(self) -> int:
        """The most tokens of text that are counted exactly, even if they pass the context."""
        return max(_MAX_COUNTED, 2 * self.max_model_len)

    def _check_id_count(self, token_ids: Sequence[int], output_tokens: int | None) -> None:
        """Refuses too many token ids before any work is done for each."""
        if output_tokens:
            self._check_length(len(token_ids), [], output_tokens)
        elif len(token_ids) > self._max_text_tokens:
            raise self._too_much_text()

    def _check_text_size(self, text: str) -> None:
        """Tokenising takes hundreds of bytes a token, so a vast text is refused before that."""
        if self.tokenizer.exceeds(text, self._max_text_tokens):
            raise self._too_much_text()

    def _too_much_text(self) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens. "
            f"The request has over {self._max_text_tokens} of text."
        )

    def _check_length(self, tokens: int, media: list[MeasuredMedia], output: int) -> None:
        if not tokens:
            raise RequestError("The prompt is empty.")
        if tokens + output <= self.max_model_len:
            return
        shares = {"text": tokens - _embeddings(media), "images": 0}
        for each in media:
            name = "images" if each.part.kind == IMAGE else each.part.kind
            shares[name] = shares.get(name, 0) + each.embeddings
        needs = ", ".join(f"{count} of {name}" for name, count in shares.items())
        advice = "".join(dict.fromkeys(each.advice for each in media))
        if not self.has_whole_context:
            advice = f" The model allows a longer --max-model-len.{advice}"
        raise RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens. "
            f"The request needs {tokens + output}: {needs} and {output} of output. Shorten it, "
            f"or lower max_image_tokens or max_tokens.{advice}"
        )


def _embeddings(media: list[MeasuredMedia]) -> int:
    return sum(each.embeddings for each in media)


def _markups(media: list[MeasuredMedia]) -> list[Markup]:
    return [Markup(each.part.kind, each.markup()) for each in media]
