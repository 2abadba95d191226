"""Arrow gives every object in a column the keys of all the others, as nulls. A template would print them."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from burnish.data.columns import count_named
from burnish.data.stream import TEMPLATE_COLUMNS

# One of these keys marks a message or a tool, whatever its column is called.
_MARKS = {"role", "from", "function", "parameters"}


def without_padding(
    rows: Iterable[dict[str, Any]], schema: Any, wanted: Collection[str], json_as_text: bool = False
) -> Iterator[dict[str, Any]]:
    """Columns that no template sees keep their nulls, which a reward may look up."""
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
