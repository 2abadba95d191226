"""Reads a text file with one prompt or document on each line."""

import logging
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from burnish.data.columns import count_named
from burnish.data.formats.delimited import read_csv
from burnish.data.formats.json_rows import read_jsonl
from burnish.data.formats.opening import lines_of, open_text
from burnish.data.formats.stream import Records, Stream
from burnish.json_values import json_in

logger = logging.getLogger("burnish")


def read_plain_text(path: Path, name: str, wanted: Collection[str]) -> Stream:
    """Excel names a table with tabs .txt, and Notepad gives that name to anything."""
    records = _lines(path, name, "text" if "text" in wanted else "prompt")
    if (first := next(records, None)) is None:
        return Stream(name, "line", records)
    (line,) = first[1].values()
    if _is_header(line, wanted):
        return read_csv(path, name, wanted)
    if isinstance(json_in(line), dict):
        return read_jsonl(path, name, wanted)
    if count_named([line], wanted):
        logger.warning("%s: line %d is taken for a header and left out.", name, first[0])
        return Stream(name, "line", records)
    return Stream(name, "line", chain([first], records))


def _lines(path: Path, name: str, column: str) -> Records:
    with open_text(path) as file:
        for number, line in enumerate(lines_of(file, name), 1):
            # Nobody sees the spaces at a line's end, and files joined end to end keep their byte-order marks.
            if text := line.rstrip().lstrip("\ufeff"):
                yield number, {column: text}


def _is_header(line: str, wanted: Collection[str]) -> bool:
    if "\t" in line:
        return count_named((cell.strip('"') for cell in line.split("\t")), wanted) > 0
    # A sentence may begin "Text, however,", but one with no space in it is a list of names.
    names = line.replace(";", ",").replace('"', "").split(",")
    return len(names) > 1 and count_named(names, wanted) > (" " in line)
