"""A cell merged over several rows shows its value in each, but a workbook keeps it only in the first."""

import re
from collections import defaultdict
from typing import IO

from burnish.data.grid import Rows
from burnish.data.packing import CHUNK

# openpyxl reports merged cells only when it holds the whole sheet in memory.
_MERGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")
_LONGEST_MERGE = 100

# By first row: the place of each merged cell that starts there, and its last row.
Merges = dict[int, dict[int, int]]


def find_merges(sheet_xml: IO[bytes]) -> Merges:
    merges: Merges = defaultdict(dict)
    text = b""
    while chunk := sheet_xml.read(CHUNK):
        text = text[-_LONGEST_MERGE:] + chunk
        for letters, first, last in _MERGE.findall(text) if b"mergeCell" in text else ():
            column = sum(26**power * (letter - ord("@")) for power, letter in enumerate(reversed(letters)))
            merges[int(first)][column - 1] = int(last)
    return merges


def fill_down(rows: Rows, merges: Merges) -> Rows:
    """A row that holds nothing of its own stays blank."""
    held: dict[int, tuple[str, int]] = {}
    for number, cells in rows:
        held = {place: (text, last) for place, (text, last) in held.items() if last >= number}
        for place, (text, _) in held.items() if any(cells) else ():
            cells += [""] * (place + 1 - len(cells))
            cells[place] = text
        starting = merges.get(number, {}).items()
        held |= {place: (cells[place], last) for place, last in starting if place < len(cells)}
        yield number, cells
