"""Walks through a JSON file value by value, so that a long list needs little memory and rows have lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from burnish.data.limits import MAX_ROW_CHARACTERS, too_deep, too_long
from burnish.errors import InputError

# Files joined end to end keep their byte-order marks.
PADDING = " \t\n\ufeff"
# A file that is one object has to be decoded at once.
MAX_OBJECT_CHARACTERS = 256_000_000
_CHUNK = 1 << 16
_CONTENT = re.compile(f"[^{PADDING}]")
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_FIX = "JSON needs double quotes, commas between items, and no comments."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} is given twice. Remove one")
    return record


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def unreadable(where: str, error: Exception, fix: str) -> InputError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{where} cannot be read: {error}.")
    if error.doc.startswith("```", error.pos):
        return InputError(f"{where} is a Markdown code fence. Remove the lines with ```.")
    rest = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    place = f"at {rest!r}" if rest else "at its end"
    return InputError(f"{where} is not valid JSON ({error.msg.removesuffix(' at')} {place}). {fix}")


class Item(NamedTuple):
    number: int
    value: Any
    listed: bool


class Scanner:
    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._buffer, self._position, self._line = "", 0, 1

    def items(self) -> Iterator[Item]:
        """The values at the top of the file, with each list there opened up."""
        first = True
        while self._peek():
            if self._take("["):
                yield from self._list()
            else:
                yield Item(self._line, self._value(is_row=not first), listed=False)
                self._take(",")
            first = False

    def _list(self) -> Iterator[Item]:
        while not self._take("]"):
            if not self._peek():
                raise InputError(f"{self._name} ends on line {self._line}, before its list does. Is it cut?")
            yield Item(self._line, self._value(is_row=True), listed=True)
            if not self._take(",") and self._peek() not in ("]", ""):
                raise InputError(f"{self._name} line {self._line} needs a comma before it, between the rows.")

    def _value(self, is_row: bool) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                near_end = len(self._buffer) - error.pos <= _LONGEST_TOKEN
                if (near_end or error.msg.startswith("Unterminated")) and self._read_more(is_row):
                    continue
                raise unreadable(self._where(error.pos), error, _FIX) from None
            except (ValueError, RecursionError) as error:
                raise unreadable(self._where(self._position), error, _FIX) from None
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
