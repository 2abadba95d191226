"""Rows of a group that have sampled the same tokens so far share one seat, which the oldest of them takes.

Only that one's pages get the keys. A younger row gives way before an older one, so it is never left without.
"""

from burnish.rollout.draft import Draft
from burnish.rollout.scheduler import Row


class Twins:
    """Of the rows that are about to take a step, oldest first."""

    def __init__(self, rows: list[Row[Draft]]) -> None:
        self._rows = rows
        self.seated: list[Row[Draft]] = []
        self.seats: list[int] = []
        """Of each row."""
        candidates: dict[tuple[int, int], list[int]] = {}
        for row in rows:
            alike = candidates.setdefault((row.prompt.number, row.draft.last_id), [])
            seat = next((each for each in alike if self.seated[each].draft.ids == row.draft.ids), None)
            if seat is None:
                alike.append(seat := len(self.seated))
                self.seated.append(row)
            self.seats.append(seat)

    def pages_to_copy(self, pausing: bool) -> list[tuple[int, int]]:
        """After the step: from and to, for each row that will next have a seat of its own, or may."""
        copies, taken = list[tuple[int, int]](), set[tuple[int, int]]()
        for row, seat in zip(self._rows, self.seats, strict=True):
            draft, branch = row.draft, (seat, row.draft.last_id)
            needs_keys = pausing and draft.ended if draft.done else branch not in taken
            taken.add(branch)
            if needs_keys and row is not self.seated[seat]:
                copies += zip(self.seated[seat].pages, row.pages, strict=True)
        return copies
