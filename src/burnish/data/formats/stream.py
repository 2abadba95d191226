"""What every reader returns: records, each with a number by which its owner can find it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from burnish.data.columns import count_named

Records = Iterator[tuple[int, dict[str, Any]]]

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_ALPACA_COLUMNS = ("input", "context", "output", "response", "history")


@dataclass(frozen=True)
class Stream:
    name: str
    unit: str  # What a record's number counts: "line" or "row".
    records: Records
    lists_as_text: bool = False  # A cell's text may spell out a message list.
    unnamed_splits: tuple[str, ...] = ()  # A data set's splits, if the source named none of them.

    def where(self, number: int) -> str:
        return f"{self.name} {self.unit} {number}"


def needed_columns(found: Collection[str], wanted: Collection[str]) -> list[str]:
    """Those that were asked for, and those that reach the tokens beside them."""
    alpaca = _ALPACA_COLUMNS if count_named(found, ["instruction"]) else ()
    names = (*wanted, *TEMPLATE_COLUMNS, "system", *alpaca)
    return [column for column in found if count_named([column], names)]
