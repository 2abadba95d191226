"""Turns any kind of source into one stream of numbered records."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from burnish.data.delimited import read_csv
from burnish.data.jsonl import read_jsonl
from burnish.errors import InputError

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Records = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class _Format:
    # Takes the file, its name for messages, and the column names by which to know a header.
    read: Callable[[Path, str, Collection[str]], Records]
    text_only: bool


_JSONL = _Format(read_jsonl, text_only=False)
_CSV = _Format(read_csv, text_only=True)
_FORMATS = {".jsonl": _JSONL, ".ndjson": _JSONL, ".csv": _CSV, ".tsv": _CSV}


@dataclass(frozen=True)
class Stream:
    name: str
    unit: str  # What a record's number counts: "line" or "row".
    records: Records
    text_only: bool  # A message list can only be there as text in a cell.

    def where(self, number: int) -> str:
        return f"{self.name} {self.unit} {number}"


def open_stream(source: Source, name: str | None, wanted: Collection[str]) -> Stream:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if (file_format := _FORMATS.get(path.suffix.lower())) is None:
            cause = "is not of a known type" if path.exists() else "does not exist"
            raise InputError(f"{path} {cause}. Give a data file that ends in one of {', '.join(_FORMATS)}.")
        name = name or path.name
        return Stream(name, "line", file_format.read(path, name, wanted), file_format.text_only)
    name = name or "data"
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            f"{name} is of type {type(source).__name__}. Give a path, a list of dicts or one "
            'datasets.Dataset, such as dataset["train"].'
        )
    return Stream(name, "row", _read_memory(source, name), text_only=False)


def _read_memory(rows: Iterable[Any], name: str) -> Records:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(
                f"{name} row {number} is of type {type(row).__name__}. "
                'Give each row as a dict, such as {"prompt": "Hello"}.'
            )
        record = {}
        for column, cell in row.items():
            try:
                record[_key(column)] = _plain(cell)
            except (TypeError, RecursionError) as error:
                raise InputError(
                    f"{name} row {number}: column {column!r} cannot be saved as JSON with the run ({error}). "
                    "Convert it to text, numbers, lists and dicts, or drop the column."
                ) from None
        yield number, record


def _plain(value: Any) -> Any:
    """The value in JSON's own types, so that it reads back from the run folder the same."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        return _plain(value.tolist())
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _key(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError(f"the key {key!r} is not text")
    return key
