"""Reads JSON files: an object on each line, a list of rows, or one object that holds the rows."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from burnish.data.columns import count_named, listed
from burnish.data.formats.jsonscan import DECODER, PADDING, Item, Scanner, unreadable
from burnish.data.formats.opening import lines_of, open_text
from burnish.data.formats.stream import Records, Stream
from burnish.data.messages import is_message
from burnish.errors import InputError

_FIX = 'Each line must hold one whole object, such as {"prompt": "Hello"}.'


def read_jsonl(path: Path, name: str, wanted: Collection[str]) -> Stream:
    return Stream(name, "line", _read_lines(path, name, wanted))


def _read_lines(path: Path, name: str, wanted: Collection[str]) -> Records:
    with open_text(path) as file:
        opening = file.read(4096).lstrip(PADDING)
        file.seek(0)
        if opening.startswith(("[", "{\n")):  # A list, or objects that were indented.
            yield from _records(Scanner(file, name).items(), name, wanted)
            return
        for number, line in enumerate(lines_of(file, name), 1):
            if not (text := line.strip(PADDING)):
                continue
            try:
                record, end = DECODER.raw_decode(text)
            except (ValueError, RecursionError) as error:
                raise unreadable(f"{name} line {number}", error, _FIX) from None
            if not isinstance(record, dict):
                raise InputError(f"{name} line {number} is not a JSON object. {_FIX}")
            if end < len(text) and text[end:].strip() != ",":
                raise InputError(f"{name} line {number} goes on after its object has ended. {_FIX}")
            yield number, record


def read_json(path: Path, name: str, wanted: Collection[str]) -> Stream:
    items = _items(path, name)
    first = list(islice(items, 2))
    if len(first) == 1 and not first[0].listed and (rows := _rows_within(first[0].value, name, wanted)):
        numbered = (Item(number, row, listed=True) for number, row in enumerate(rows, 1))
        return Stream(name, "row", _records(numbered, name, wanted, "row"))
    return Stream(name, "line", _records(chain(first, items), name, wanted))


def _items(path: Path, name: str) -> Iterator[Item]:
    with open_text(path) as file:
        yield from Scanner(file, name).items()


def _records(items: Iterator[Item], name: str, wanted: Collection[str], unit: str = "line") -> Records:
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
