"""Finds the rows in JSON that is not a plain list of objects."""

from collections.abc import Collection
from typing import Any

from burnish.data.columns import count_named, listed
from burnish.data.messages import is_message
from burnish.errors import InputError


def as_record(item: Any, wanted: Collection[str]) -> dict[str, Any] | None:
    """The row that a bare text or a bare message list stands for."""
    if isinstance(item, str):
        return {"text" if "text" in wanted else "prompt": item}
    if _is_conversation(item):
        return {"messages" if "messages" in wanted else "prompt": item}
    return None


def rows_within(whole: Any, name: str, wanted: Collection[str]) -> list[Any] | None:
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
