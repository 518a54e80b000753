"""A tokenizer and short templates of our own, with Gemma's marks and its templates' habits."""

from functools import cache

import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.media.processors import Processors
from tests.chat.dialects import images

Q = '<|"|>'
MARKS = [
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", Q),
    *("<|tool_response>", "<tool_response|>", "<|tool>", "<tool|>", "<|think|>"),
]
GEMMA_3_MARKS = ["<start_of_turn>", "<end_of_turn>"]

# As in Gemma 4's first template, a message's text follows its calls' results and ends the turn.
# A result loses its images, and a parameter named "type" is not declared.
GEMMA_4 = """
{%- macro value(x) -%}
    {%- if x is string %}<|"|>{{ x }}<|"|>
    {%- elif x is mapping %}{{ '{' }}
        {%- for key, inner in x | dictsort %}{{ key }}:{{ value(inner) }}{{ ',' if not loop.last }}
        {%- endfor %}}
    {%- elif x is sequence %}[{% for y in x %}{{ value(y) }}{{ ',' if not loop.last }}{% endfor %}]
    {%- else %}{{ x | tojson }}{% endif -%}
{%- endmacro -%}
{%- macro text(m, image) -%}
    {%- if m.content is string %}{{ m.content }}
    {%- else %}{% for part in m.content %}{{ part.get('text', image) }}{% endfor %}{% endif -%}
{%- endmacro -%}
{{- '<|think|>' if enable_thinking }}
{%- for tool in tools or [] %}<|tool>{{ tool.function.name }}
    {%- for key in (tool.function.parameters or {}).get('properties', []) if key != 'type' %}
        {{- ' ' + key }}
    {%- endfor %}<tool|>
{%- endfor %}
{%- set ns = namespace(role='', is_open=false) %}
{%- for m in messages %}{% if m.role != 'tool' %}
    {%- set goes_on = m.role == 'assistant' and ns.role == 'assistant' %}
    {%- set ns.role, ns.is_open = m.role, false %}
    {%- if not goes_on %}<|turn>{{ m.role | replace('assistant', 'model') + '\n' }}{% endif %}
    {%- if m.tool_calls and m.reasoning_content %}
        {{- '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' }}
    {%- endif %}
    {%- for call in m.tool_calls %}
        {{- '<|tool_call>call:' + call.function.name + value(call.function.arguments) }}<tool_call|>
    {%- endfor %}
    {%- for result in messages[loop.index:] if m.tool_calls %}
        {%- if result.role != 'tool' %}{% break %}{% endif %}{% set ns.is_open = true %}
        {{- '<|tool_response>response:' + result.get('name', 'unknown') }}
        {{- value({'value': text(result, '')}) }}<tool_response|>
    {%- endfor %}
    {{- text(m, '<img>') }}{{ '<turn|>\n' if m.content or not ns.is_open }}
{%- endif %}{% endfor %}
{%- if add_generation_prompt and not ns.is_open %}{{ '<|turn>model\n' }}{% endif %}
""".strip()
# Gemma 4's later template opens the thought after a result.
GEMMA_4_OPENING = GEMMA_4 + "{{ '<|channel>thought\n' if ns.is_open and enable_thinking }}"
GEMMA_3 = (
    "{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% for m in messages[1 if system else 0 :] %}"
    "{{ raise_exception('Roles must alternate.') if (m.role == 'user') != loop.index is odd }}"
    "<start_of_turn>{{ m.role | replace('assistant', 'model') + '\n' }}"
    "{{ (system if system is string else system[0].text) + '\n\n' if system and loop.first }}"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}"
    "{% for part in m.content %}{{ part.get('text', '<img>') | trim }}{% endfor %}{% endif %}"
    "<end_of_turn>{{ '\n' }}{% endfor %}{{ '<start_of_turn>model\n' if add_generation_prompt }}"
)


@cache
def gemma_tokenizer(template=GEMMA_4, placeholder="<img>", *, spelled=False):
    """Its first ids are bytes, and the next ends a text. With `spelled`, no mark is a token."""
    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<bos>", "<img>"])
    backend.add_special_tokens([] if spelled else MARKS + GEMMA_3_MARKS)
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>"
    )
    return Tokenizer(pretrained, template, Processors(images(placeholder)))


def written(value):
    """A value as Gemma 4 writes it."""
    match value:
        case str():
            return Q + value + Q
        case dict():
            keys = sorted(value, key=str.lower)
            return "{" + ",".join(f"{key}:{written(value[key])}" for key in keys) + "}"
        case list():
            return "[" + ",".join(map(written, value)) + "]"
    return "null" if value is None else str(value).lower()


def call(name, arguments):
    return f"<|tool_call>call:{name}{written(arguments)}<tool_call|>"


def thought(text):
    return f"<|channel>thought\n{text}\n<channel|>"
