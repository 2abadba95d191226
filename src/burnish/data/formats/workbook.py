"""Reads the table in an xlsx workbook. Every cell becomes text, as it would in a CSV file."""

import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from burnish.data.columns import listed, needed_columns
from burnish.data.formats import grid
from burnish.data.formats.cellformats import as_typed, is_shown_as_read
from burnish.data.formats.grid import HEADER_SEARCH_ROWS, Header, Rows
from burnish.data.formats.opening import CHUNK, open_seekable
from burnish.data.formats.stream import Records, Stream
from burnish.data.limits import ALWAYS_UNPACKED_BYTES, check_expansion
from burnish.errors import InputError

# Empty rows and cells take no room in the file, but each takes time to pass.
MAX_SHEET_ROWS = 1_048_576
MAX_SHEET_CELLS = 50_000_000
_AS_CSV = "If you trust it, save its sheet as CSV."
_SURPLUS_FIX = "Give the column a name, or clear the cell."

_MERGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")
_HIDDEN = re.compile(rb"""<(?:\w+:)?(row|col)(\s[^<>]*?\bhidden=["'](?:1|true)["'][^<>]*)>""")
_NUMBER = re.compile(rb"""\s(r|min|max)=["'](\d{1,7})["']""")
_LONGEST_TAG = 1000


class _Date(str):
    """A cell that the spreadsheet took for a date, and shows in another form than 2025-03-04."""


class _Fault(str):
    """An error such as #N/A, or a formula that no spreadsheet has worked out yet."""


def read_workbook(path: Path, name: str, wanted: Collection[str]) -> Stream:
    return Stream(name, "row", _read(path, name, wanted), lists_as_text=True)


def _read(path: Path, name: str, wanted: Collection[str]) -> Records:
    with open_seekable(path) as file, ExitStack() as books:
        try:
            _check_archive(file, path.stat().st_size, name)
            book = books.enter_context(closing(_load(file, results=False)))
            # A workbook is opened for its formulas or for their results. Most need only the first.
            results = cache(lambda: books.enter_context(closing(_load(file, results=True))))
            sheets = (each for each in book.worksheets if each.sheet_state == "visible")
            yield from _table({each: _rows(each, results, name) for each in sheets}, name, wanted)
        except InputError:
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
            raise InputError(
                f"{name} cannot be read as a workbook ({error}). Save it again as .xlsx, with no password."
            ) from None


def _check_archive(file: IO[bytes], size: int, name: str) -> None:
    """zipfile never reads past a part's declared size, so the declarations can be trusted."""
    with zipfile.ZipFile(file) as archive:
        parts = archive.infolist()
    check_expansion(sum(part.file_size for part in parts), size, name, _AS_CSV)
    for part in parts:
        # These are held whole as trees, many times their size.
        if part.filename.endswith(("styles.xml", "workbook.xml")) and part.file_size > ALWAYS_UNPACKED_BYTES:
            raise InputError(f"{name} has {part.file_size:,} bytes in {part.filename}, too many. {_AS_CSV}")


def _load(file: IO[bytes], results: bool) -> Any:
    import openpyxl  # type: ignore[import-untyped]  # Slow to import, and most runs never need it.

    # Its warnings are about formatting that would be lost on saving, and nothing is saved here.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    return openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)


def _table(sheets: dict[Any, Iterator[tuple[int, list[str]]]], name: str, wanted: Collection[str]) -> Records:
    tops = {sheet: list(islice(rows, HEADER_SEARCH_ROWS)) for sheet, rows in sheets.items()}
    headers = {sheet: header for sheet, top in tops.items() if (header := _find_header(top, wanted))}
    if not headers:
        return
    sheet = _choose_sheet(headers, name, wanted)
    header, top = headers[sheet], tops[sheet]
    if any("".join(cells).strip() for _, cells in top[: header.number - 1]):
        grid.leave_out_title(top[: header.number - 1], header, name, "row")
    below = _fill_down(chain(top[header.number :], sheets[sheet]), _find_merges(sheet))
    hidden_rows, hidden_columns = _find_hidden(sheet)
    needed = needed_columns(header.names, wanted)
    for column in needed:
        if any(header.names.index(column) + 1 in span for span in hidden_columns):
            raise InputError(f"{name} hides the column {column!r}. Show it to use it, or else delete it.")
    rows = ((number, cells + [""] * (len(header.cells) - len(cells))) for number, cells in below)
    for number, record in grid.records(rows, header, name, "row", _SURPLUS_FIX):
        if number in hidden_rows:
            raise InputError(
                f"{name} row {number} is hidden or filtered out. Show the hidden rows to use them, "
                "or copy the visible ones to a new workbook."
            )
        for column in needed:
            if isinstance(record[column], _Fault | _Date):
                raise _unusable(record[column], f"{name} row {number}: column {column!r}")
        yield number, record


