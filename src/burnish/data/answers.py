"""A row as a question and its right answer, whichever layout it has."""

from collections.abc import Mapping
from typing import Any

from burnish.data.messages import Prompt, before_last_reply, parse_message_list

TARGET_COLUMNS = ("completion", "chosen", "messages")
"""Each holds what the model should write, which is the answer of a row that has no `answer`."""


def target_of(cells: Mapping[str, Any]) -> Any:
    for column in TARGET_COLUMNS:
        target = parse_message_list(cells.get(column))
        if isinstance(target, list) and target and isinstance(target[-1], dict):
            target = target[-1].get("content") if target[-1].get("role") == "assistant" else None
        if target is not None:
            return target
    return None


def question_of(cells: Mapping[str, Any]) -> Prompt | None:
    """All that comes before the row's last reply."""
    if cells.get("messages") and not cells.get("chosen"):
        return before_last_reply(cells["messages"])
    chats = (cells.get(column) for column in ("completion", "chosen"))
    whole = next(
        (each for each in chats if isinstance(each, list) and each and each[0]["role"] != "assistant"), None
    )
    return before_last_reply(whole) if whole else cells.get("prompt")
