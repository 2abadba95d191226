"""From Python's values, and from text, to JSON's own types."""

import json
from collections.abc import Callable, Mapping
from typing import Any


def _listed_or_text(value: Any) -> Any:
    """Arrays, tensors and their scalars become Python's values, and what JSON has no type for, text."""
    if hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return in_json_types(plain)
    return value if type(value) is float else f"{value}"


def in_json_types(
    value: Any, convert: Callable[[Any], Any] = _listed_or_text, key: Callable[[Any], str] = str
) -> Any:
    """`convert` gets whatever is not of JSON's types, and floats, since JSON has no NaN."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Mapping):
        return {key(name): in_json_types(item, convert, key) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [in_json_types(item, convert, key) for item in value]
    return convert(value)


def json_in(text: Any, default: Any = None) -> Any:
    """The value that the text spells, or `default` if it is no JSON."""
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return default
