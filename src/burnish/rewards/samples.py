"""What rewards are given, and what they give back."""

from dataclasses import dataclass, field
from typing import Any, Self


@dataclass
class Sample:
    """A completion, as text and token ids, with its data row. The row's `prompt` is text or messages."""

    columns: dict[str, Any]
    text: str
    ids: list[int]
    place: int | None = None
    """In the whole batch, where the samples at hand are only a share of it."""


@dataclass
class Scores:
    """The rewards of a batch. Every list but those of `metrics` is aligned with the samples."""

    total: list[float | None]
    """The weighted sum; None where no reward applied or any reward failed."""
    by_name: dict[str, list[float | None]]
    """Each reward's own value, unweighted; None where it did not apply or failed."""
    failures: int = 0
    """The number of samples on which some reward failed."""
    first_failure: str | None = None
    """One line on the first of them, with the reward's name."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: list[tuple[list[int], Self]]) -> Self:
        """A batch's scores from those of its shares, each with its samples' places."""
        size = sum(len(places) for places, _ in parts)
        whole = cls([None] * size, {})
        for places, part in parts:
            aligned: list[tuple[list[Any], list[Any]]] = [(whole.total, part.total)]
            for ours, theirs in ((whole.by_name, part.by_name), (whole.extras, part.extras)):
                aligned += [(ours.setdefault(name, [None] * size), each) for name, each in theirs.items()]
            for target, values in aligned:
                for place, value in zip(places, values, strict=True):
                    target[place] = value
            for name, logged in part.metrics.items():
                whole.metrics.setdefault(name, []).extend(logged)
            whole.failures += part.failures
            whole.first_failure = whole.first_failure or part.first_failure
        return whole
