"""Reads CSV as spreadsheets and people write it. Every cell stays text."""

import csv
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from burnish.data.columns import loose
from burnish.data.textfile import open_text
from burnish.errors import InputError

logger = logging.getLogger("burnish")

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
# The csv module's own limit, 131,072 characters, is less than a long prompt.
_MAX_CELL_CHARACTERS = 1 << 27
_QUOTING_FIX = (
    'Put a cell that holds a separator, a quote or a line break in quotes, and write " inside it as "".'
)


@dataclass(frozen=True)
class _Header:
    line: int
    cells: list[str]
    delimiter: str

    @property
    def names(self) -> list[str]:
        return [cell.strip().lstrip("\ufeff") for cell in self.cells]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def space_follows_delimiter(self) -> bool:
        # A name padded on both sides says nothing about how the cells below were typed.
        later = self.cells[1:]
        return (
            bool(later) and all(cell.startswith(" ") for cell in later) and not self.cells[0].startswith(" ")
        )

    def count(self, wanted: Collection[str]) -> int:
        return len({loose(name) for name in self.names} & set(map(loose, wanted)))


def read_csv(path: Path, name: str, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    with open_text(path) as file:
        top = list(islice(file, _HEADER_SEARCH_LINES))
        header = _find_header(top, wanted)
        if header is None:
            return
        if any(line.startswith("```") for line in top[: header.line - 1]):
            raise InputError(f"{name} is wrapped in a Markdown code fence. Remove the lines with ```.")
        above = top[: header.line - 1]
        if any(line.strip(f"{_DELIMITERS} \n") and not line.startswith("sep=") for line in above):
            logger.warning("%s: line %d is the header; the text above it is left out.", name, header.line)
        yield from _records(_rows(chain(top[header.line - 1 :], file), header, name), header, name)


def _find_header(lines: list[str], wanted: Collection[str]) -> _Header | None:
    """The first row that names the most wanted columns, under the delimiter that shows them."""
    candidates = [row for delimiter in _DELIMITERS for row in _possible_headers(lines, delimiter, wanted)]

    def merit(row: _Header) -> tuple[int, bool, int, int]:
        return row.count(wanted), row.width > 1 and _is_usual_width(row, lines), -row.line, len(row.cells)

    return max(candidates, key=merit, default=None)


def _is_usual_width(row: _Header, lines: list[str]) -> bool:
    """Whether the delimiter divides most rows alike, and is not just a character in someone's text."""
    widths = [len(cells) for cells in csv.reader(lines[row.line :], delimiter=row.delimiter) if cells]
    return 2 * widths.count(len(row.cells)) > len(widths)


def _possible_headers(lines: list[str], delimiter: str, wanted: Collection[str]) -> Iterator[_Header]:
    reader = csv.reader(lines, delimiter=delimiter)
    line, widest_above = 1, 0
    for cells in reader:
        row = _Header(line, cells, delimiter)
        line = reader.line_num + 1
        # Directly below a row as wide as itself, a cell that says "prompt" is data, not a name.
        if row.width and (
            row.width > widest_above or row.count(wanted) == row.width or row.count(wanted) > 1
        ):
            yield row
        widest_above = max(widest_above, row.width) if row.width else 0


def _rows(lines: Iterable[str], header: _Header, name: str) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header that are not blank, each with the line on which it starts."""
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.space_follows_delimiter, strict=True
    )
    line = header.line
    try:
        for cells in reader:
            if line > header.line and "".join(cells).strip() not in ("", "\x1a"):
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{name} line {line} has a stray or unclosed quote ({error}). {_QUOTING_FIX}"
        ) from None


def _records(
    rows: Iterable[tuple[int, list[str]]], header: _Header, name: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    names = header.names
    while not names[-1]:
        names.pop()
    if repeated := [column for column in names if column and names.count(column) > 1]:
        raise InputError(f"{name} line {header.line} names the column {repeated[0]!r} twice. Rename one.")
    # A column with no name, such as pandas' index, exists only where it holds something.
    unnamed = [f"column {place}" for place, column in enumerate(names, 1) if not column]
    keys = [column or f"column {place}" for place, column in enumerate(names, 1)]
    short, echoes = _Tally(), _Tally()
    for line, cells in rows:
        if cells[0].lstrip("\ufeff") == header.cells[0] and cells[1:] == header.cells[1:]:
            echoes.add(line)
            continue
        if len(cells) < len(keys):
            short.add(line)
        elif "".join(cells[len(keys) :]).strip():
            raise InputError(
                f"{name} line {line} has {len(cells)} cells, but the header has {len(keys)}. {_QUOTING_FIX}"
            )
        record = dict(zip_longest(keys, cells[: len(keys)], fillvalue=""))
        for key in unnamed:
            if not record[key]:
                del record[key]
        yield line, record
    short.warn(name, "Rows with fewer cells than the header are filled with empty ones")
    echoes.warn(name, "Rows that repeat the header are left out")


@dataclass
class _Tally:
    """One warning for an oddity, however many rows have it."""

    rows: int = 0
    first_line: int = 0

    def add(self, line: int) -> None:
        self.rows += 1
        self.first_line = self.first_line or line

    def warn(self, name: str, what: str) -> None:
        if self.rows:
            logger.warning("%s: %s (%d, first on line %d).", name, what, self.rows, self.first_line)
