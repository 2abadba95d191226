"""The built-in rewards, written as a user would write them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

_NUMBER = re.compile(
    r"""
    (?: (?<![\w)\]}-]) (?P<minus>[-\u2212]) \\?[$€£¥]? )?     # After a word or a number, a dash is no sign.
    (?P<digits>
        (?: \d{1,3} (?:(?:,|\{,\})\d{3})+ (?!\d) | \d+ ) (?:\.\d+)?
        | (?<![\w.]) \.\d+
    )
    """,
    re.VERBOSE | re.ASCII,
)


def exact(completion: str, answer: Any) -> float | None:
    """1 if the completion is the answer, whitespace at the ends aside."""
    if is_blank(answer):
        return None
    return float(completion.strip() == str(answer).strip())


def number(completion: str, answer: Any) -> float | None:
    """1 if the completion's last number has the answer's value."""
    if is_blank(answer):
        return None
    expected = _answer_value(answer)
    return float(_numbers_in(completion)[-1:] == [expected])


@dataclass(frozen=True)
class Regex:
    """1 if the pattern occurs anywhere in the completion."""

    pattern: re.Pattern[str]

    def __call__(self, completion: str) -> float:
        return float(self.pattern.search(completion) is not None)


@dataclass(frozen=True)
class Format:
    """1 if the completion reasons in one <think> block and then answers, or has one block of another tag."""

    tag: str

    def __call__(self, completion: str) -> float:
        opening, closing = f"<{self.tag}>", f"</{self.tag}>"
        inside, closed, after = completion.partition(closing)
        before, opened, inside = inside.rpartition(opening)
        if not (closed and inside.strip()) or opening in before + after or closing in after:
            return 0.0
        # Some chat templates open the reasoning themselves, in the prompt.
        return float(bool(after.strip() and not before.strip()) if self.tag == "think" else bool(opened))


@dataclass(frozen=True)
class Overlong:
    """DAPO's soft penalty: 0 up to `soft` tokens, then falling in a straight line to -1 at `hard`."""

    soft: int
    hard: int

    def __call__(self, completion_ids: list[list[int]]) -> list[float]:
        return [
            min(max((self.soft - len(ids)) / (self.hard - self.soft), -1.0), 0.0) for ids in completion_ids
        ]


def is_blank(answer: Any) -> bool:
    return answer is None or not str(answer).strip()


def _numbers_in(text: str) -> list[Decimal]:
    return [
        Decimal(("-" if match["minus"] else "") + re.sub("[{,}]", "", match["digits"]))
        for match in _NUMBER.finditer(text)
    ]


def _answer_value(answer: Any) -> Decimal:
    final = str(answer).rpartition("####")[2]
    with suppress(InvalidOperation):
        if (value := Decimal(final)).is_finite():
            return value
    numbers = _numbers_in(final)
    # Picking one of several would reward "4" for the answer "3/4".
    if len(numbers) != 1:
        raise ValueError(f"The answer {answer!r} must hold exactly one number, or end in '#### NUMBER'.")
    return numbers[0]
