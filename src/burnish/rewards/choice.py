"""The reward `choice`: whether an answer names the row's label, and no other."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from burnish.errors import InputError
from burnish.rewards.builtin import final_answer, is_blank

# Chinese, Japanese and Thai put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_NUMBER = r"(?:(?<!\w)-)?(?<![\w.])\d+(?:\.\d+)?(?!\w)"
_DECORATION = re.compile(r"[\s_.,;:!?'\"]|(?<=\w)-(?=\w)")

Words = tuple[str, ...]


class Choice:
    def __init__(self) -> None:
        self.labels: dict[Words, str] = {}
        self._lengths: set[int] = set()

    def add_labels(self, answers: Iterable[Any]) -> None:
        for label in dict.fromkeys(_label(answer) for answer in answers if not is_blank(answer)):
            if not (words := _words(label)):
                raise InputError(
                    f"The label {label!r} has no letter or digit for 'choice'. Use --reward exact."
                )
            known = self.labels.setdefault(words, label)
            if _symbols(known) != _symbols(label):
                raise InputError(
                    f"The reward 'choice' ignores punctuation, so it cannot tell the label {known!r} from "
                    f"{label!r}. Use --reward exact."
                )
            self._lengths.add(len(words))

    def __call__(self, completion: str, answer: Any, starts_in_reasoning: bool = False) -> float | None:
        if is_blank(answer):
            return None
        return float(self._named(final_answer(completion, starts_in_reasoning)) == {_words(_label(answer))})

    def _named(self, text: str) -> set[Words]:
        """A label that stands inside a longer one, as `card` in `lost card`, is not named by that."""
        words, named, covered = _words(text), set(), 0
        for start in range(len(words)):
            found = (words[start : start + length] for length in self._lengths)
            longest = max(filter(self.labels.__contains__, found), key=len, default=())
            if longest and start + len(longest) > covered:
                named.add(longest)
                covered = start + len(longest)
        return named


def _label(answer: Any) -> str:
    if isinstance(answer, list | dict):
        raise InputError(f"The reward 'choice' takes one label a row, not {answer!r:.60}. Write a function.")
    return final_answer(str(answer))


def _symbols(label: str) -> str:
    """Such as the ++ of C++, which is more than punctuation around the label."""
    return re.sub(r"\w", "", _DECORATION.sub("", label))


def _words(text: str) -> Words:
    """A number is one word, sign and decimals included. Vowel signs and other marks belong to their word."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("_", " ")
    marks = re.escape("".join(each for each in set(text) if unicodedata.category(each).startswith("M")))
    found = re.finditer(rf"({_NUMBER})|[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\w{marks}])+", text)
    return tuple(re.sub(r"\.0+$", "", word[0]) if word[1] else word[0] for word in found)
