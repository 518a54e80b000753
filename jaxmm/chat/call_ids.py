"""Ids of nine letters or digits for tool calls, which is the only form that Mistral takes."""

import hashlib
import re
import secrets
import string

from jaxmm.chat.ordering import Turn

_ID_LENGTH = 9
_ID_CHARACTERS = string.ascii_letters + string.digits
SHORT_ID = re.compile(f"[a-zA-Z0-9]{{{_ID_LENGTH}}}")


def new_short_id() -> str:
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Each call gets an id of its own, and each result the id of the call that it answers.

    A new id depends only on earlier turns, so a conversation keeps its prefix as it grows.
    """
    taken: set[str] = set()
    latest: dict[str, str] = {}  # by the id that the client gave
    unanswered: list[tuple[str, str]] = []  # the last calls' given ids and new ids
    renamed: list[Turn] = []
    for turn in turns:
        if "tool_calls" in turn:
            if renamed and renamed[-1]["role"] != "assistant":
                unanswered = []
            calls = []
            for call in turn["tool_calls"]:
                given = call["id"] if isinstance(call["id"], str) else ""
                latest[given] = _take_id(given, taken)
                unanswered.append((given, latest[given]))
                calls.append({**call, "id": latest[given]})
            turn = {**turn, "tool_calls": calls}
        elif turn["role"] == "tool":
            given = turn.get("tool_call_id", "")
            matches = [pair for pair in unanswered if pair[0] == given]
            if not matches and not (given and given in latest):
                matches = unanswered  # a result that names no call answers the next one
            if matches:
                own_id = matches[0][1]
                unanswered.remove(matches[0])
            else:
                own_id = latest.get(given) or _take_id(given, taken)
            turn = {**turn, "tool_call_id": own_id}
        renamed.append(turn)
    return renamed


def _take_id(given: str, taken: set[str]) -> str:
    """The given id if it is valid and free, or else a free one that is made from it."""
    found = given
    while found in taken or not SHORT_ID.fullmatch(found):
        digest = hashlib.sha256(f"{len(taken)} {found!a}".encode()).digest()
        found = "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:_ID_LENGTH])
    taken.add(found)
    return found
