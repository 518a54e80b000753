"""Which formats a chat template's source shows. The first row whose signs are all in it wins."""

from jaxmm.chat.formats import gemma_marks, glm_calls, mistral_calls
from jaxmm.chat.formats.calls import CallFormat
from jaxmm.chat.formats.gemma_calls import GemmaCalls
from jaxmm.chat.formats.json_calls import JsonCalls, PromptedJsonCalls
from jaxmm.chat.formats.reasoning import THINK_TAGS, ReasoningFormat
from jaxmm.chat.formats.xml_calls import XmlCalls

_CALL_FORMATS: tuple[tuple[tuple[str, ...], CallFormat], ...] = (
    ((gemma_marks.CALL_START, gemma_marks.QUOTE), GemmaCalls()),
    (("<tool_call>", "<function="), XmlCalls()),
    (("<tool_call>", "<arg_key>"), glm_calls.GlmCalls()),
    (("<tool_call>",), JsonCalls()),
    (("[TOOL_CALLS]", "[ARGS]"), mistral_calls.MistralCalls()),
    (("[TOOL_CALLS]",), mistral_calls.MistralListCalls()),
    (("[SYSTEM_PROMPT]", "[INST]"), mistral_calls.UntemplatedMistralCalls()),
)
_GLM_THOUGHT = ReasoningFormat("<think>", "</think>", precedes_grammar=True)
_GEMMA_THOUGHT = ReasoningFormat(
    gemma_marks.THOUGHT_START,
    gemma_marks.THOUGHT_END,
    precedes_grammar=True,
    is_off_by_default=True,
    label="thought",
)
_REASONING_FORMATS: tuple[tuple[tuple[str, ...], ReasoningFormat], ...] = (
    ((gemma_marks.THOUGHT_START, gemma_marks.THOUGHT_END), _GEMMA_THOUGHT),
    (("[gMASK]", "<think>"), _GLM_THOUGHT),
    # GLM-4.1V always thinks, but its template has no mark of that.
    (
        ("[gMASK]", "<|begin_of_video|>"),
        _GLM_THOUGHT._replace(answer_marks=("<answer>", "</answer>")),
    ),
    (("<think>",), THINK_TAGS),
    (("[THINK]",), ReasoningFormat("[THINK]", "[/THINK]", precedes_grammar=True, is_inline=True)),
)
# Where one of these is a token, the model knows it, even if its template never writes it.
TURN_MARKS = frozenset((*glm_calls.TURN_MARKS, *mistral_calls.TURN_MARKS, *gemma_marks.ALL))
# These end a reply if the template writes them, even if the model's files do not list them.
END_MARKS = gemma_marks.ENDS
# These count only as tokens. One that has no place in a thought or a call gives way to its text.
TOKEN_MARKS = {**dict.fromkeys(gemma_marks.IN_REPLIES, ""), gemma_marks.QUOTE: '"'}


def call_format_of(template: str) -> CallFormat:
    return _first_shown(_CALL_FORMATS, template) or PromptedJsonCalls()


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    """None if the model does not think."""
    return _first_shown(_REASONING_FORMATS, template)


def _first_shown[Format](
    rows: tuple[tuple[tuple[str, ...], Format], ...], template: str
) -> Format | None:
    return next((form for signs, form in rows if all(sign in template for sign in signs)), None)
