"""Tells a reply's reasoning from its answer, in the marks of every family of models."""

import re
from typing import NamedTuple

OPENING, CLOSING = "<think>", "</think>"
MARKS = (
    (OPENING, CLOSING),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ("to=self<|message|>", "<|eom|><|start|>assistant"),
    ("<|content_thinking|>", "<|end_message|><|message_model|>"),
)
# Prompts and data sets ask for these. To a chat template they are text like any other.
_ASKED_FOR = re.compile(r"<(/?)(?:thinking|reasoning)>|<\|(?:begin|(end))_of_thought\|>")
# Families that send each part of a reply to a channel put these around the answer.
_AROUND_THE_ANSWER = re.compile(
    r"<\|channel\|>final<\|message\|>| ?to=user<\|message\|>|<\|content_text\|>|<\|end_message\|>"
)
_AS_THINK = {mark: standard for pair in MARKS for mark, standard in zip(pair, MARKS[0], strict=True)}
_ANY_MARK = re.compile("|".join(map(re.escape, _AS_THINK)))


class Reply(NamedTuple):
    reasoning: str
    answer: str


def in_think_marks(text: str) -> str:
    """The text as a model would have written it that reasons between <think> and </think>."""
    return _AROUND_THE_ANSWER.sub("", _ANY_MARK.sub(lambda mark: _AS_THINK[mark[0]], text))


def split_reasoning(content: str) -> Reply:
    """A turn that starts with finished reasoning, in its two parts. Any other turn is all answer."""
    reasoning, closed, answer = in_think_marks(content).partition(CLOSING)
    reasoning = reasoning.lstrip().removeprefix(OPENING)
    return Reply(reasoning, answer) if closed and OPENING not in reasoning else Reply("", content)


def after_reasoning(completion: str, begun: bool = False) -> str:
    """Reasoning that never closes leaves nothing. It has `begun` if the prompt opened it."""
    text = _ASKED_FOR.sub(lambda mark: CLOSING if any(mark.groups()) else OPENING, in_think_marks(completion))
    _, closed, rest = text.rpartition(CLOSING)
    return "" if begun and not closed else rest.partition(OPENING)[0]


def is_unfinished(content: str) -> bool:
    """Whether the text ends inside reasoning."""
    return OPENING in in_think_marks(content).rpartition(CLOSING)[2]


def opens_reasoning(prompt: str) -> bool:
    return in_think_marks(prompt).rstrip().endswith(OPENING)
