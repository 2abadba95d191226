"""The tokens with which a model ends its turn, as its chat template has them."""

import os
import re
from dataclasses import dataclass
from typing import Any

from burnish.data.chat.template import ANSWER, CALLING, MARK, QUESTION, RESULT, Template
from burnish.data.messages import REASONING_KEYS
from burnish.errors import InputError

_SPECIAL_LOOKING = re.compile(r"<\|[^<>\s]+\|>|<\w+\|>|<\uff5c[^<>]+\uff5c>|<end_of_\w+>")


@dataclass(frozen=True)
class Endings:
    answer: int | None = None
    call: int | None = None
    """After a tool call."""
    trailer: str = ""
    """What the template prints after the end of a last turn, which the model never writes."""


def find_endings(template: Template) -> Endings:
    tokenizer = template.tokenizer
    added = {token: index for token, index in tokenizer.get_added_vocab().items() if token.strip()}
    pattern = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")

    def leading(text: str) -> list[str]:
        """The added tokens that the text starts with."""
        tokens = []
        while found := pattern.match(text := text.lstrip()):
            tokens.append(found[0])
            text = text[found.end() :]
        return tokens

    def after(*messages: Any) -> str:
        return template.probe(QUESTION, *messages).rpartition(MARK)[2]

    closing, followed = after(ANSWER), after(ANSWER, QUESTION)
    if not closing.strip():
        # GLM's turns have no end of their own: the model stops by opening the next speaker's.
        called, answered = after(CALLING), after(CALLING, RESULT)
        result = answered[len(os.path.commonprefix([called, answered])) :]  # noqa: RUF071 (texts, not paths)
        answer, call = (next(map(added.get, leading(text)), None) for text in (followed, result))
        return Endings(answer, answer if call is None else call)

    reasoned = template.probe(QUESTION, ANSWER | {REASONING_KEYS[0]: f"{MARK}r"}).partition(f"{MARK}r")[2]
    ends = [token for token in leading(closing) if token not in reasoned.partition(MARK)[0]]
    if tokenizer.eos_token in ends and tokenizer.eos_token in leading(followed):
        ends = [tokenizer.eos_token]
    if not ends:
        if (tag := _SPECIAL_LOOKING.match(closing.lstrip())) and not pattern.search(closing):
            raise InputError(
                f"{tag[0]} ends a turn in {template.name}, but the tokenizer has no such token, so the model "
                "could not stop on it. Give the model's own template with --chat-template FILE, or add the "
                "token to tokenizer and model."
            )
        return Endings()

    called = after(CALLING)
    last = next((token for token in pattern.findall(called)[-1:] if called.rstrip().endswith(token)), None)
    twice = template.probe(QUESTION, CALLING | {"tool_calls": CALLING["tool_calls"] * 2}).partition(MARK)[2]
    # A mark that closes each of several calls ends no turn.
    has_own_end = last and ends[0] not in called and twice.count(last) <= 1
    return Endings(
        added[ends[0]], added[last if last and has_own_end else ends[0]], closing.partition(ends[0])[2]
    )
