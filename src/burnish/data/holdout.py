"""Keeps held-out prompts apart from trained ones, and so says when two rows have the same prompt."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.data.messages import Prompt, before_last_reply
from burnish.data.table import Table
from burnish.errors import InputError

_LAST_TURN = re.compile(r".*\n\nAssistant:", re.DOTALL)
_WHOLE_SENTENCES = re.compile(r".*[\n.?!:=\u3002\uff1f\uff01]", re.DOTALL)


def split_holdout(table: Table, fraction: float, seed: int) -> tuple[Table, Table]:
    """Split into training and held-out rows, each in the table's order. No prompt is on both sides."""
    if not 0 < fraction < 1:
        raise InputError(f"--holdout must lie between 0 and 1, such as 0.1, not {fraction}.")
    # Sorting the prompts by a seeded hash shuffles them, whatever the order of the rows.
    keys = _mix(table.prompt_hashes ^ np.random.PCG64(seed % 2**64).random_raw(1))
    prompts, counts = np.unique(keys, return_counts=True)
    if len(prompts) < 2:
        raise InputError(
            f"--holdout needs at least two different prompts, and {table.name} has {len(prompts)}. "
            "Add rows, or give a separate file with --eval."
        )
    # The last prompt is no candidate for the cut, so that training always keeps it.
    cut = np.abs(np.cumsum(counts[:-1]) - fraction * len(table)).argmin()
    held_out = keys <= prompts[cut]
    return table.select(np.flatnonzero(~held_out).tolist()), table.select(np.flatnonzero(held_out).tolist())


def _mix(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser, which maps different keys to different, unrelated ones."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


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
    chats = (cells[column] for column in layout if column != "prompt" and isinstance(cells[column], list))
    for chat in chats:
        for asked in (chat[:n] for n, turn in enumerate(chat) if n and turn["role"] == "assistant"):
            yield asked
            if asked[0]["role"] == "system":
                yield asked[1:]


def hash_of(prompt: Prompt) -> int:
    """64 bits that stand for a prompt. Text counts as one user message, and padding is ignored."""
    if isinstance(prompt, str):
        text = f"user\0{prompt.strip()}"
    else:
        text = "\0".join(f"{message['role']}\0{message['content'].strip()}" for message in prompt)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def own_prompt(cells: Mapping[str, Any], layout: Collection[str]) -> Prompt:
    if "prompt" in layout:
        return cells["prompt"]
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
