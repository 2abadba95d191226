"""From Arrow's rows to records, for Parquet files and data sets alike."""

import datetime
import json
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from burnish.data.columns import (
    MEDIA_COLUMNS,
    TEMPLATE_COLUMNS,
    TEXT_ALONE,
    count_named,
    listed,
    needed_columns,
)
from burnish.data.formats.stream import Records
from burnish.errors import InputError
from burnish.json_values import in_json_types

logger = logging.getLogger("burnish")

# One of these keys marks a message or a tool, whatever its column is called.
_MARKS = {"role", "from", "function", "parameters"}


def readable_columns(schema: Any, name: str, wanted: Collection[str]) -> list[str]:
    """All but pandas' row labels, and the hashes and other bytes that nobody asked for."""
    if repeated := [column for column, count in Counter(schema.names).items() if count > 1]:
        raise InputError(f"{name} names the column {repeated[0]!r} twice. Rename one.")
    needed = needed_columns(schema.names, wanted)
    binary = [each.name for each in schema if has_bytes(each.type) and each.name not in needed]
    if media := [column for column in binary if count_named([column], MEDIA_COLUMNS)]:
        raise InputError(
            f"{name} has pictures or sound in {listed(media)}, {TEXT_ALONE} "
            "If the rows make sense without, remove the column."
        )
    if binary:
        logger.warning("%s: columns of binary data are left out: %s.", name, listed(binary))
    return [each for each in schema.names if each not in binary and not each.startswith("__index_level_")]


def has_bytes(kind: Any) -> bool:
    if kind.num_fields:
        return any(has_bytes(kind.field(place).type) for place in range(kind.num_fields))
    return "binary" in str(kind)


def arrow_records(rows: Iterable[dict[str, Any]], name: str) -> Records:
    for number, row in enumerate(rows, 1):
        try:
            yield number, in_json_types(row, _plain)
        except UnicodeDecodeError:
            raise InputError(f"{name} row {number} holds bytes that are not UTF-8 text. Remove it.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return None if math.isnan(value) else value  # NaN is pandas' missing value.
    if isinstance(value, bytes):
        return value.decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def without_padding(
    rows: Iterable[dict[str, Any]], schema: Any, wanted: Collection[str], json_as_text: bool = False
) -> Iterator[dict[str, Any]]:
    """Arrow gives every object in a column the keys of all the others, as nulls. A template would print them.

    Columns that no template sees keep their nulls, which a reward may look up.
    """
    kinds = {field.name: field.type for field in schema if _is_rendered(field, wanted)}
    for row in rows:
        for column in kinds.keys() & row.keys():
            row[column] = _unpadded(row[column], kinds[column], json_as_text)
        yield row


def _is_rendered(field: Any, wanted: Collection[str]) -> bool:
    if count_named([field.name], TEMPLATE_COLUMNS):
        return True
    item = field.type.value_type if _is_list(field.type) else field.type
    marked = _is_struct(item) and not _MARKS.isdisjoint(item.names)
    return bool(count_named([field.name], wanted)) and (marked or (_is_list(field.type) and _is_json(item)))


def _unpadded(value: Any, kind: Any, json_as_text: bool) -> Any:
    """A null in a list, a map or a JSON value is one that somebody wrote."""
    if isinstance(value, dict) and _is_struct(kind):
        fields = {field.name: field.type for field in kind}
        given = {key: item for key, item in value.items() if item is not None}
        return {key: _unpadded(item, fields.get(key), json_as_text) for key, item in given.items()}
    if isinstance(value, list) and _is_list(kind):
        return [_unpadded(item, kind.value_type, json_as_text) for item in value]
    if json_as_text and isinstance(value, str) and _is_json(kind):
        return json.loads(value)
    return value


def _is_struct(kind: Any) -> bool:
    return hasattr(kind, "names")


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
