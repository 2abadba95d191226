"""Reads a file with one JSON object on each line."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from burnish.data.textfile import open_text
from burnish.errors import InputError

_FIX = 'Each line must hold one whole object, such as {"prompt": "Hello"}.'
# Files joined end to end keep their byte-order marks.
_PADDING = " \t\n\ufeff\x1a"


def read_jsonl(path: Path, name: str, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    decode = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False).decode
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not (text := line.strip(_PADDING)):
                continue
            if text.startswith("["):
                raise InputError(f"{name} line {number} starts a JSON list, not an object. {_FIX}")
            try:
                record = decode(text)
            except json.JSONDecodeError as error:
                cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
                raise InputError(f"{name} line {number} is not valid JSON ({cause}). {_FIX}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{name} line {number} cannot be read: {error}.") from None
            if not isinstance(record, dict):
                raise InputError(f"{name} line {number} is not a JSON object. {_FIX}")
            yield number, record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(record, key=keys.count)!r} is given twice. Remove one")
    return record
