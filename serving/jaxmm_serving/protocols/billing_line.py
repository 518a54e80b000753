"""Drops the line about billing with which Claude Code opens its system prompt.

The line changes from turn to turn, so with it the prefix cache would match almost nothing. Proxies
carry it into other protocols, so it is dropped from all of them.
"""

from typing import Any

from jaxmm.chat.messages import Placed, with_places

_START = "x-anthropic-billing-header:"


def without_billing_line(messages: list[Any]) -> list[Any]:
    """A message that holds nothing else is dropped too. What is malformed stays, to be refused."""
    kept = []
    for where, message in with_places(messages):
        match message:
            case {"role": "system" | "developer", "content": content}:
                rest = _rest_of(content)
                if rest or rest == content:
                    kept.append(Placed(where, {**message, "content": rest}))
            case dict():
                kept.append(Placed(where, message))
            case _:
                kept.append(message)
    return kept


def _rest_of(content: Any) -> Any:
    match content:
        case str() if content.startswith(_START):
            return content.partition("\n")[2]
        case [{"type": "text", "text": str(text)}, *others] if text.startswith(_START):
            rest = _rest_of(text)
            return [{"type": "text", "text": rest}, *others] if rest else others
    return content
