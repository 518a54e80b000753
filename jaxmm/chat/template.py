"""The model's chat template, and what its text shows of the way the model answers."""

import inspect
import logging
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jaxmm.chat.expectation import Expectation
from jaxmm.chat.formats import table
from jaxmm.chat.formats.calls import has_calls
from jaxmm.chat.formats.reasoning import EFFORTS, NO_EFFORT, THINK_TAGS, nearest_effort
from jaxmm.chat.messages import THINKING, Part, text_part
from jaxmm.chat.ordering import (
    Turn,
    with_answers_to_results,
    with_one_system_turn,
    with_runs_joined,
)
from jaxmm.chat.tools import ToolUse
from jaxmm.errors import ModelError, RequestError
from jaxmm.media.parts import IMAGE
from jaxmm.media.processors import Processors
from jaxmm.params import PromptOptions

logger = logging.getLogger("jaxmm")

_TRIAL = "Trial message."
_TRIAL_CALL = {"id": "trial0001", "type": "function", "function": {"name": "f", "arguments": {}}}
_TRIAL_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
_RESULT_MARKS = {"<tool_response>", "</tool_response>"}
# By role, the shortest conversation that has it.
_TRIAL_ROLES = {
    "system": ["system", "user"],
    "assistant": ["user", "assistant", "user"],
    "tool": ["user", "assistant", "tool"],
}
_PAIR = ["query", "document"]  # the roles of a reranker's messages


