"""Picks the reader for a file by its name. A new format is a module beside this and a line in `READERS`."""

from collections.abc import Callable, Collection
from pathlib import Path, PurePath

from burnish.data.formats.delimited import read_csv
from burnish.data.formats.json_rows import read_json, read_jsonl
from burnish.data.formats.parquet import read_parquet
from burnish.data.formats.plaintext import read_plain_text
from burnish.data.formats.stream import Stream
from burnish.data.formats.workbook import read_workbook

# Takes the file, its name for messages, and the column names by which to know a header.
Reader = Callable[[Path, str, Collection[str]], Stream]

READERS: dict[str, Reader] = {
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".txt": read_plain_text,
}


def reader_for(file_name: str) -> Reader | None:
    return READERS.get(PurePath(file_name.lower().removesuffix(".gz")).suffix)
