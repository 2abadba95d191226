"""All that differs from one decoding step to the next, as one array that is uploaded at once."""

import numpy as np
from numpy.typing import NDArray

from burnish.rollout.draft import Draft
from burnish.rollout.scheduler import MAX_ROWS, Row

ID, POSITION, PROMPT_LENGTH, OWN_LENGTH, GROUP, TABLE = range(6)
"""A seat's columns. The own length counts the new token, and is 0 if the seat is idle."""

Seats = NDArray[np.int32]


class Seating:
    def __init__(self, widest_table: int) -> None:
        self.seats: Seats = np.zeros((MAX_ROWS, TABLE + widest_table), np.int32)
        self.taken = 0
        """The seats after these are idle."""
        self._tables: list[tuple[int, ...]] = [()] * MAX_ROWS

    def seat(self, rows: list[Row[Draft]]) -> None:
        for seat, row in enumerate(rows):
            if row.table is not self._tables[seat]:
                self._tables[seat] = row.table
                self.seats[seat, TABLE : TABLE + len(row.table)] = row.table
        self.seats[: len(rows), :TABLE] = [
            (row.draft.last_id, prompt + own, prompt, own + 1, row.prompt.number)
            for row in rows
            for prompt, own in [(len(row.prompt.ids), len(row.draft.ids))]
        ]
        self.seats[len(rows) : self.taken, :TABLE] = 0
        self.taken = len(rows)