class ChatTemplate:
    def __init__(
        self,
        pretrained: Any,
        source: str,
        processors: Processors,
        escape: Callable[[str, Collection[str]], str],
    ) -> None:
        """`escape` keeps text that a caller typed from being taken for media or given marks."""
        self._pretrained = pretrained
        self._source = source
        self._processors = processors
        self._escape = escape
        self.call_format = table.call_format_of(source)
        reasoning_format = table.reasoning_format_of(source)
        self.reasoning_format = reasoning_format or THINK_TAGS
        self._may_think = reasoning_format is not None
        self._filler = secrets.token_hex(16)  # the text of a turn that is taken out again
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, "messages", "conversations", "self"}

    @property
    def marks(self) -> set[str]:
        """The marks that the parser of a reply looks for."""
        return self.call_format.marks | self.reasoning_format.marks

    @cached_property
    def mark_tokens(self) -> dict[int, str]:
        """Those marks by their ids, if they count only as tokens. Otherwise it is empty."""
        if not self.marks <= table.TOKEN_MARKS.keys():
            return {}
        added = self._pretrained.added_tokens_decoder.items()
        found = {number: token.content for number, token in added if token.content in self.marks}
        return found if len(found) == len(self.marks) else {}

    @property
    def end_marks(self) -> list[str]:
        """Those that end a reply, whether or not the model's files say so."""
        return [mark for mark in table.END_MARKS if mark in self._source]

    @cached_property
    def written_marks(self) -> set[str]:
        """The added tokens that the template itself writes, and those that begin or end a text."""
        pretrained = self._pretrained
        written = [pretrained.bos_token, pretrained.eos_token, pretrained.pad_token]
        written += self.marks | _RESULT_MARKS | table.TURN_MARKS
        for roles in _TRIAL_ROLES.values():
            with suppress(Exception):  # a template need not take every role
                written.append(self._write(_trial_turns(roles), add_generation_prompt=True))
        with suppress(Exception):  # nor tools
            turns = _trial_turns(["user"])
            written.append(self._write(turns, tools=[_TRIAL_TOOL], add_generation_prompt=True))
        text = "\n".join(filter(None, written))
        # Some tokenizers add runs of white space or digits, which mark nothing.
        added = (token.content for token in pretrained.added_tokens_decoder.values())
        return {token for token in added if token in text and _is_bracketed(token)}

    @cached_property
    def _turn_marks(self) -> set[str]:
        """Those that stay text in any message. Prompts for thoughts and calls spell the others."""
        return self.written_marks - (self.marks - table.TURN_MARKS) - _RESULT_MARKS

    @cached_property
    def takes_chats(self) -> bool:
        return self._shows(["user"], {})

    @cached_property
    def takes_pairs(self) -> bool:
        return self._shows(_PAIR, {})

    def render(self, turns: list[Turn], tools: ToolUse | None, options: PromptOptions) -> str:
        variables = self._variables(options)
        turns = self._with_accepted_system(list(map(self._with_accepted_parts, turns)))
        # Nobody types a mark into a tool's result on purpose.
        turns = [
            self._escaped(turn, self.written_marks) if turn["role"] == "tool" else turn
            for turn in turns
        ]
        continues = bool(options.continue_final_message)
        ends_in_calls = "tool_calls" in turns[-1]
        turns, declared = self.call_format.prompt(turns, tools)
        turns = self._in_accepted_order(turns)
        if continues and (ends_in_calls or "tool_calls" in turns[-1]):  # joined, it may gain some
            raise RequestError(
                "The last message has tool calls, so a reply cannot continue its text. Add the "
                "calls' results after it."
            )
        opens_turn = options.add_generation_prompt and not continues
        prompt = self._apply(turns, declared, variables, opens_turn=opens_turn, continues=continues)
        if self._filler in prompt:
            return prompt.replace(self._written_filler, "").replace(self._filler, "")
        return prompt

    def check(self, model: str) -> None:
        """Refuses a template that cannot write a plain chat, with an image if the model sees."""
        images = self._processors.image
        parts = [{"type": IMAGE}] if images else []
        turn = {"role": "user", "content": [*parts, text_part(_TRIAL)]}
        try:
            prompt = self._apply([turn], None, {})
            if _TRIAL not in prompt or (images and prompt.count(images.placeholder) != 1):
                raise RequestError("It leaves out the text, or does not place the image once.")
        except RequestError as error:
            raise ModelError(
                f"The chat template of {model} cannot write a plain chat. {error} Give the base "
                "model's template with --chat-template."
            ) from None
        if images and self._takes_strings and not images.is_always_inline:
            logger.warning(
                f"The chat template of {model} knows no images, so each is written into its "
                f"message as {self._inline(IMAGE)!r}. --chat-template gives another."
            )

    def expectation(
        self, prompt: str, tools: ToolUse | None, options: PromptOptions
    ) -> Expectation:
        """What to expect of the reply to a prompt that `render` wrote."""
        continues = bool(options.continue_final_message)
        form = self.reasoning_format
        is_asked_to_think = self._variables(options).get(
            "enable_thinking", not form.is_off_by_default
        )
        return Expectation(
            thinking=self._may_think and form.is_opened_by(prompt),
            may_think=self._may_think,
            tools=tools,
            call_format=self.call_format,
            reasoning_format=form.after(prompt),
            continues=continues,
            may_think_first=form.precedes_grammar and bool(is_asked_to_think) and not continues,
            marks_are_tokens=bool(self.mark_tokens),
        )

    def _variables(self, options: PromptOptions) -> dict[str, Any]:
        variables = options.chat_template_kwargs or {}
        if not isinstance(variables, Mapping):
            raise RequestError("chat_template_kwargs must be an object.")
        reserved = sorted(self._reserved & variables.keys())
        if reserved:
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}.")
        return {**self._effort_variables(options.reasoning_effort), **variables}

    def _with_accepted_parts(self, turn: Turn) -> Turn:
        if any(part["type"] == THINKING for part in turn["content"]):
            if not self._may_think:
                raise RequestError(
                    "A system message has a thinking part, but this model does not think."
                )
            if self.reasoning_format.label:
                raise RequestError("This model takes no thinking part in a system message.")
        turn = self.reasoning_format.with_thoughts_as_text(turn)
        if turn["role"] in self._string_roles:
            return {**turn, "content": _with_newlines(turn["content"])}
        return turn

    def _with_accepted_system(self, turns: list[Turn]) -> list[Turn]:
        has_later_system = any(turn["role"] == "system" for turn in turns[1:])
        if has_later_system and not self._takes_later_system:
            turns = with_one_system_turn(turns)
        if [turn["role"] for turn in turns] == ["system"] and self._drops_lone_system:
            return [{**turns[0], "role": "user"}]
        return turns

    def _in_accepted_order(self, turns: list[Turn]) -> list[Turn]:
        """It follows the call format's changes, which may make a tool's result a user's turn."""
        for role in self._alternating_roles:
            turns = with_runs_joined(turns, role)
        if self._refuses_user_after_result:
            turns = with_answers_to_results(turns, self._filler_turn)
        return turns

    def _apply(
        self,
        turns: list[Turn],
        declared: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
        *,
        opens_turn: bool = True,
        continues: bool = False,
    ) -> str:
        try:
            prompt = self._write(
                self._escaped(turns, self._turn_marks),
                tools=self._escaped(declared, self._turn_marks),
                add_generation_prompt=opens_turn,
                continue_final_message=continues,
                **self._escaped(variables, self._turn_marks),
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"{error!s:.300}"
            raise RequestError(f"The model's chat template refused the messages: {cause}") from None
        placeholders = [each.placeholder for each in self._processors.by_kind.values()]
        return self.call_format.finished(prompt, placeholders)

    def _write(self, turns: list[Turn], /, **keywords: Any) -> str:
        uses_tools = keywords.get("tools") or has_calls(turns)
        for_tools = self.call_format.template if uses_tools else None
        return self._pretrained.apply_chat_template(
            [{**turn, "content": self._content(turn)} for turn in turns],
            chat_template=for_tools or self._source,
            tokenize=False,
            **keywords,
        )

    def _shows(self, roles: list[str], variables: Mapping[str, Any]) -> bool:
        """Whether the template writes a trial conversation with these roles, whole and in order."""
        turns = _trial_turns(roles)
        try:
            prompt = self._apply(*self.call_format.prompt(turns, None), variables)
        except RequestError:
            return False
        places = [prompt.find(part["text"]) for turn in turns for part in turn["content"]]
        return -1 not in places and places == sorted(places)

    @cached_property
    def _takes_later_system(self) -> bool:
        """Qwen3.5's template refuses a system message after the first. Qwen3-VL's leaves it out."""
        return self._shows(["system", "system", "user", "assistant", "system", "user"], {})

    @cached_property
    def _drops_lone_system(self) -> bool:
        """Gemma 3's template writes a system message only as the start of the user's."""
        with suppress(RequestError):
            return _TRIAL not in self._apply(
                [{"role": "system", "content": [text_part(_TRIAL)]}], None, {}
            )
        return False

    @cached_property
    def _alternating_roles(self) -> list[str]:
        """Those of which the template takes one turn, but not two in a row."""
        trials = {"user": ["user"], "assistant": ["user", "assistant"]}
        return [
            role
            for role, roles in trials.items()
            if self._shows(roles, {}) and not self._shows([*roles, role], {})
        ]

    @cached_property
    def _refuses_user_after_result(self) -> bool:
        """Ministral 3's template does, though Mistral's own encoder takes that order."""
        roles = _TRIAL_ROLES["tool"]
        takes_answer = self._shows([*roles, "assistant", "user"], {})
        return takes_answer and not self._shows([*roles, "user"], {})

    @property
    def _filler_turn(self) -> Turn:
        return {"role": "assistant", "content": [text_part(self._filler)]}

    @cached_property
    def _written_filler(self) -> str:
        """The filler's turn with its marks. Left in, it would show the model an empty reply."""
        before = _trial_turns(["user"])
        start = self._apply(before, None, {}, opens_turn=False)
        whole = self._apply([*before, self._filler_turn], None, {}, opens_turn=False)
        return whole.removeprefix(start)

    @cached_property
    def _efforts(self) -> list[str]:
        """The values of `reasoning_effort` that the template does not refuse."""
        return [
            effort
            for effort in EFFORTS
            if self._shows(["user"], {"enable_thinking": True, "reasoning_effort": effort})
        ]

    def _effort_variables(self, effort: Any) -> dict[str, Any]:
        if effort in (None, ""):
            return {}
        name = effort.lower() if isinstance(effort, str) else None
        if name in NO_EFFORT:
            return {"enable_thinking": False, "reasoning_effort": "none"}
        if name is None or name not in EFFORTS:
            known = ", ".join(NO_EFFORT + EFFORTS)
            raise RequestError(f"reasoning_effort is one of {known}, not {effort!r:.40}.")
        nearest = nearest_effort(name, self._efforts or EFFORTS)
        return {"enable_thinking": True, "reasoning_effort": nearest}

    @cached_property
    def _takes_strings(self) -> bool:
        """Whether a message's content must be one string, as for any text-only model."""
        images = self._processors.image
        if images is None or images.is_always_inline:
            return True
        return not self._places(IMAGE, images.placeholder)

    @cached_property
    def _string_roles(self) -> set[str]:
        """Those whose content must be one string. Some templates take parts only from the user."""
        texts = ["Trial\nmessage.", "Other\nmessage."]  # a printed list would escape the newlines
        if self._takes_strings:
            is_rerankers = _TRIAL not in self._trial("user", _TRIAL)
            wants_parts = is_rerankers and self._shows_parts("query", texts)
            return set() if wants_parts else {"user", *_TRIAL_ROLES, *_PAIR}
        return {
            role
            for role in _TRIAL_ROLES
            if not self._shows_parts(role, texts) and texts[0] in self._trial(role, texts[0])
        }

    def _shows_parts(self, role: str, texts: list[str]) -> bool:
        """A tool's result may have images too, which Gemma 4's first template leaves out."""
        parts = list(map(text_part, texts))
        if role == "tool" and (images := self._processors.image):
            parts.append({"type": IMAGE})
            texts = [*texts, images.placeholder]
        prompt = self._trial(role, parts)
        return all(text in prompt for text in texts)

    def _trial(self, role: str, content: list[Part] | str) -> str:
        """A prompt that has this content in a turn of this role. It is empty if that is refused."""
        turns = [
            {**turn, "content": content} if turn["role"] == role else turn
            for turn in _trial_turns(_PAIR if role in _PAIR else _TRIAL_ROLES.get(role, [role]))
        ]
        try:
            return self._pretrained.apply_chat_template(
                turns, chat_template=self._source, tokenize=False
            )
        except Exception:  # a template is a program, and may raise anything
            return ""

    @cached_property
    def _unplaced_kinds(self) -> set[str]:
        """The kinds of media for which the template has no placeholder."""
        by_kind = self._processors.by_kind
        return {kind for kind in by_kind if not self._places(kind, by_kind[kind].placeholder)}

    def _inline(self, kind: str) -> str:
        """The text that stands for media where the template writes no placeholder."""
        processor = self._processors.by_kind[kind]
        return processor.inline or processor.placeholder

    def _places(self, kind: str, placeholder: str) -> bool:
        """Whether the template writes this placeholder for a part of this kind."""
        return placeholder in self._trial("user", [{"type": kind}, text_part(_TRIAL)])

    def _content(self, turn: Turn) -> list[Part] | str:
        """A message's content in the form that the template takes."""
        is_string = turn["role"] in self._string_roles
        parts = []
        for part in turn["content"]:
            kind = part["type"]
            if kind != "text" and (is_string or kind in self._unplaced_kinds):
                part = text_part(self._inline(kind))
            parts.append(part)
        return "".join(part["text"] for part in parts) if is_string or not parts else parts

    def _escaped(self, value: Any, marks: Collection[str]) -> Any:
        if isinstance(value, Mapping):
            return {self._escaped(k, marks): self._escaped(v, marks) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item, marks) for item in value]
        return self._escape(value, marks) if isinstance(value, str) else value


def _trial_turns(roles: list[str]) -> list[Turn]:
    """A tool's result answers a call, which is all of the turn before it."""
    turns: list[Turn] = []
    for number, role in enumerate(roles):
        turn: Turn = {"role": role, "content": [text_part(f"Trial message {number}.")]}
        if role == "tool":
            turns[-1] |= {"content": [], "tool_calls": [_TRIAL_CALL]}
            turn["tool_call_id"] = _TRIAL_CALL["id"]
        turns.append(turn)
    return turns


def _is_bracketed(token: str) -> bool:
    return len(token) > 2 and token[0] in "<[" and token[-1] in ">]"


def _with_newlines(parts: list[Part]) -> list[Part]:
    """The parts with a newline between each two texts that have no image between them."""
    spaced = []
    after_text = False
    for part in parts:
        if part.get("text") and after_text:
            spaced.append(text_part("\n"))
        if part.get("text") != "":
            after_text = "text" in part
        spaced.append(part)
    return spaced
