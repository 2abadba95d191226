"""Reads JSON files: an object on each line, a list of rows, or one object that holds the rows."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from burnish.data.jsonscan import DECODER, PADDING, Item, Scanner, unreadable
from burnish.data.jsonwrapped import as_record, rows_within
from burnish.data.stream import Records, Stream
from burnish.data.textfile import lines_of, open_text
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
    if len(first) == 1 and not first[0].listed and (rows := rows_within(first[0].value, name, wanted)):
        numbered = (Item(number, row, listed=True) for number, row in enumerate(rows, 1))
        return Stream(name, "row", _records(numbered, name, wanted, "row"))
    return Stream(name, "line", _records(chain(first, items), name, wanted))


def _items(path: Path, name: str) -> Iterator[Item]:
    with open_text(path) as file:
        yield from Scanner(file, name).items()


def _records(items: Iterator[Item], name: str, wanted: Collection[str], unit: str = "line") -> Records:
    for number, value, listed in items:
        record: dict[str, Any] | None = value if isinstance(value, dict) else None
        if record is None and (not listed or (record := as_record(value, wanted)) is None):
            raise InputError(
                f'{name} {unit} {number} holds {value!r:.60}. Write each row as {{"prompt": "Hello"}}.'
            )
        yield number, record
