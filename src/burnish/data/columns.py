"""Finds the wanted columns among those that a source has."""

import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from burnish.errors import InputError

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
TEXT_ALONE = "which the model would never get: burnish trains on text alone."
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|https?://|.*\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|mov|webm)$",
    re.I,
)
_ALPACA_COLUMNS = ("input", "context", "output", "response", "history")
_SPACING = re.compile(r"[\s_\-\u200b\ufeff]+")
_LONGEST_NAME = 1000


def loose(name: str) -> str:
    """A column name without its case and spacing."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", name)).casefold()


def count_named(found: Iterable[str], wanted: Iterable[str]) -> int:
    """How many of the wanted columns are among those found, in any case and spacing."""
    return len({loose(name) for name in found if len(name) < _LONGEST_NAME} & set(map(loose, wanted)))


def needed_columns(found: Collection[str], wanted: Collection[str]) -> list[str]:
    """Those that were asked for, and those that reach the tokens beside them."""
    alpaca = _ALPACA_COLUMNS if count_named(found, ["instruction"]) else ()
    names = (*wanted, *TEMPLATE_COLUMNS, "system", *alpaca)
    return [column for column in found if count_named([column], names)]


def match_columns(
    found: Collection[str], wanted: Iterable[str], renames: Mapping[str, str], where: str
) -> dict[str, str]:
    """Map each column of the table to the source's column that fills it."""
    renamed = {name: match for name, old in renames.items() if (match := _find(old, found, where))}
    rest = [column for column in found if column not in renamed.values()]
    matched = renamed | {
        name: match for name in wanted if name not in renamed and (match := _find(name, rest, where))
    }
    others = (column for column in found if column not in matched and column not in matched.values())
    return matched | {column: column for column in others}


def _find(name: str, found: Collection[str], where: str) -> str | None:
    if name in found:
        return name
    matches = [column for column in found if loose(column) == loose(name)]
    if len(matches) > 1:
        raise InputError(
            f"{where}: the columns {listed(matches)} could each be {name!r}. Rename or remove all but one."
        )
    return matches[0] if matches else None


def missing_column(
    name: str, found: Collection[str], renames: Mapping[str, str], where: str, needed_by: str | None = None
) -> InputError:
    sought = f"{renames[name]!r} or {name!r}" if name in renames else repr(name)
    reason = f", which {needed_by} needs" if needed_by else ""
    unused = [column for column in found if loose(column) not in {"prompt", *map(loose, renames.values())}]
    unlikely = {"id", "index", "answer" if name == "prompt" else "instruction"}
    likely = [column for column in unused if loose(column) not in unlikely]
    example = shlex.quote(f"{name}={next(iter(likely or unused), 'NAME')}")
    return InputError(
        f"{where} has no column {sought}{reason}. Columns found: {listed(found)}. "
        f"If it goes by another name, give that name, as in --column {example}"
    )


def is_media(cell: object) -> bool:
    """Whether a cell of one of the `MEDIA_COLUMNS` holds or names a picture or a sound, and no mere text."""
    if isinstance(cell, list):
        return any(map(is_media, cell))
    if isinstance(cell, dict):
        return any(map(cell.get, ("bytes", "path", "url", "array")))
    return isinstance(cell, str) and bool(_MEDIA_FILE.match(cell.strip("[]'\" ")))


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
