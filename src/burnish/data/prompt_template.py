"""`--prompt-template`: builds a row's prompt from its columns."""

import re
import string
from collections.abc import Mapping
from typing import Any

from burnish.data.messages import CellError
from burnish.errors import InputError

_FIELD = re.compile(r"([^\[\]\"'{}]+)((?:\[[^\[\]]+\])*)")
_HOW = 'Name a column in braces, as in "Which intent? {text}", and write {{ and }} for braces themselves.'


class PromptTemplate:
    """Text with fields such as `{question}` and `{choices[0]}`."""

    def __init__(self, text: str, renames: Mapping[str, str] = {}) -> None:
        """A field may name a column as the file does, although `renames` has given it another name."""
        renamed = {old: new for new, old in renames.items() if old not in renames}
        self._parts: list[str | tuple[str, list[str]]] = []
        try:
            for literal, field, form, conversion in string.Formatter().parse(text):
                self._parts.append(literal)
                if field is not None:
                    found = _FIELD.fullmatch(field)
                    if not found or form or conversion:
                        raise ValueError(f"{{{field}...}} is no column")
                    self._parts.append((renamed.get(found[1], found[1]), re.findall(r"[^\[\]]+", found[2])))
        except ValueError as error:
            raise InputError(f"--prompt-template cannot be read: {error}. {_HOW}") from None
        self._fields = [part for part in self._parts if not isinstance(part, str)]
        self.columns = tuple(dict.fromkeys(column for column, _ in self._fields))
        if not self.columns:
            raise InputError(f"--prompt-template would give every row the same prompt. {_HOW}")

    @property
    def has_one_field(self) -> bool:
        return len(self.columns) == 1 and not any(keys for _, keys in self._fields)

    def fill(self, cells: Mapping[str, Any]) -> str:
        return "".join(part if isinstance(part, str) else _value(cells, *part) for part in self._parts)

    def values(self, cells: Mapping[str, Any]) -> list[str]:
        """What the row adds to the wording, by which it is known under any wording."""
        fields = {str(field): field for field in self._fields}
        values = [_value(cells, *fields[key]).strip() for key in sorted(fields)]
        if not any(values):
            raise CellError(f"{self.columns[0]!r} is empty. Fill it in or remove the row.")
        return values


def _value(cells: Mapping[str, Any], column: str, keys: list[str]) -> str:
    value = cells.get(column)
    for key in keys:
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            raise CellError(f"{column!r} has no [{key}], which --prompt-template names. Mend one of them.")
    if isinstance(value, list | dict):
        raise CellError(
            f"{column!r} holds {value!r:.60}. In --prompt-template, pick a text: {{{column}[0]}}."
        )
    return "" if value is None else str(value)
