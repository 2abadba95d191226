"""A row as a question and its right answer, whichever layout it has."""

from collections.abc import Mapping
from typing import Any

from burnish.data.messages import CellError, Prompt, before_last_reply, parse_message_list, prompt_text, reply

TARGET_COLUMNS = ("completion", "chosen", "messages")
"""Each holds what the model should write, which is the answer of a row that has no `answer`."""


def question_of(cells: Mapping[str, Any], is_pair: bool) -> Prompt | None:
    """All that comes before the last reply that the row trains."""
    if not is_pair and cells.get("messages"):
        return before_last_reply(cells["messages"])
    side = cells.get("chosen" if is_pair else "completion")
    if not isinstance(side, list) or side[0]["role"] in ("assistant", "tool"):
        return cells.get("prompt")
    return before_last_reply(side)


def last_reply(cells: Mapping[str, Any], is_pair: bool) -> str | None:
    """The answer to `question_of` the row."""
    for column in ("chosen",) if is_pair else ("messages", "completion"):
        target = _as_reply(cells.get(column))
        if target and (isinstance(target, str) or target[-1]["role"] == "assistant"):
            return target if isinstance(target, str) else target[-1]["content"]
    return None


def reply_to_prompt(cells: Mapping[str, Any]) -> str | None:
    """The answer to the row's `prompt`, which may be only the first question of a longer chat."""
    target = next(filter(None, (_as_reply(cells.get(column)) for column in TARGET_COLUMNS)), None)
    if target is None or isinstance(target, str):
        return target
    asked = prompt_text(cells["prompt"]).strip() if cells.get("prompt") else None
    start = max((n for n, each in enumerate(target) if each["content"].strip() == asked), default=0)
    return next((each["content"] for each in target[start:] if each["role"] == "assistant"), None)


def _as_reply(cell: Any) -> Prompt:
    try:
        return reply(parse_message_list(cell))
    except CellError:  # No layout has checked this column, and it may mean anything.
        return ""