def _unusable(cell: str, where: str) -> InputError:
    if isinstance(cell, _Date):
        return InputError(
            f"{where} holds the date {cell}, which a spreadsheet also makes of a typed 3/4 or 1-2. "
            "Format the cell as text and type it again, or format it as yyyy-mm-dd to use that date."
        )
    return InputError(
        f"{where} holds {cell!r:.60}, an error or a formula with no saved result. "
        "Mend it or make it text, and save it from a spreadsheet."
    )


def _find_header(top: list[tuple[int, list[str]]], wanted: Collection[str]) -> Header | None:
    def merit(row: Header) -> tuple[int, bool, int]:
        return row.count(wanted), row.width > 1, -row.number

    return max(grid.possible_headers(top, wanted), key=merit, default=None)


def _choose_sheet(headers: dict[Any, Header], name: str, wanted: Collection[str]) -> Any:
    most = max(header.count(wanted) for header in headers.values())
    best = [sheet for sheet, header in headers.items() if header.count(wanted) == most]
    if most and len(best) > 1:
        raise InputError(
            f"{name} has several sheets that could hold the data: {listed(each.title for each in best)}. "
            "Hide all but one, or save each as a file of its own."
        )
    return max(best, key=lambda sheet: headers[sheet].width)


def _rows(sheet: Any, results: Callable[[], Any], name: str) -> Iterator[tuple[int, list[str]]]:
    computed, spanned = None, 0
    for number, row in _numbered(sheet):
        spanned += len(row)
        if number > MAX_SHEET_ROWS or spanned > MAX_SHEET_CELLS:
            raise InputError(
                f"{name} passes the limit of {MAX_SHEET_ROWS:,} rows or {MAX_SHEET_CELLS:,} cells a sheet, "
                f"empty ones included. {_AS_CSV}"
            )
        if not row and number > HEADER_SEARCH_ROWS:
            continue
        cells = ["" if cell.value is None else _text(cell) for cell in row]
        if formulas := [place for place, cell in enumerate(row) if cell.data_type == "f"]:
            computed = computed or _numbered(results()[sheet.title])
            same_row = next(each for reached, each in computed if reached == number)
            for place in formulas:
                cells[place] = _result(same_row[place], formula=cells[place])
        yield number, cells


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs write a wrong size, at which openpyxl would stop.
    return enumerate(sheet.iter_rows(), 1)


def _result(cell: Any, formula: str) -> str:
    if cell.value is not None:
        return _text(cell)
    return "" if cell.data_type == "str" else _Fault(formula)


def _text(cell: Any) -> str:
    text = as_typed(cell.value, None if cell.data_type == "s" else cell.number_format)
    if cell.data_type == "d" and not is_shown_as_read(cell.value, cell.number_format):
        return _Date(text)
    return _Fault(text) if cell.data_type == "e" else text


def _find_tags(sheet: Any, pattern: re.Pattern[bytes], word: bytes) -> Iterator[tuple[bytes, ...]]:
    """openpyxl reports merged and hidden cells only when it holds the whole sheet in memory."""
    with sheet._get_source() as xml:
        text = b""
        while chunk := xml.read(CHUNK):
            text = text[-_LONGEST_TAG:] + chunk
            if word in text:
                yield from pattern.findall(text)


def _find_hidden(sheet: Any) -> tuple[set[int], set[range]]:
    """The rows, and the spans of columns. Both count from 1."""
    rows, columns = set(), set()
    for tag, attributes in _find_tags(sheet, _HIDDEN, b"hidden"):
        numbers = {key: int(digits) for key, digits in _NUMBER.findall(attributes)}
        if tag == b"row":
            rows.add(numbers.get(b"r", 0))
        else:
            columns.add(range(numbers.get(b"min", 0), numbers.get(b"max", 0) + 1))
    return rows, columns


def _find_merges(sheet: Any) -> dict[int, dict[int, int]]:
    """By first row: the place of each merged cell that starts there, and its last row."""
    merges = defaultdict[int, dict[int, int]](dict)
    for letters, first, last in _find_tags(sheet, _MERGE, b"mergeCell"):
        column = sum(26**power * (letter - ord("@")) for power, letter in enumerate(reversed(letters)))
        merges[int(first)][column - 1] = int(last)
    return merges


def _fill_down(rows: Rows, merges: dict[int, dict[int, int]]) -> Rows:
    """A cell merged over several rows shows its value in each, but a workbook keeps it only in the first.

    A row that holds nothing of its own stays blank.
    """
    held: dict[int, tuple[str, int]] = {}
    for number, cells in rows:
        held = {place: (text, last) for place, (text, last) in held.items() if last >= number}
        for place, (text, _) in held.items() if any(cells) else ():
            cells += [""] * (place + 1 - len(cells))
            cells[place] = text
        starting = merges.get(number, {}).items()
        held |= {place: (cells[place], last) for place, last in starting if place < len(cells)}
        yield number, cells
