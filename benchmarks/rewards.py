"""The workloads' rewards. Both trainers call them as they are."""

import re

KIND_WORDS = re.compile(r"sorry|apolog|thank|appreciate|please|glad to")
LAST_NUMBER = re.compile(r"(\d+)\D*\Z")
COST_OF_A_CHARACTER = 0.0005


def _replies(completions):
    return [each[-1]["content"] if isinstance(each, list) else each for each in completions]


def last_number(completions, answer, **_):
    """1 for a reply whose final number is the answer."""
    matches = map(LAST_NUMBER.search, _replies(completions))
    return [1.0 if match and match[1] == right else 0.0 for match, right in zip(matches, answer, strict=True)]


def polite(completions, **_):
    """A point for each different kind word. Length costs a little, so a group's rewards all but never tie."""
    return [
        len(set(KIND_WORDS.findall(reply.lower()))) - COST_OF_A_CHARACTER * len(reply)
        for reply in _replies(completions)
    ]
