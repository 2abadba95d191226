"""Reads CSV as spreadsheets and people write it. Every cell stays text."""

import csv
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from burnish.data.formats import grid
from burnish.data.formats.grid import HEADER_SEARCH_ROWS, Header, Rows
from burnish.data.formats.opening import lines_of, open_text
from burnish.data.formats.stream import Records, Stream
from burnish.data.limits import MAX_COLUMNS, MAX_ROW_CHARACTERS, too_long
from burnish.errors import InputError

_DELIMITERS = ",;\t|"
_QUOTING_FIX = (
    'Put a cell that holds a separator, a quote or a line break in quotes, and write " inside it as "".'
)


def read_csv(path: Path, name: str, wanted: Collection[str]) -> Stream:
    return Stream(name, "line", _read(path, name, wanted), lists_as_text=True)


def _read(path: Path, name: str, wanted: Collection[str]) -> Records:
    # The csv module's own limit, 131,072 characters, is less than a long prompt.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        lines = lines_of(file, name)
        top = list(islice(lines, HEADER_SEARCH_ROWS))
        if (found := _find_header(top, wanted)) is None:
            return
        header, delimiter = found
        above = top[: header.number - 1]
        if any(line.startswith("```") for line in above):
            raise InputError(f"{name} is wrapped in a Markdown code fence. Remove the lines with ```.")
        if any(line.strip(f"{_DELIMITERS} \n") and not line.startswith("sep=") for line in above):
            grid.leave_out_title(_trial_rows(above, delimiter), header, name, "line")
        rows = _rows(chain(top[len(above) :], lines), header, delimiter, name)
        yield from grid.records(rows, header, name, "line", _QUOTING_FIX)


def _find_header(lines: list[str], wanted: Collection[str]) -> tuple[Header, str] | None:
    """The first row that names the most wanted columns, and the delimiter that shows them."""
    best = None
    for delimiter in _DELIMITERS:
        rows = list(_trial_rows(lines, delimiter))
        for row in grid.possible_headers(rows, wanted):
            divides = row.width > 1 and _is_usual_width(row, rows)
            merit = (row.count(wanted), divides, -row.number, len(row.cells))
            if best is None or merit > best[0]:
                best = merit, (row, delimiter)
    return best[1] if best else None


def _trial_rows(lines: list[str], delimiter: str) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter)
    line = 1
    with suppress(csv.Error):
        for cells in reader:
            yield line, cells[: MAX_COLUMNS + 1]
            line = reader.line_num + 1


def _is_usual_width(header: Header, rows: Rows) -> bool:
    """Whether the delimiter divides most rows alike, and is not just a character in someone's text."""
    widths = [len(cells) for line, cells in rows if cells and line > header.number]
    return 2 * widths.count(len(header.cells)) > len(widths)


def _space_follows_delimiter(header: Header) -> bool:
    # A name padded on both sides says nothing about how the cells below were typed.
    first, *later = header.cells
    return bool(later) and all(cell.startswith(" ") for cell in later) and not first.startswith(" ")


def _rows(lines: Iterable[str], header: Header, delimiter: str, name: str) -> Rows:
    """The rows below the header, each with the line on which it starts."""
    spaced = _space_follows_delimiter(header)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = header.number
    try:
        for cells in reader:
            if line > header.number:
                yield line, cells
            line = header.number + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{name} line {line} has an unclosed quote, or") from None
        raise InputError(
            f"{name} line {line} has a stray or unclosed quote ({error}). {_QUOTING_FIX}"
        ) from None
