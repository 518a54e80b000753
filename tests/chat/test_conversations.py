"""Histories as real clients send them, with templates of our own and the published ones."""

import json

import pytest
from transformers import AutoTokenizer

from jaxmm import RequestError
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.qwen.processor import QwenProcessor
from tests.chat.test_template import builder_of
from tests.support import DATA, SHARED, TOOLS, build, needs_shared, noise, user

QWEN = DATA / "tiny-qwen3-vl"
PARTS = "{% for part in turn.content %}{{ part.get('text', '<|image_pad|>') }}{% endfor %}"
TURN = (
    "{{ turn.role }}:{% if turn.reasoning_content %}({{ turn.reasoning_content }}){% endif %}"
    + PARTS
    + "{% for call in turn.tool_calls %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
    "{% endfor %};"
)
EVERY_TURN = "{% for turn in messages %}" + TURN + "{% endfor %}"
LATER_SYSTEM = "{% for turn in messages %}{% if turn.role == 'system' and not loop.first %}"
REFUSES = LATER_SYSTEM + "{{ raise_exception('No.') }}{% endif %}" + TURN + "{% endfor %}"
LEAVES_OUT = LATER_SYSTEM + "{% else %}" + TURN + "{% endif %}{% endfor %}"
MOVES = EVERY_TURN.replace("messages", "messages if turn.role == 'system'") + EVERY_TURN.replace(
    "messages", "messages if turn.role != 'system'"
)
ALTERNATES = REFUSES.replace(
    "turn.role == 'system' and not loop.first", "not loop.first and turn.role == loop.previtem.role"
)
THREE_EFFORTS = EVERY_TURN + (
    "{% if enable_thinking %}{% if reasoning_effort not in ['low', 'medium', 'xhigh'] %}"
    "{{ raise_exception('No.') }}{% endif %}{{ reasoning_effort }}<think>{% endif %}"
)


@pytest.fixture(scope="module")
def prompt_of():
    pretrained = AutoTokenizer.from_pretrained(QWEN)
    processor = QwenProcessor(ModelFolder(QWEN))

    def prompt_of(template, messages, **options):
        builder = PromptBuilder(
            Tokenizer(pretrained, template, Processors(processor)),
            Processors(processor),
            9999,
            99,
            {},
        )
        return builder.tokenizer.decode(build(builder, messages, **options).token_ids)

    return prompt_of


def published(file):
    text = (SHARED / "model-configs" / file).read_text()
    return json.loads(text)["chat_template"] if file.endswith(".json") else text


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(name, arguments):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [*user("Hi"), said("assistant", None, tool_calls=[call]), said("tool", "Failed.")]


PAST_CALLS = [
    ("now", '{"city": "Os', 'now unparsed_arguments={"city": "Os'),
    ("now", "null", "now"),
    ("now", None, "now"),
    ("now", " ", "now"),
    ("now", "[1]", "now unparsed_arguments=[1]"),
    ("now", '{"a": "\\ud800"}', "now a=\ufffd"),
    ("now", "[" * 200 + "]" * 200, "now unparsed_arguments=" + "[" * 200 + "]" * 200),
    ("take note", '{"a": 1}', "take note a=1"),
]


@pytest.mark.parametrize(("name", "arguments", "shown"), PAST_CALLS, ids=range(len(PAST_CALLS)))
def test_any_past_call_is_rendered(prompt_of, name, arguments, shown):
    prompt = prompt_of(EVERY_TURN, called(name, arguments), tools=TOOLS)
    assert prompt == f"user:Hi;assistant:<tool_call>{shown};tool:Failed.;"


@needs_shared
@pytest.mark.parametrize(
    "file",
    [
        "Qwen3.5-0.8B/chat_template.jinja",
        "Qwen3-VL-4B-Instruct/chat_template.json",
        "Qwen2.5-VL-7B-Instruct/chat_template.json",
    ],
)
def test_published_templates_render_any_past_call_and_every_system_message(prompt_of, file):
    for name, arguments, _ in PAST_CALLS:
        assert name in prompt_of(published(file), called(name, arguments))
    prompt = prompt_of(
        published(file), [said("system", "A."), said("developer", "B."), *user("Hi")]
    )
    between = "<|im_end|>\n<|im_start|>system\n" if "2.5" in file else "\n\n"
    assert prompt.startswith(f"<|im_start|>system\nA.{between}B.<|im_end|>\n<|im_start|>user")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (EVERY_TURN, "system:A;system:B;user:Hi;system:C;"),
        (REFUSES, "system:A\n\nB;user:Hi;user:C;"),
        (LEAVES_OUT, "system:A\n\nB;user:Hi;user:C;"),
        (MOVES, "system:A\n\nB;user:Hi;user:C;"),
        (ALTERNATES, "system:A\n\nB;user:Hi\n\nC;"),
    ],
    ids=["takes all", "refuses", "leaves out", "moves", "alternates"],
)
def test_a_later_system_message_stays_in_its_place(prompt_of, template, expected):
    messages = [said("system", "A"), said("developer", "B"), *user("Hi"), said("system", "C")]
    assert prompt_of(template, messages) == expected


def calling(*names):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return said("assistant", None, tool_calls=calls)


