"""Opens a text file in whichever encoding and line ending it was saved with."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TextIO

from burnish.data.limits import MAX_ROW_CHARACTERS, too_long
from burnish.data.packing import open_bytes
from burnish.errors import InputError
from burnish.text import as_text

_BLOCK = 1 << 16
_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a zip archive. Name it .xlsx, or unpack it",
    b"PAR1\x15": "a Parquet file. Name it .parquet",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as .xlsx or as UTF-8 text",
    b"\x1f\x8b": "gzipped twice. Unpack it",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file as text, without a byte-order mark and with every line ending read as a newline."""
    with open_bytes(path) as raw:
        head = raw.read(max(map(len, _BINARY_SIGNATURES)))
        for signature, advice in _BINARY_SIGNATURES.items():
            if head.startswith(signature):
                raise InputError(f"{path} is {advice}.")
        raw.seek(0)
        with as_text(raw, str(path)) as file:
            yield file


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    """Refuses an overlong line without reading the rest of it."""
    return chain.from_iterable(_blocks_of_lines(file, name))


def _blocks_of_lines(file: TextIO, name: str) -> Iterator[list[str]]:
    count = 0
    while block := file.read(_BLOCK):
        lines = io.StringIO(block).readlines()
        count += len(lines)
        # A block is far shorter than the limit, so only its last line can pass that.
        if not block.endswith("\n"):
            lines[-1] += file.readline(MAX_ROW_CHARACTERS)
        if len(lines[-1]) > MAX_ROW_CHARACTERS:
            raise too_long(f"{name} line {count}")
        yield lines
