"""What the trainer and a worker say to each other, over a socket that nothing else writes to.

| the trainer sends | the worker answers                                                             |
| Setup             | a Description by reward name, or the text of an InputError                     |
| Begin             | an Outcome, or None if the function is async, in which case its call is held   |
| Finish            | (key, Outcome) as each held call ends, or None once none has for the timeout   |
"""

import pickle
import socket
from dataclasses import dataclass
from typing import Any

from burnish.rewards.calls import Call
from burnish.rewards.conventions import Convention
from burnish.rewards.state import News

_HEADER_BYTES = 8


@dataclass(frozen=True)
class Setup:
    path: list[str]
    argv: list[str]
    names: list[str]
    specs: bytes
    """One pickle for each name, all from one pickler, so that what functions share stays shared."""


@dataclass(frozen=True)
class Description:
    convention: Convention
    reference: str | None
    version: str


@dataclass(frozen=True)
class Begin:
    key: int
    call: Call
    news: News | None


@dataclass(frozen=True)
class Finish:
    timeout: float


def send(channel: socket.socket, message: object) -> None:
    data = pickle.dumps(message)
    channel.sendall(len(data).to_bytes(_HEADER_BYTES) + data)


def receive(channel: socket.socket) -> Any:
    return pickle.loads(_read(channel, int.from_bytes(_read(channel, _HEADER_BYTES))))


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := channel.recv(min(size - len(data), 1 << 20))):
            raise ConnectionResetError
        data += part
    return data
