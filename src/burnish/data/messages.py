"""Cells that hold text or a list of role/content messages."""

import ast
import json
import re
from typing import Any, cast

from burnish.data.columns import TEXT_ALONE
from burnish.json_values import json_in

Message = dict[str, Any]
Prompt = str | list[Message]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# With which OpenAI, Mistral, axolotl, LLaMA-Factory, ms-swift and slime keep a turn out of the loss.
_TRAINING_KEYS = ("weight", "loss", "train", "training", "loss_weight", "loss_scale", "step_loss_mask")

_MEDIA_PART = re.compile("image|audio|video")
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_STANDARD_ROLES = {"system", "developer", "user", "assistant", "tool"}
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_MESSAGE_LIST_START = re.compile(
    r"""\s*\[\s*\{.*?["'“]((role|content)["'”]\s*:|from["']\s*:\s*["'](human|gpt|system|user))""", re.DOTALL
)


class CellError(ValueError):
    """What is wrong with a cell, worded to follow "column 'x'". The caller knows the row."""


def text_or_messages(cell: Any) -> Prompt:
    """Check a cell that must say something, and return it in standard form."""
    if isinstance(cell, str) and cell.strip():
        return cell
    if cell is None or cell == [] or isinstance(cell, str):
        raise CellError("is empty. Fill it in or remove the row.")
    if not isinstance(cell, list):
        raise CellError(f"holds {cell!r:.60}. It must be text or a list of messages such as [{_EXAMPLE}].")
    messages = [_message(item, number) for number, item in enumerate(cell, 1)]
    if not any(message["role"] in _STANDARD_ROLES for message in messages):
        raise CellError(f"has the role {messages[0]['role']!r}. Use 'user', 'assistant' or 'system'.")
    if not prompt_text(messages).strip():
        raise CellError("has an empty message where the request should be. Fill it in or remove the row.")
    return messages


def reply(cell: Any) -> Prompt:
    """Check a cell that holds an answer. An empty one is the method's to report."""
    if cell is None or cell == [] or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return str(cell)
    if not isinstance(cell, list | dict):
        return text_or_messages(cell)
    items = cell if isinstance(cell, list) else [cell]
    return [_message(item, number) for number, item in enumerate(items, 1)]


def conversation(cell: Any) -> list[Message]:
    if isinstance(cell, str) and cell.strip():
        raise CellError(f"holds text. It must be a list of messages such as [{_EXAMPLE}].")
    return cast(list[Message], text_or_messages(cell))


def plain_text(cell: Any) -> Prompt:
    if cell and not isinstance(cell, str):
        raise CellError(f"holds {cell!r:.60}. It must be text.")
    return text_or_messages(cell)


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and ({"role", "content"} <= item.keys() or {"from", "value"} <= item.keys())


def before_last_reply(messages: list[Message]) -> list[Message]:
    return messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages


def reasoning_of(message: Message) -> str:
    """What a message keeps apart from its content as reasoning."""
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(key, True) for key in _TRAINING_KEYS)


def _message(item: Any, number: int) -> Message:
    if isinstance(item, dict) and item.get("role") is None and isinstance(item.get("from"), str):
        item = _from_sharegpt(item, number)
    if not isinstance(item, dict) or not isinstance(item.get("role"), str) or not item["role"].strip():
        raise CellError(f"has no role in message {number}: {item!r:.60}. Write messages as {_EXAMPLE}.")
    # Arrow gives every message the keys of all the others, filled with None.
    message = {key: value for key, value in item.items() if value is not None}
    if (role := message["role"].strip().lower()) in _STANDARD_ROLES:
        message["role"] = role
    elif role in ("human", "gpt", "model"):
        message["role"] = _SHAREGPT_ROLES[role]
    if "function_call" in message:
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    _check_extras(message, number)
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        # Most templates would print a list of parts as Python source.
        content = "".join(part["text"] for part in content)
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and (kind := _MEDIA_PART.search(str(part.get("type", [*part])))):
            raise CellError(f"has {kind[0]} content in message {number}, {TEXT_ALONE} Remove it, or the row.")
    if not isinstance(content, str):
        raise CellError(f"has no text content in message {number}. Write messages as {_EXAMPLE}.")
    return {"role": message["role"]} | message | {"content": content}


def _check_extras(message: Message, number: int) -> None:
    allowed = (0, 1) if message["role"] == "assistant" else (0,)
    for key in _TRAINING_KEYS:
        if message.get(key, 0) not in allowed:
            raise CellError(
                f"has {key!r}: {message[key]!r:.20} in message {number}. An assistant's turn is trained (1) "
                "or only context (0), and no other turn is trained. Change or remove it."
            )
    for key in REASONING_KEYS:
        if not isinstance(message.get(key, ""), str):
            raise CellError(f"has a {key!r} in message {number} that is not text. Change or remove it.")
    if not isinstance(message.get("tool_calls", []), list):
        raise CellError(f"has 'tool_calls' in message {number} that are no list. Put them in one.")


def _from_sharegpt(item: Message, number: int) -> Message:
    speaker = item["from"].strip().lower()
    role = _SHAREGPT_ROLES.get(speaker, speaker)
    if role not in _STANDARD_ROLES:
        raise CellError(f"has message {number} from {item['from']!r:.60}. Use 'human', 'gpt' or 'system'.")
    rest = {key: value for key, value in item.items() if key not in ("from", "value")}
    if speaker == "function_call" and (calls := _calls_in(item.get("value"))):
        return rest | {"role": role, "tool_calls": calls}
    return rest | {"role": role, "content": item.get("value")}


def _calls_in(value: Any) -> list[Message]:
    found = json_in(value)
    calls = found if isinstance(found, list) else [found]
    are_calls = all(isinstance(each, dict) and {"name", "arguments"} == each.keys() for each in calls)
    return [{"type": "function", "function": each} for each in calls] if are_calls else []


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def parse_message_list(cell: Any) -> Any:
    """The message list written in a spreadsheet cell, or the cell itself if it is ordinary text."""
    if not (isinstance(cell, str) and _MESSAGE_LIST_START.match(cell) and cell.rstrip().endswith(("]", "}"))):
        return cell
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            # pandas writes a list into a cell as a Python literal.
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise CellError(
                f"looks like a message list but is not valid JSON ({error}). Write it as [{_EXAMPLE}]."
            ) from None


def prompt_text(prompt: Prompt) -> str:
    """A short readable form of a prompt: the text, or the last user message."""
    if isinstance(prompt, str):
        return prompt
    from_user = [message for message in prompt if message["role"] == "user"]
    return (from_user or prompt)[-1]["content"]
