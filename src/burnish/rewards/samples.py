"""What rewards are given, and what they give back."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Sample:
    """A completion, as text and token ids, with its data row. The row's `prompt` is text or messages."""

    columns: dict[str, Any]
    text: str
    ids: list[int]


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
