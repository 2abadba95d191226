"""From rows of text cells to records, for CSV files and workbooks alike."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from burnish.data.columns import count_named
from burnish.data.formats.stream import Records
from burnish.data.limits import check_columns
from burnish.errors import InputError

logger = logging.getLogger("burnish")

HEADER_SEARCH_ROWS = 50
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


def leave_out_title(above: Rows, header: Header, name: str, unit: str) -> None:
    """Several rows as wide as the header, right above it, are data among which it was sorted."""
    widths = [Header(number, cells).width for number, cells in above]
    if len(widths) > 1 and min(widths[-2:]) >= header.width:
        raise InputError(
            f"{name} {unit} {header.number} is the header, but has rows of data above it. "
            f"Move it to the top. If they are a title, put an empty {unit} below them."
        )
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
    echoes, folded = [], [column.casefold() for column in names]
    named = set(folded) - {""}
    for number, cells in rows:
        if (not cells or not cells[0].strip()) and not "".join(cells).strip():
            continue
        if len(cells) < last:
            raise InputError(
                f"{name} {unit} {number} has only {len(cells)} of the header's {last} cells. If it is whole, "
                "add a separator for each empty cell. Put a cell that holds a line break in quotes."
            )
        if len(cells) > last and "".join(cells[last:]).strip():
            raise InputError(
                f"{name} {unit} {number} has {len(cells)} cells, but the header has {last}. {surplus_fix}"
            )
        ends_in_a_name = cells[last - 1].strip().casefold() in named
        if ends_in_a_name and _repeats(Header(number, cells[:last]), folded, f"{name} {unit}"):
            echoes.append(number)
            continue
        record = dict(zip(keys, cells, strict=False))
        for key in unnamed:
            if not record[key]:
                del record[key]
        yield number, record
    if echoes:
        logger.warning(
            "%s: Rows that repeat the header are left out (%d, first on %s %d).",
            name,
            len(echoes),
            unit,
            echoes[0],
        )


def _repeats(row: Header, folded: list[str], where: str) -> bool:
    """Whether the row is the header again, as in files joined end to end."""
    again = [column.casefold() for column in row.names]
    if again != folded and sorted(again) == sorted(folded):
        raise InputError(
            f"{where} {row.number} repeats the header in another order, so the cells below it are in "
            "other columns. Give both parts the same order."
        )
    return again == folded
