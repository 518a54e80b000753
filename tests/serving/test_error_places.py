"""An error names a part by its place in what the client sent, whatever jaxmm made of that."""

import pytest

DAMAGED = "data:image/png;base64,AAAA"
BILLING = {"role": "system", "content": "x-anthropic-billing-header: 1"}
CALL = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
BLOCKS = [
    {"type": "tool_result", "tool_use_id": "a", "content": "Nothing."},
    {"type": "image", "source": {"type": "url", "url": DAMAGED}},
]
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            BILLING,
            {"role": "user", "content": [{"type": "image_url", "image_url": DAMAGED}]},
        ]
    },
    "/v1/messages": {
        "system": "Be brief.",
        "max_tokens": 1,
        "messages": [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": [CALL]},
            {"role": "user", "content": BLOCKS},
        ],
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": [{"type": "input_image", "image_url": DAMAGED}]}],
    },
}


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("/v1/chat/completions", "messages[1].content[0]"),
        ("/v1/messages", "messages[2].content[1]"),
        ("/v1/responses", "input[0].content[0]"),
    ],
)
def test_a_damaged_image_is_named_as_it_was_sent(http, path, place):
    response = http.post(path, json={"model": "tiny", **BODIES[path]})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{place}: ")
