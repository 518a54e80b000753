"""Puts a conversation's turns where a chat template will show them rightly."""

from collections.abc import Iterator
from itertools import groupby, pairwise, takewhile
from typing import Any, NamedTuple

from jaxmm.media.parts import MediaPart

type Turn = dict[str, Any]  # a checked message, whose content is a list of parts


class Message(NamedTuple):
    turn: Turn
    media: list[MediaPart]


def with_results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Templates write no ids, so a model pairs tools' results with its calls by their order."""
    call_ids: list[Any] = []
    for is_assistant, group in groupby(messages, lambda each: each.turn["role"] == "assistant"):
        run = list(group)
        if is_assistant:
            call_ids = [call["id"] for each in run for call in each.turn.get("tool_calls", ())]
            yield from run
        else:
            yield from _sorted_by_call(run, call_ids)


def _sorted_by_call(messages: list[Message], call_ids: list[Any]) -> Iterator[Message]:
    """A call that was passed over gets an empty result. Other messages keep their places."""
    places = {name: place for place, name in enumerate(call_ids) if isinstance(name, str)}
    results = [each for each in messages if each.turn["role"] == "tool"]
    are_told_apart = len(places) == len(call_ids)
    if not are_told_apart or any(each.turn.get("tool_call_id") not in places for each in results):
        yield from messages
        return
    in_order = iter(sorted(results, key=lambda each: places[each.turn["tool_call_id"]]))
    answered = 0
    for message in messages:
        if message.turn["role"] != "tool":
            yield message
            continue
        result = next(in_order)
        place = places[result.turn["tool_call_id"]]
        for call_id in call_ids[answered:place]:
            content = [{"type": "text", "text": ""}]
            yield Message({"role": "tool", "tool_call_id": call_id, "content": content}, [])
        answered = place + 1
        yield result


def with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    """Those that open the conversation are joined. A later one becomes a user's turn.

    It stays in its place, since moving it to the start would lose the prefix cache at each turn.
    """
    opening = list(takewhile(lambda turn: turn["role"] == "system", turns))
    later = [
        {**turn, "role": "user"} if turn["role"] == "system" else turn
        for turn in turns[len(opening) :]
    ]
    return [_joined(opening), *later] if opening else later


def with_runs_joined(turns: list[Turn], role: str) -> list[Turn]:
    """Joins adjacent turns of this role, for a template that insists that the roles alternate."""
    joined: list[Turn] = []
    for has_role, group in groupby(turns, lambda turn: turn["role"] == role):
        run = list(group)
        joined += [_joined(run)] if has_role else run
    return joined


def with_answers_to_results(turns: list[Turn], answer: Turn) -> list[Turn]:
    """Puts this turn wherever a user's follows a tool's result."""
    answered = turns[:1]
    for before, turn in pairwise(turns):
        is_missing = before["role"] == "tool" and turn["role"] == "user"
        answered += [answer, turn] if is_missing else [turn]
    return answered


def _joined(turns: list[Turn]) -> Turn:
    """With a blank line between each two."""
    parts: list[dict[str, str]] = []
    for turn in turns:
        following = list(turn["content"])
        if parts and following:
            # One part holds the blank line and the texts beside it, since Gemma trims each part.
            before = parts.pop()["text"] if "text" in parts[-1] else ""
            after = following.pop(0)["text"] if "text" in following[0] else ""
            parts.append({"type": "text", "text": f"{before}\n\n{after}"})
        parts += following
    joined = {**turns[0], "content": parts}
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    if thoughts := [turn["reasoning_content"] for turn in turns if "reasoning_content" in turn]:
        joined["reasoning_content"] = "\n\n".join(thoughts)
    return joined
