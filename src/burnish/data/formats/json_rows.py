"""Reads JSON files: an object on each line, a list of rows, or one object that holds the rows."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from burnish.data.columns import count_named, listed
from burnish.data.formats.opening import lines_of, open_text
from burnish.data.formats.stream import Records, Stream
from burnish.data.limits import MAX_ROW_CHARACTERS, too_deep, too_long
from burnish.data.messages import is_message
from burnish.errors import InputError

# Files joined end to end keep their byte-order marks.
_PADDING = " \t\n\ufeff"
# A file that is one object has to be decoded at once.
MAX_OBJECT_CHARACTERS = 256_000_000
_CHUNK = 1 << 16
_CONTENT = re.compile(f"[^{_PADDING}]")
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_LINE_FIX = 'Each line must hold one whole object, such as {"prompt": "Hello"}.'
_SYNTAX_FIX = "JSON needs double quotes, commas between items, and no comments."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} is given twice. Remove one")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


class _Item(NamedTuple):
    number: int
    value: Any
    listed: bool


def read_jsonl(path: Path, name: str, wanted: Collection[str]) -> Stream:
    return Stream(name, "line", _read_lines(path, name, wanted))


def _read_lines(path: Path, name: str, wanted: Collection[str]) -> Records:
    with open_text(path) as file:
        opening = file.read(4096).lstrip(_PADDING)
        file.seek(0)
        if opening.startswith(("[", "{\n")):  # A list, or objects that were indented.
            yield from _records(_Scanner(file, name).items(), name, wanted)
            return
        for number, line in enumerate(lines_of(file, name), 1):
            if not (text := line.strip(_PADDING)):
                continue
            try:
                record, end = _DECODER.raw_decode(text)
            except (ValueError, RecursionError) as error:
                raise _unreadable(f"{name} line {number}", error, _LINE_FIX) from None
            if not isinstance(record, dict):
                raise InputError(f"{name} line {number} is not a JSON object. {_LINE_FIX}")
            if end < len(text) and text[end:].strip() != ",":
                raise InputError(f"{name} line {number} goes on after its object has ended. {_LINE_FIX}")
            yield number, record


def read_json(path: Path, name: str, wanted: Collection[str]) -> Stream:
    items = _items(path, name)
    first = list(islice(items, 2))
    if len(first) == 1 and not first[0].listed and (rows := _rows_within(first[0].value, name, wanted)):
        numbered = (_Item(number, row, listed=True) for number, row in enumerate(rows, 1))
        return Stream(name, "row", _records(numbered, name, wanted, "row"))
    return Stream(name, "line", _records(chain(first, items), name, wanted))


def _items(path: Path, name: str) -> Iterator[_Item]:
    with open_text(path) as file:
        yield from _Scanner(file, name).items()


def _records(items: Iterator[_Item], name: str, wanted: Collection[str], unit: str = "line") -> Records:
    for number, value, is_listed in items:
        record: dict[str, Any] | None = value if isinstance(value, dict) else None
        if record is None and (not is_listed or (record := _as_record(value, wanted)) is None):
            raise InputError(
                f'{name} {unit} {number} holds {value!r:.60}. Write each row as {{"prompt": "Hello"}}.'
            )
        yield number, record


def _as_record(item: Any, wanted: Collection[str]) -> dict[str, Any] | None:
    """The row that a bare text or a bare message list stands for."""
    if isinstance(item, str):
        return {"text" if "text" in wanted else "prompt": item}
    if _is_conversation(item):
        return {"messages" if "messages" in wanted else "prompt": item}
    return None


def _rows_within(whole: Any, name: str, wanted: Collection[str]) -> list[Any] | None:
    """The rows of a file that is one object, or None if that object is itself a row."""
    if not isinstance(whole, dict) or not whole:
        return None
    values = list(whole.values())
    if _is_list_of(whole.get("columns"), str) and _is_list_of(whole.get("data"), list):
        return _split_rows(whole["columns"], whole["data"], name)
    if all(isinstance(value, dict) and not is_message(value) for value in values):
        by_column = count_named(whole, wanted) or all(key.isdigit() for key in values[0])
        return _indexed_rows(whole) if by_column else values
    lists = {key: value for key, value in whole.items() if isinstance(value, list) and value}
    lists = {key: value for key, value in lists.items() if not _is_conversation(value)}
    tables = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    if tables and not count_named(whole.keys() - tables.keys(), wanted):
        return _only_table(tables, name, wanted)
    return _column_rows(whole, name) if len(lists) == len(whole) else None


def _only_table(tables: dict[str, list[Any]], name: str, wanted: Collection[str]) -> list[Any]:
    fitting = [key for key, rows in tables.items() if count_named(rows[0], wanted)] or list(tables)
    if len(fitting) > 1:
        raise InputError(
            f"{name} holds several lists of rows: {listed(fitting)}. Save each in a file of its own."
        )
    return tables[fitting[0]]


def _column_rows(columns: dict[str, list[Any]], name: str) -> list[Any]:
    if len(set(map(len, columns.values()))) > 1:
        lengths = ", ".join(f"{key!r} has {len(cells)}" for key, cells in columns.items())
        raise InputError(f"{name} holds columns of different lengths: {lengths}. Make them equal.")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _indexed_rows(columns: dict[str, dict[str, Any]]) -> list[Any]:
    """What pandas' `to_json` writes by default."""
    rows: dict[str, dict[str, Any]] = {}
    for column, cells in columns.items():
        for index, cell in cells.items():
            rows.setdefault(index, {})[column] = cell
    return list(rows.values())


