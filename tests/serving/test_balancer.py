"""Which replica a body goes to."""

import asyncio
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import JSONResponse

from jaxmm.intake.backlog import Backlog
from jaxmm_serving.admission import QueueLimits
from jaxmm_serving.guards import guarded
from jaxmm_serving.replicas import balancer as balancer_module
from jaxmm_serving.replicas import front
from jaxmm_serving.replicas.balancer import Balancer
from jaxmm_serving.replicas.prefixes import prefixes_of
from jaxmm_serving.reporting.counts import RouteNames
from jaxmm_serving.reporting.reporter import Reporter

RULES = "Follow the house rules. " * 2000
FOUR = range(4)
QUEUE = 4096


def chat(image, turns):
    picture = {"type": "image_url", "image_url": {"url": f"data:,{image}"}}
    messages = [
        {"role": "system", "content": RULES},
        {"role": "user", "content": [{"type": "text", "text": "Describe it."}, picture]},
    ]
    for _ in range(turns):
        messages += [{"role": "assistant", "content": "A."}, {"role": "user", "content": "More."}]
    return {"messages": [*messages, {"role": "system", "content": f"It is turn {turns}."}]}


def responses(task, turns):
    items = [{"role": "user", "content": text} for text in ("The project's notes.", f"Do {task}.")]
    for turn in range(turns):
        items += [
            {"type": "function_call", "call_id": f"{turn}", "name": "run", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"{turn}", "output": "Done."},
        ]
    return {"instructions": RULES, "input": items}


def messages(task, turns):
    """As in Claude Code, the billing line changes and only the last message is marked."""
    billing = f"x-anthropic-billing-header: turn={turns};"
    blocks = [{"type": "text", "text": text} for text in (billing, RULES)]
    texts = [f"Do {task}.", *["Done.", "More."] * turns]
    sent = [
        {"role": ("user", "assistant")[number % 2], "content": text}
        for number, text in enumerate(texts)
    ]
    mark = {"type": "ephemeral", "ttl": "1h"}
    sent[-1]["content"] = [{"type": "text", "text": texts[-1], "cache_control": mark}]
    return {"system": f"{billing}\n{RULES}" if turns % 2 else blocks, "messages": sent}


def completion(task, turns):
    return {"prompt": RULES + f"Do {task}. " * 20 + "More. " * 20 * turns}


def token_ids(task, turns):
    return {"prompt": [[1] * 500 + [task] * 100 + [2] * 100 * turns]}


def lightllm(image, turns):
    images = [{"type": "base64", "data": f"{image + later}"} for later in range(1 + turns)]
    return {"inputs": "<image>" + "More. " * 20 * turns, "multimodal_params": {"images": images}}


def place(balancer, body, candidates=FOUR):
    return balancer.place(prefixes_of(body), candidates)


def send(balancer, body, candidates=FOUR):
    with place(balancer, body, candidates) as number:
        return number


@pytest.mark.parametrize("shape", [chat, responses, messages, completion, token_ids, lightllm])
def test_conversations_with_one_system_prompt_spread_out_and_then_stay(shape):
    balancer = Balancer(4, QUEUE)
    homes = {task: send(balancer, shape(task, 0)) for task in range(8)}
    assert Counter(homes.values()) == dict.fromkeys(FOUR, 2)
    for turns in range(1, 12):
        for task in (5, 0, 3, 6, 1):  # an order that taking turns would not reproduce
            assert send(balancer, shape(task, turns)) == homes[task]


def test_another_question_about_an_image_goes_where_the_image_is():
    def about(image, question):
        picture = {"type": "input_image", "image_url": f"data:,{image}"}
        parts = [picture, {"type": "input_text", "text": question}]
        return {"input": [{"role": "user", "content": parts}]}

    balancer = Balancer(4, QUEUE)
    homes = [send(balancer, about(image, "What?")) for image in FOUR]
    assert [send(balancer, about(image, "Why?")) for image in (2, 0)] == [homes[2], homes[0]]


def test_a_conversation_leaves_a_much_busier_replica_and_then_stays_on_its_new_one():
    balancer = Balancer(2, QUEUE)
    with ExitStack() as running:
        taken = [running.enter_context(place(balancer, chat(0, 0), [0, 1])) for _ in range(5)]
    assert taken == [0, 0, 0, 0, 1]
    assert send(balancer, chat(0, 1), [0, 1]) == 1


def test_no_request_goes_to_a_full_queue_while_another_has_room():
    balancer = Balancer(2, queue_length=2)
    with ExitStack() as running:
        taken = [running.enter_context(place(balancer, chat(0, 0), [0, 1])) for _ in range(4)]
    assert taken == [0, 0, 1, 1]


def test_a_flood_of_one_prompt_uses_every_replica():
    balancer = Balancer(4, QUEUE)
    with ExitStack() as running:
        loads = Counter(running.enter_context(place(balancer, chat(0, 3))) for _ in range(400))
    assert len(loads) == 4 and min(loads.values()) >= 75


def test_a_replica_that_is_down_gives_up_its_conversations():
    balancer = Balancer(4, QUEUE)
    assert send(balancer, chat(0, 0)) == 0
    assert send(balancer, chat(0, 1), [2]) == send(balancer, chat(0, 2)) == 2


def test_one_salts_prompts_do_not_steer_anothers():
    balancer = Balancer(4, QUEUE)
    assert [send(balancer, {**chat(0, 0), "cache_salt": salt}) for salt in "aba"] == [0, 1, 0]


def test_nor_does_a_salt_in_lightllms_parameters():
    balancer = Balancer(4, QUEUE)
    bodies = [{**lightllm(0, 0), "parameters": {"cache_salt": salt}} for salt in "aba"]
    assert [send(balancer, body) for body in bodies] == [0, 1, 0]


def test_one_keys_prompts_do_not_steer_anothers(monkeypatch):
    async def name_the_replica(socket, scope, body, send):
        await JSONResponse(socket)(scope, None, send)

    monkeypatch.setattr(front, "relay", name_the_replica)
    replicas = [SimpleNamespace(number=number, socket=number, is_up=True) for number in FOUR]
    backlog = Backlog(None)
    reporter = Reporter(RouteNames({}))
    relaying = front.Front(replicas, QUEUE, reporter)
    app = guarded(relaying, ["a", "b"], (), QueueLimits(), backlog, backlog, reporter)

    async def replica_for(key):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            url = "http://localhost/v1/chat/completions"
            return (await client.post(url, json=chat(0, 0), headers={"x-api-key": key})).json()

    assert [asyncio.run(replica_for(key)) for key in "aba"] == [0, 1, 0]


def test_the_prefixes_used_longest_ago_are_forgotten(monkeypatch):
    monkeypatch.setattr(balancer_module, "_MOST_PREFIXES", 2)
    balancer = Balancer(4, QUEUE)
    assert [send(balancer, completion(task, 0)) for task in (0, 1, 0, 2, 0, 1)] == [
        0,
        1,
        0,
        2,
        0,
        3,
    ]


@pytest.mark.parametrize(
    "odd", [None, 1, "\ud800" * 99, [], [None], [[{}]], {"type": [], "role": {}}]
)
def test_a_malformed_body_still_gets_a_replica(odd):
    bodies = [
        odd,
        {"messages": [{"content": [odd]}, odd]},
        {"inputs": "a", "multimodal_params": {"images": odd}},
    ]
    bodies += [
        dict.fromkeys([key, "system", "multimodal_params"], odd)
        for key in ("messages", "input", "prompt")
    ]
    assert all(send(Balancer(4, QUEUE), body) == 0 for body in bodies)
