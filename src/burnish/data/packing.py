"""Opens a file's bytes, gzipped or not."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from burnish.data.limits import check_expansion
from burnish.errors import InputError

CHUNK = 1 << 20
_GZIP_SIGNATURE = b"\x1f\x8b"


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The content decides whether to unpack, since browsers unpack a download and keep its name."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise InputError(
            f"{path} does not exist. Check the path; it is looked for from {Path.cwd()}."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {str(error.strerror).lower()}.") from None
    with file:
        if not file.peek(2).startswith(_GZIP_SIGNATURE):
            yield file
            return
        with gzip.open(file) as unpacked:
            _check_gzip(unpacked, path)
            unpacked.seek(0)
            yield cast(IO[bytes], unpacked)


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
