"""Opens a file, gzipped or not, as bytes or as text in whichever encoding it was saved with."""

import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from burnish.data.limits import MAX_ROW_CHARACTERS, check_expansion, too_long
from burnish.errors import InputError
from burnish.text import as_text

CHUNK = 1 << 20
_GZIP_SIGNATURE = b"\x1f\x8b"
_BLOCK = 1 << 16
_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a zip archive. Name it .xlsx, or unpack it",
    b"PAR1\x15": "a Parquet file. Name it .parquet",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as .xlsx or as UTF-8 text",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The content decides whether to unpack, since browsers unpack a download and keep its name."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise unopened(path, error) from None
    with file:
        if not file.peek(2).startswith(_GZIP_SIGNATURE):
            yield file
            return
        with gzip.open(file) as unpacked:
            _check_gzip(unpacked, path)
            unpacked.seek(0)
            yield cast(IO[bytes], unpacked)


def unopened(path: Path, error: OSError, hint: str = "") -> InputError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return InputError(f"{path} does not exist. Check the path; it is looked for from {Path.cwd()}.{hint}")
    return InputError(f"{path} cannot be read: {str(error.strerror).lower()}.")


@contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """For formats that are read back to front, which in a gzip stream means unpacking it at every jump."""
    with open_bytes(path) as file:
        if not isinstance(file, gzip.GzipFile):
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy, CHUNK)
            copy.seek(0)
            yield copy


def _check_gzip(file: gzip.GzipFile, path: Path) -> None:
    """Unpacking alone is far quicker than reading rows, so a bomb or a cut download is refused first."""
    packed = path.stat().st_size
    try:
        while file.read(CHUNK):
            check_expansion(file.tell(), packed, str(path), "If you trust it, unpack it first.")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged or unfinished gzip file ({error}). Copy it again.") from None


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
    count = 0
    while block := file.read(_BLOCK):
        lines = io.StringIO(block).readlines()
        count += len(lines)
        # A block is far shorter than the limit, so only its last line can pass that.
        if not block.endswith("\n"):
            lines[-1] += file.readline(MAX_ROW_CHARACTERS)
        if len(lines[-1]) > MAX_ROW_CHARACTERS:
            raise too_long(f"{name} line {count}")
        yield from lines
