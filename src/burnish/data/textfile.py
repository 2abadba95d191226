"""Opens a text file in whichever encoding and line ending it was saved with."""

import codecs
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, TextIO

from burnish.data.limits import MAX_ROW_CHARACTERS, too_long
from burnish.data.packing import CHUNK, open_bytes
from burnish.errors import InputError

logger = logging.getLogger("burnish")

_BLOCK = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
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
        try:
            with _decoded(raw, _encoding(raw, path)) as file:
                yield file
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path} is not valid {error.encoding} ({error.reason}). Save it as UTF-8."
            ) from None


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


@contextmanager
def _decoded(raw: IO[bytes], encoding: str) -> Iterator[TextIO]:
    """The bytes from their start, left open afterwards."""
    raw.seek(0)
    file = io.TextIOWrapper(raw, encoding)
    try:
        yield file
    finally:
        if not raw.closed:
            file.detach()


def _encoding(raw: IO[bytes], path: Path) -> str:
    head = raw.read(4096)
    for signature, advice in _BINARY_SIGNATURES.items():
        if head.startswith(signature):
            raise InputError(f"{path} is {advice}.")
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in the zero half of its ASCII characters.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    if _is_utf8(raw):
        return "utf-8-sig"
    _check_windows_1252(raw, path)
    logger.warning("%s is not UTF-8 and is read as Windows-1252. If that is wrong, save it as UTF-8.", path)
    return "cp1252"


def _is_utf8(raw: IO[bytes]) -> bool:
    with _decoded(raw, "utf-8") as file:
        try:
            while file.read(CHUNK):
                pass
        except UnicodeDecodeError:
            return False
    return True


def _check_windows_1252(raw: IO[bytes], path: Path) -> None:
    """Refuse a damaged or mixed UTF-8 file, whose sound lines Windows-1252 would garble."""
    first_bad, partly_utf8 = 0, False
    with _decoded(raw, "latin-1") as file:
        for number, line in enumerate(lines_of(file, str(path)), 1):
            if line.isascii():
                continue
            content = line.encode("latin-1")
            if _decodes(content, "utf-8"):
                partly_utf8 = True
            elif _decodes(content, "cp1252"):
                first_bad = first_bad or number
            else:
                raise InputError(f"{path} line {number} is neither UTF-8 nor Windows-1252. Save it as UTF-8.")
    if partly_utf8:
        raise InputError(
            f"{path} line {first_bad} is not UTF-8, though other lines are. Mend it, and save as UTF-8."
        )


def _decodes(raw: bytes, encoding: str) -> bool:
    try:
        raw.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True
