"""Bounds, far above real use, that keep a damaged or hostile file from taking the machine."""

from typing import Any

from burnish.errors import InputError

MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 100
MAX_COLUMNS = 10_000
# Text packs some 3 to 10 times, and rows that share a long system prompt up to about 150 times.
MAX_EXPANSION = 250
ALWAYS_UNPACKED_BYTES = 32_000_000


def too_long(where: str) -> InputError:
    return InputError(
        f"{where} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters a row. "
        "Shorten it, or split it into several rows."
    )


def too_deep(where: str) -> InputError:
    return InputError(f"{where} nests lists and objects past the limit of {MAX_NESTING} levels. Flatten it.")


def check_columns(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{where} passes the limit of {MAX_COLUMNS:,} columns. Remove those not needed.")


def check_expansion(unpacked: int, packed: int, name: str, fix: str) -> None:
    if unpacked > max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * packed):
        raise InputError(f"{name} unpacks to more than the limit of {MAX_EXPANSION} times its size. {fix}")


def is_too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if isinstance(item, dict | list | tuple)]):
            return False
    return True
