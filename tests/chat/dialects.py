"""Tokenizers and short templates of our own, with GLM's and Mistral's marks and rules."""

from functools import cache
from types import SimpleNamespace

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from jaxmm.chat.history import with_argument_objects
from jaxmm.chat.limits import TemplateBudget
from jaxmm.chat.messages import parse_prompt
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.chat.tools import parse_tools
from jaxmm.media.processors import Processors
from jaxmm.params import PromptOptions

END = 256
GLM_TURNS = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
MISTRAL_TURNS = [
    *("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]"),
    *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    *("[CALL_ID]", "[TOOL_CONTENT]"),
]
# Mistral's marks are all special tokens. GLM's are special only if they mark a turn.
SPECIAL = ["</s>", "<s>", "<img>", *GLM_TURNS, *MISTRAL_TURNS, "[THINK]", "[/THINK]"]
ORDINARY = [
    *("<think>", "</think>", "<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>"),
    *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<tool_response>", "</tool_response>"),
]

PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.get('text', '<img>') }}{% endfor %}{% endif %}"
)
# It takes parts only from the user, and leaves out a role that it does not know.
GLM_41V = (
    "[gMASK]{# <|begin_of_video|> #}{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>"
    "{% if m.role == 'user' %}" + PARTS + "{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
GLM_45V = (
    "[gMASK]{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'tool' %}"
    "<|observation|>{{ m.content }}{% else %}<|{{ m.role }}|>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    + PARTS
    + "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key>"
    "<arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>{% endfor %}{% endif %}{% endfor %}"
)


def mistral(calls, result_id="", note=""):
    """Users and answers must alternate, and ids must have nine characters."""
    return (
        note + "{% set last = namespace(role='assistant') %}{% for m in messages %}"
        "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{{ raise_exception('Alternate.') if m.role == last.role }}{% set last.role = m.role %}"
        "{% endif %}{% for call in m.tool_calls %}"
        "{{ raise_exception('Bad id.') if call.id | length != 9 }}{% endfor %}"
        "{% if m.role == 'system' %}[SYSTEM_PROMPT]"
        "{{ m.content if m.content is string else m.content[0].text }}[/SYSTEM_PROMPT]"
        "{% elif m.role == 'user' %}[INST]" + PARTS + "[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]" + result_id + "{{ m.content }}[/TOOL_RESULTS]"
        "{% else %}" + PARTS + calls + "</s>{% endif %}{% endfor %}"
    )


NAMED = (
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]"
    "{{ call.function.arguments | tojson }}{% endfor %}"
)
MINISTRAL = mistral(NAMED)
MINISTRAL_REASONING = mistral(NAMED, note="{# [THINK] #}")
MISTRAL_LIST = mistral(
    "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='id') | join(',') }}"
    "{% endif %}",
    result_id="{{ m.tool_call_id }}[TOOL_CONTENT]",
)
MISTRAL_NO_TOOLS = mistral("").replace("TOOL_RESULTS", "UNKNOWN")


@cache
def tokenizer_of(template, *, spelled=False, placeholder="<img>"):
    """Its first ids are bytes. With `spelled`, no mark is a token."""
    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL[:3] if spelled else SPECIAL)
    backend.add_tokens([] if spelled else [AddedToken(mark, normalized=False) for mark in ORDINARY])
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    return Tokenizer(pretrained, template, Processors(images(placeholder)))


def images(placeholder):
    """As much of an image processor as a chat template asks for."""
    return SimpleNamespace(
        kind="image",
        placeholder=placeholder,
        token="<img>",
        inline=None,
        is_always_inline=False,
        stop_tokens=(),
        tokenize_apart=False,
    )


def rendered(tokenizer, messages, **given):
    """The prompt's text, in which typed marks are still broken up, and what it leads to expect."""
    options = PromptOptions(**given)
    budget = TemplateBudget(10**6, 0)
    turns = [with_argument_objects(turn, budget) for turn in parse_prompt(messages).turns]
    tools = parse_tools(options)
    text = tokenizer.template.render(turns, tools, options)
    return text, tokenizer.template.expectation(text, tools, options)
