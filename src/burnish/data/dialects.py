"""Reads the ShareGPT and Alpaca layouts as the columns that methods know."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from burnish.data.columns import loose
from burnish.data.messages import (
    CellError,
    Message,
    Prompt,
    before_last_reply,
    conversation,
    parse_message_list as parsed,
)

Record = Mapping[str, Any]

# The names by which a header, a sheet or a list of rows is known to be in one of these layouts.
DIALECT_COLUMNS = ("conversations", "conversation", "instruction")
EXTRA_COLUMNS = ("system", "input", "context", "history")
CHAT_COLUMNS = ("messages", "conversations", "conversation")


@dataclass(frozen=True)
class Derived:
    """A column that is made from the source's `origin`, and perhaps from others beside it."""

    origin: str
    make: Callable[[Record], Any]


def derive_columns(found: Collection[str], accepted: Collection[str]) -> dict[str, Derived]:
    """The columns, among those that a method accepts, that can be made from those found."""
    names = {loose(column): column for column in found}
    system = names.get("system")
    derived = {}
    chat = None if "messages" in accepted else names.get("messages")
    if turns := names.get("conversations") or names.get("conversation") or chat:

        def messages(record: Record) -> list[Message]:
            return _with_system(conversation(parsed(record[turns])), _text(record, system))

        if "messages" in accepted:
            return {"messages": Derived(turns, messages)}
        derived["prompt"] = Derived(turns, lambda record: before_last_reply(messages(record)))
    elif instruction := names.get("instruction"):
        derived["prompt"] = Derived(instruction, lambda record: _alpaca_prompt(record, names))
        if output := names.get("output") or names.get("response"):
            derived["completion"] = Derived(output, lambda record: record[output])
    elif "rejected" not in accepted and "messages" not in accepted and (chosen := names.get("chosen")):
        derived["prompt"] = Derived(chosen, lambda record: _asked_in(record[chosen]))
    return {column: each for column, each in derived.items() if column in accepted}


def _asked_in(side: Any) -> list[Message]:
    if isinstance(side := parsed(side), str):
        raise CellError(
            "is text, and this method reads prompts. Name their column with --column prompt=NAME."
        )
    return before_last_reply(conversation(side))


def _alpaca_prompt(record: Record, names: Mapping[str, str]) -> Prompt:
    parts = (_text(record, names.get(part)) for part in ("instruction", "input", "context"))
    request = "\n\n".join(filter(None, parts))
    system, history = _text(record, names.get("system")), _history(record, names.get("history"))
    if not request or not (system or history):
        return request
    return _with_system([*history, {"role": "user", "content": request}], system)


def _history(record: Record, column: str | None) -> list[Message]:
    if not column or record[column] in (None, "", "[]"):
        return []
    pairs = record[column]
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise CellError(f"comes with a {column!r} that is not a list of [request, reply] pairs. Mend it.")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _with_system(messages: list[Message], system: str) -> list[Message]:
    if not system or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def _text(record: Record, column: str | None) -> str:
    if not column or (cell := record[column]) is None:
        return ""
    if isinstance(cell, list | dict):
        raise CellError(f"is read in the Alpaca or ShareGPT layout, where {column!r} must be text.")
    return str(cell) if str(cell).strip() else ""