def result(name, content=None):
    return said("tool", content or name.upper(), tool_call_id=name)


@pytest.mark.parametrize(
    ("messages", "shown"),
    [
        ([calling("a", "b"), result("b"), result("a")], "tool:A;tool:B;"),
        ([calling("a"), calling("b"), result("b"), result("a")], "tool:A;tool:B;"),
        ([calling("a", "b"), result("b"), *user("Go"), result("a")], "tool:A;user:Go;tool:B;"),
        ([calling("a", "b", "c"), result("b")], ";tool:;tool:B;"),
        ([calling("a", "b"), result("y"), result("x")], "tool:Y;tool:X;"),
        ([calling("a", "a"), result("a", "2"), result("a", "1")], "a;tool:2;tool:1;"),
    ],
    ids=["swapped", "two turns", "apart", "passed over", "other ids", "same ids"],
)
def test_results_are_in_the_order_of_their_calls(prompt_of, messages, shown):
    assert prompt_of(EVERY_TURN, [*user("Hi"), *messages]).endswith(shown)


def test_a_result_takes_its_images_along():
    first, second = (
        result(name, user(noise(64, 64, seed))[0]["content"]) for seed, name in enumerate("ab")
    )
    qwen = builder_of(QWEN)
    swapped, in_order = (
        [image.digest for image in build(qwen, [calling("a", "b"), *results]).images]
        for results in ([second, first], [first, second])
    )
    assert swapped == in_order and len(set(swapped)) == 2


def test_a_call_in_the_last_message_is_rendered_or_refused(prompt_of):
    messages = [*user("Hi"), {**calling("now"), "content": "Wait."}]
    assert prompt_of(EVERY_TURN, messages).endswith("Wait.<tool_call>now;")
    with pytest.raises(RequestError, match="last message has tool calls"):
        prompt_of(EVERY_TURN, messages, continue_final_message=True)


@needs_shared
@pytest.mark.parametrize(
    "file", ["Qwen3.5-0.8B/chat_template.jinja", "Qwen3-VL-4B-Instruct/chat_template.json"]
)
def test_published_templates_keep_a_last_call_and_a_later_system_message(prompt_of, file):
    template = published(file)
    assert "get_time" in prompt_of(template, [*user("Hi"), calling("get_time")])
    messages = [said("system", "A."), *user("B."), said("assistant", "C."), said("developer", "D.")]
    prompt = prompt_of(template, messages)
    assert prompt.startswith("<|im_start|>system\nA.<|im_end|>\n<|im_start|>user\nB.")
    assert "C.<|im_end|>\n<|im_start|>user\nD.<|im_end|>" in prompt


THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
REFUSAL = {"type": "refusal", "refusal": "No."}


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (said("assistant", [THOUGHT, REFUSAL]), "(Hm.)No."),
        (said("assistant", [THOUGHT]), "(Hm.)"),
        (said("assistant", [THOUGHT], reasoning="Hm."), "(Hm.)"),
        (said("assistant", None, refusal="No."), "No."),
    ],
)
def test_an_assistants_thinking_and_refusal_are_accepted(prompt_of, message, shown):
    assert prompt_of(EVERY_TURN, [message]) == f"assistant:{shown};"


def test_adjacent_texts_get_a_newline_only_from_a_template_that_takes_strings(prompt_of):
    assert prompt_of(EVERY_TURN, user("a", "b")) == "user:ab;"
    text_only = PromptBuilder(Tokenizer.of_bytes(Processors()), Processors(), 512, 0, {})
    assert bytes(build(text_only, user("a", "", "b")).token_ids) == b"user: a\nbassistant:"
    phi3 = builder_of(DATA / "tiny-phi3-vision")
    image = noise(32, 32)
    parts = build(phi3, user("a", "b", image, "c", "d"))
    assert parts.token_ids == build(phi3, user("a\nb", image, "c\nd")).token_ids


EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "MAX": "xhigh"}


def test_an_effort_becomes_the_templates_nearest(prompt_of):
    for effort, nearest in EFFORTS.items():
        prompt = prompt_of(THREE_EFFORTS, user("Hi"), reasoning_effort=effort)
        assert prompt == f"user:Hi;{nearest}<think>"
    for effort in ("off", "none"):
        assert prompt_of(THREE_EFFORTS, user("Hi"), reasoning_effort=effort) == "user:Hi;"
    own = {"chat_template_kwargs": {"enable_thinking": False}}
    assert prompt_of(THREE_EFFORTS, user("Hi"), reasoning_effort="high", **own) == "user:Hi;"
    with pytest.raises(RequestError, match="reasoning_effort is one of none, off, minimal"):
        prompt_of(THREE_EFFORTS, user("Hi"), reasoning_effort="disabled")


@needs_shared
def test_efforts_with_qwen3_8s_template(prompt_of):
    template = published("Qwen3.8-27B-MLX-4bit/chat_template.jinja")
    for effort, nearest in EFFORTS.items():
        direct = prompt_of(template, user("Hi"), chat_template_kwargs={"reasoning_effort": nearest})
        assert prompt_of(template, user("Hi"), reasoning_effort=effort) == direct
    off = prompt_of(template, user("Hi"), reasoning_effort="off")
    assert off.endswith("<think>\n\n</think>\n\n")
