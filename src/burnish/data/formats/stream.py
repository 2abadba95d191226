"""What every reader returns: records, each with a number by which its owner can find it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Records = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class Stream:
    name: str
    unit: str  # What a record's number counts: "line" or "row".
    records: Records
    lists_as_text: bool = False  # A cell's text may spell out a message list.
    unnamed_splits: tuple[str, ...] = ()  # A data set's splits, if the source named none of them.

    def where(self, number: int) -> str:
        return f"{self.name} {self.unit} {number}"
