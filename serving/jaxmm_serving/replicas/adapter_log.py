"""Gives every replica the same LoRA adapters, also one that starts again."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxmm_serving.replicas.exchange import Forwarded, ReplicaLostError, exchange

LOAD_PATH = "/v1/load_lora_adapter"
UNLOAD_PATH = "/v1/unload_lora_adapter"

_JSON = [(b"content-type", b"application/json")]


class Answer(NamedTuple):
    status: int
    body: bytes


class AdapterLog:
    """Each name's latest change. An unloading stays, as the name may be among the flags."""

    def __init__(self) -> None:
        self.changing = asyncio.Lock()
        self._by_name: dict[str, Forwarded] = {}

    async def change(self, sockets: Sequence[Path], path: str, asked: Forwarded) -> Answer | None:
        """The first replica that answers judges it, and the others follow. None if none does."""
        for number, socket in enumerate(sockets):
            answer = await _send(socket, asked)
            if answer is None:
                continue
            if answer.status != 200:
                return answer
            fields = json.loads(asked.body)
            if path == LOAD_PATH:
                fields["load_inplace"] = True
            request = asked._replace(body=json.dumps(fields).encode())
            # A replay is no part of the client's request, so it has neither its id nor its trace.
            self._by_name[fields["lora_name"]] = Forwarded(
                path.encode(), "POST", _JSON, request.body
            )
            others = await asyncio.gather(*(_send(each, request) for each in sockets[number + 1 :]))
            # One that is lost starts again, and is then given the whole log.
            return next((each for each in others if each and each.status != 200), answer)
        return None

    async def replay(self, socket: Path) -> list[str]:
        """Returns the names of the adapters that could not be loaded again."""
        failed = []
        for name, request in self._by_name.items():
            answer = await _send(socket, request)
            if request.target == LOAD_PATH.encode() and (answer is None or answer.status != 200):
                failed.append(name)
                unload = json.dumps({"lora_name": name}).encode()  # or it would keep older weights
                await _send(socket, Forwarded(UNLOAD_PATH.encode(), "POST", _JSON, unload))
        return failed


async def _send(socket: Path, request: Forwarded) -> Answer | None:
    try:
        async with exchange(socket, request) as response:
            return Answer(response.status, await response.read_all())
    except ReplicaLostError:
        return None
