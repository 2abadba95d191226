"""Turns any kind of source into one stream of numbered records."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from burnish.data.formats import gym
from burnish.data.formats.arrow import without_padding
from burnish.data.formats.data_sets import pinned_place, read_data_set
from burnish.data.formats.opening import unopened
from burnish.data.formats.readers import READERS, reader_for
from burnish.data.formats.stream import Records, Stream
from burnish.data.limits import too_deep
from burnish.errors import InputError
from burnish.json_values import in_json_types

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_HUB = "hf:"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.:@%\[\]-]+")


def open_stream(source: Source, name: str | None, wanted: Collection[str]) -> Stream:
    if isinstance(source, str | os.PathLike):
        return _open_named(os.fspath(source), name, wanted)
    name = name or "data"
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            f"{name} is of type {type(source).__name__}. Give a path, a list of dicts or one "
            'datasets.Dataset, such as dataset["train"].'
        )
    records = _read_memory(source, name)
    if (schema := getattr(getattr(source, "features", None), "arrow_schema", None)) is not None:
        records = enumerate(without_padding((record for _, record in records), schema, wanted), 1)
    return Stream(name, "row", records)


def absolute_source(source: str) -> str:
    """The same source, named so that it is found from any directory."""
    if source.startswith(gym.PREFIX):
        return source
    if source.startswith(_HUB):
        place, *choices = _parts(source.removeprefix(_HUB))
        return _HUB + ":".join([pinned_place(place, choices), *choices])
    path, choices = _path_and_choices(source)
    return ":".join([str(path.resolve()), *choices])


def _open_named(source: str, name: str | None, wanted: Collection[str]) -> Stream:
    if source.startswith(gym.PREFIX):
        return gym.read_task(source, name or source)
    if source.startswith(_HUB):
        place, *choices = _parts(source.removeprefix(_HUB))
        return read_data_set(place, choices, name or source, wanted)
    path, choices = _path_and_choices(source)
    reader = reader_for(path.name)
    try:
        path.stat()
    except OSError as error:
        on_hub = not reader and _HUB_NAME.fullmatch(source)
        hint = f" For a data set on the Hugging Face Hub, write {_HUB}{source}" if on_hub else ""
        raise unopened(path, error, hint) from None
    if path.is_dir():
        folder = path.resolve()
        return read_data_set(str(folder), choices, name or ":".join([folder.name, *choices]), wanted)
    if not path.is_file():
        raise InputError(f"{path} is a stream, which a resumed run could not read again. Save it as a file.")
    if reader is None:
        raise InputError(
            f"{path} is not of a known type. Give a data file that ends in one of {', '.join(READERS)}, "
            "with or without .gz."
        )
    return reader(path, name or path.name, wanted)


def _parts(name: str) -> list[str]:
    """Those between colons. The colon of a slice, as in train[:100], parts nothing."""
    return re.split(r":(?![^\[]*\])", name)


def _path_and_choices(source: str) -> tuple[Path, list[str]]:
    """A folder may be followed by a config and a split, each after a colon."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user)
    stem, *choices = _parts(path.name)
    if choices and not os.path.lexists(path) and (folder := path.parent / stem).is_dir():
        return folder, choices
    return path, []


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
                record[_key(column)] = in_json_types(cell, _plain, _key)
            except RecursionError:
                raise too_deep(f"{name} row {number}") from None
            except TypeError as error:
                raise InputError(
                    f"{name} row {number}: column {column!r} cannot be saved as JSON with the run ({error}). "
                    "Convert it to text, numbers, lists and dicts, or drop the column."
                ) from None
        yield number, record


def _plain(value: Any) -> Any:
    """Refuses a value that would not read back from the run folder the same."""
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        return in_json_types(value.tolist(), _plain, _key)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _key(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError(f"the key {key!r} is not text")
    return key
