"""Opens a text file in whichever encoding and line ending it was saved with."""

import codecs
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from burnish.errors import InputError

logger = logging.getLogger("burnish")

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1\x15")
_CHUNK = 1 << 20


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file as text, without a byte-order mark and with every line ending read as a newline."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a folder or a stream. Give the path of a file.")
        with path.open(encoding=_encoding(path)) as file:
            yield file
    except FileNotFoundError:
        raise InputError(
            f"{path} does not exist. Check the path; it is looked for from {Path.cwd()}."
        ) from None
    except PermissionError:
        raise InputError(f"{path} cannot be read: permission denied.") from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not valid {error.encoding} ({error.reason}). Save it as UTF-8."
        ) from None


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(_BINARY_SIGNATURES):
        raise InputError(f"{path} is a workbook, an archive or another binary file. Save it as UTF-8 text.")
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in the zero half of its ASCII characters.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    if _is_utf8(path):
        return "utf-8-sig"
    _check_windows_1252(path)
    logger.warning("%s is not UTF-8 and is read as Windows-1252. If that is wrong, save it as UTF-8.", path)
    return "cp1252"


def _is_utf8(path: Path) -> bool:
    with path.open(encoding="utf-8", newline="") as file:
        try:
            while file.read(_CHUNK):
                pass
        except UnicodeDecodeError:
            return False
    return True


def _check_windows_1252(path: Path) -> None:
    """Refuse a damaged or mixed UTF-8 file, whose sound lines Windows-1252 would garble."""
    first_bad, partly_utf8 = 0, False
    with path.open(encoding="latin-1") as file:
        for number, line in enumerate(file, 1):
            if line.isascii():
                continue
            raw = line.encode("latin-1")
            if _decodes(raw, "utf-8"):
                partly_utf8 = True
            elif _decodes(raw, "cp1252"):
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
