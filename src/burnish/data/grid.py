"""From rows of text cells to records, for CSV files and workbooks alike."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from burnish.data.columns import count_named
from burnish.data.limits import check_columns
from burnish.data.stream import Records
from burnish.errors import InputError

logger = logging.getLogger("burnish")

HEADER_SEARCH_ROWS = 50
_BLANK = ("", "\x1a")
Rows = Iterable[tuple[int, list[str]]]


@dataclass(frozen=True)
class Header:
    number: int
    cells: list[str]

    @cached_property
    def names(self) -> list[str]:
        return [cell.strip().lstrip("\ufeff") for cell in self.cells]

    @cached_property
    def width(self) -> int:
        return sum(map(bool, self.names))

    def count(self, wanted: Collection[str]) -> int:
        return count_named(self.names, wanted)


def possible_headers(rows: Rows, wanted: Collection[str]) -> Iterator[Header]:
    widest_above = 0
    for number, cells in rows:
        row = Header(number, cells)
        # Directly below a row as wide as itself, a cell that says "prompt" is data, not a name.
        if row.width and (
            row.width > widest_above or row.count(wanted) == row.width or row.count(wanted) > 1
        ):
            yield row
        widest_above = max(widest_above, row.width) if row.width else 0


def warn_of_title(name: str, unit: str, header: Header) -> None:
    logger.warning("%s: %s %d is the header; the text above it is left out.", name, unit, header.number)


def records(rows: Rows, header: Header, name: str, unit: str, surplus_fix: str) -> Records:
    """The rows below the header that are not blank, by column name."""
    last = max(place for place, column in enumerate(header.names, 1) if column)
    names, where = header.names[:last], f"{name} {unit} {header.number}"
    check_columns(len(names), where)
    if repeated := [column for column, count in Counter(names).items() if column and count > 1]:
        raise InputError(f"{where} names the column {repeated[0]!r} twice. Rename one.")
    # A column with no name, such as pandas' index, exists only where it holds something.
    unnamed = [f"column {place}" for place, column in enumerate(names, 1) if not column]
    keys = [column or f"column {place}" for place, column in enumerate(names, 1)]
    short, echoes = Tally(), Tally()
    for number, cells in rows:
        if (not cells or cells[0].strip() in _BLANK) and "".join(cells).strip() in _BLANK:
            continue
        if len(cells) < last:
            short.add(number)
            cells = cells + [""] * (last - len(cells))
        elif len(cells) > last and "".join(cells[last:]).strip():
            raise InputError(
                f"{name} {unit} {number} has {len(cells)} cells, but the header has {last}. {surplus_fix}"
            )
        if names[-1] in cells[last - 1] and Header(number, cells[:last]).names == names:
            echoes.add(number)
            continue
        record = dict(zip(keys, cells, strict=False))
        for key in unnamed:
            if not record[key]:
                del record[key]
        yield number, record
    short.warn(name, unit, "Rows with fewer cells than the header are filled with empty ones")
    echoes.warn(name, unit, "Rows that repeat the header are left out")


@dataclass
class Tally:
    """One warning for an oddity, however many rows have it."""

    rows: int = 0
    first: int = 0

    def add(self, number: int) -> None:
        self.rows += 1
        self.first = self.first or number

    def warn(self, name: str, unit: str, what: str) -> None:
        if self.rows:
            logger.warning("%s: %s (%d, first on %s %d).", name, what, self.rows, unit, self.first)
