"""Says when two rows have the same prompt, whatever their layout."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from burnish.data.messages import Prompt, before_last_reply

_LAST_TURN = re.compile(r".*\n\nAssistant:", re.DOTALL)
_WHOLE_SENTENCES = re.compile(r".*[\n.?!:=\u3002\uff1f\uff01]", re.DOTALL)


def prompt_hash(cells: Mapping[str, Any], layout: Collection[str]) -> int:
    """64 bits that stand for the row's prompt. Text counts as one user message, and padding is ignored."""
    return hash_of(cells["prompt"] if "prompt" in layout else _implied_prompt(cells, layout))


def aliases(cells: Mapping[str, Any], layout: Collection[str]) -> Iterator[Prompt]:
    """The prompts that a row answers besides its own, or by which another layout would know it."""
    prompt, system = cells.get("prompt"), cells.get("system")
    if isinstance(prompt, str):
        if "prompt" not in layout:
            yield prompt
        prompt = [{"role": "user", "content": prompt}]
    elif "prompt" not in layout:
        prompt = None
    if prompt and isinstance(system, str) and system.strip():
        yield [{"role": "system", "content": system}, *prompt]
    if prompt and prompt[0]["role"] == "system":
        yield prompt[1:]
    for chat in (
        cells[column] for column in layout if column != "prompt" and isinstance(cells[column], list)
    ):
        for asked in (chat[:n] for n, turn in enumerate(chat) if n and turn["role"] == "assistant"):
            yield asked
            if asked[0]["role"] == "system":
                yield asked[1:]


def hash_of(prompt: Prompt) -> int:
    if isinstance(prompt, str):
        text = f"user\0{prompt.strip()}"
    else:
        text = "\0".join(f"{message['role']}\0{message['content'].strip()}" for message in prompt)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _implied_prompt(cells: Mapping[str, Any], layout: Collection[str]) -> Prompt:
    if "chosen" in layout and "rejected" in layout:
        return _shared_opening(cells["chosen"], cells["rejected"])
    if "messages" in layout:
        return before_last_reply(cells["messages"])
    return "\0".join(str(cells[column]) for column in layout)


def _shared_opening(chosen: Prompt, rejected: Prompt) -> Prompt:
    if not isinstance(chosen, str):
        return before_last_reply(chosen)
    if not isinstance(rejected, str):
        return before_last_reply(rejected)
    # The replies may begin alike by chance, so the shared text is cut back to where a reply could start.
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (texts, not paths)
    opening = _LAST_TURN.match(shared) or _WHOLE_SENTENCES.match(shared)
    return opening[0] if opening else "\0".join(sorted([chosen, rejected]))
