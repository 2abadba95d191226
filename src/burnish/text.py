"""Bytes to text, for data, logs and recipes alike."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO

from burnish.errors import InputError

logger = logging.getLogger("burnish")

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# The most common first, since that settles a tie.
_CODE_PAGES = (
    *("cp1252", "cp1251", "cp1250", "gb18030", "cp932", "cp949", "big5hkscs", "euc_jis_2004"),
    *("cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258", "cp874"),
    *("iso8859-2", "iso8859-5", "iso8859-7", "koi8-r", "koi8-u", "mac-roman", "cp850", "cp866"),
)
_ENCODINGS = (*_UNICODE, *_CODE_PAGES)
_TIE = 0.01
_LEAST_CONFIDENCE = 0.025

_BLOCK = 1 << 20
_SAMPLE_BYTES = 1 << 16
# Without the zero byte, which is half of each ASCII character in UTF-16.
_LONG_ASCII = re.compile(rb"[\x01-\x7f]{65,}")


def encoding_of(file: IO[bytes]) -> str | None:
    """None if the bytes are not text, or too few of them tell the code pages apart."""
    sample = _sample(file)
    if sample.isascii() and b"\0" not in sample:
        return "utf-8"
    import chardet  # It takes longer to load than most files take to read.

    ranking = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=_SAMPLE_BYTES,
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
    )
    best = ranking[0]["confidence"]
    tied = {each["encoding"] for each in ranking if each["confidence"] >= best - _TIE}
    encoding = next((each for each in _ENCODINGS if each in tied), None)
    # English with one ½ or é scores low in every code page.
    return encoding if best >= _LEAST_CONFIDENCE or encoding in ("utf-8", "cp1252") else None


@contextmanager
def as_text(file: IO[bytes], name: str) -> Iterator[TextIO]:
    """The file without a byte-order mark, and with every line ending read as a newline."""
    encoding = encoding_of(file)
    if encoding not in _UNICODE:
        _refuse_partly_utf8(file, name)
        if encoding is None:
            raise InputError(f"{name} is not text in an encoding that can be told. Save it as UTF-8.")
        logger.info("%s is read as %s.", name, encoding)
    try:
        with _decoded(file, encoding) as text:
            yield text
    except UnicodeError as error:
        if encoding.startswith("utf-8"):
            _refuse_partly_utf8(file, name)
        raise InputError(f"{name} is not {encoding} throughout ({error}). Save it as UTF-8.") from None


def _sample(file: IO[bytes]) -> bytes:
    """chardet weighs only the first 16 kB that it is given, so long stretches of ASCII are cut short."""
    sample = b""
    while len(sample) <= _SAMPLE_BYTES and (block := file.read(_BLOCK)):
        sample = _LONG_ASCII.sub(_ends, sample + block)
    return sample


def _ends(run: re.Match[bytes]) -> bytes:
    return run[0][:32].partition(b"\n")[0] + b"\n" + run[0][-32:].rpartition(b"\n")[2]


@contextmanager
def _decoded(file: IO[bytes], encoding: str, errors: str = "strict") -> Iterator[TextIO]:
    """The bytes from their start, left open afterwards."""
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors)
    try:
        yield text
    finally:
        if not file.closed:
            text.detach()


def _refuse_partly_utf8(file: IO[bytes], name: str) -> None:
    """A code page would take a damaged or joined UTF-8 file too, and garble its sound parts."""
    first_bad, partly_utf8 = 0, False
    with _decoded(file, "utf-8", "replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(_BLOCK), ""), 1):
            if line.isascii():
                continue
            if bad := line.count("\ufffd"):
                first_bad = first_bad or number
            sound = len(line) - len(line.encode("ascii", "ignore")) - bad
            # Some pairs of a code page's bytes are UTF-8 by chance.
            partly_utf8 = partly_utf8 or sound > 10 * bad
            if first_bad and partly_utf8:
                raise InputError(
                    f"{name} line {first_bad} is not UTF-8, though other parts are. "
                    "Mend it, and save as UTF-8."
                )
