"""The rows and columns that a sheet hides, which openpyxl reports only when it holds all of it in memory."""

import re
from dataclasses import dataclass, field
from typing import IO

from burnish.data.packing import CHUNK

_HIDDEN = re.compile(rb"""<(?:\w+:)?(row|col)(\s[^<>]*?\bhidden=["'](?:1|true)["'][^<>]*)>""")
_NUMBER = re.compile(rb"""\s(r|min|max)=["'](\d{1,7})["']""")
_LONGEST_TAG = 1000


@dataclass
class Hidden:
    """Rows and columns count from 1."""

    rows: set[int] = field(default_factory=set)
    columns: set[range] = field(default_factory=set)

    def has_column(self, number: int) -> bool:
        return any(number in span for span in self.columns)


def find_hidden(sheet_xml: IO[bytes]) -> Hidden:
    hidden, text = Hidden(), b""
    while chunk := sheet_xml.read(CHUNK):
        text = text[-_LONGEST_TAG:] + chunk
        for tag, attributes in _HIDDEN.findall(text) if b"hidden" in text else ():
            numbers = {key: int(digits) for key, digits in _NUMBER.findall(attributes)}
            if tag == b"row":
                hidden.rows.add(numbers.get(b"r", 0))
            else:
                hidden.columns.add(range(numbers.get(b"min", 0), numbers.get(b"max", 0) + 1))
    return hidden