def _split_rows(names: list[str], rows: list[list[Any]], name: str) -> list[Any]:
    for number, cells in enumerate(rows, 1):
        if len(cells) != len(names):
            raise InputError(f"{name} row {number} has {len(cells)} cells for {len(names)} columns. Mend it.")
    return [dict(zip(names, cells, strict=True)) for cells in rows]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _unreadable(where: str, error: Exception, fix: str) -> InputError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{where} cannot be read: {error}.")
    if error.doc.startswith("```", error.pos):
        return InputError(f"{where} is a Markdown code fence. Remove the lines with ```.")
    rest = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    place = f"at {rest!r}" if rest else "at its end"
    return InputError(f"{where} is not valid JSON ({error.msg.removesuffix(' at')} {place}). {fix}")


class _Scanner:
    """Walks through a file value by value, so that a long list needs little memory and rows have lines."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._buffer, self._position, self._line = "", 0, 1

    def items(self) -> Iterator[_Item]:
        """The values at the top of the file, with each list there opened up."""
        first = True
        while self._peek():
            if self._take("["):
                yield from self._list()
            else:
                yield _Item(self._line, self._value(is_row=not first), listed=False)
                self._take(",")
            first = False

    def _list(self) -> Iterator[_Item]:
        while not self._take("]"):
            if not self._peek():
                raise InputError(f"{self._name} ends on line {self._line}, before its list does. Is it cut?")
            yield _Item(self._line, self._value(is_row=True), listed=True)
            if not self._take(",") and self._peek() not in ("]", ""):
                raise InputError(f"{self._name} line {self._line} needs a comma before it, between the rows.")

    def _value(self, is_row: bool) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                near_end = len(self._buffer) - error.pos <= _LONGEST_TOKEN
                if (near_end or error.msg.startswith("Unterminated")) and self._read_more(is_row):
                    continue
                raise _unreadable(self._where(error.pos), error, _SYNTAX_FIX) from None
            except (ValueError, RecursionError) as error:
                raise _unreadable(self._where(self._position), error, _SYNTAX_FIX) from None
            self._advance(end)
            return value

    def _where(self, position: int) -> str:
        line = self._line + self._buffer.count("\n", self._position, position)
        start = f", in the value that starts on line {self._line}," if line > self._line else ""
        return f"{self._name} line {line}{start}"

    def _read_more(self, is_row: bool) -> bool:
        held = len(self._buffer) - self._position
        limit = MAX_ROW_CHARACTERS if is_row else MAX_OBJECT_CHARACTERS
        if held > limit and is_row:
            raise too_long(self._where(self._position))
        if held > limit:
            raise InputError(
                f"{self._name} is one JSON object, longer than the limit of {limit:,} characters. "
                "Save its rows as a JSON list or as JSONL, which have no such limit."
            )
        # Each try decodes the value from its start, so the reads grow.
        if more := self._file.read(min(max(_CHUNK, 3 * held), limit + 1 - held)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that is not padding, or nothing at the file's end."""
        while not (found := _CONTENT.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more(is_row=True):
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        taken = self._peek() == character
        self._position += taken
        return taken

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position
