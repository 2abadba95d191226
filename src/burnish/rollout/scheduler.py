"""Decides which completions run and where their keys live. It holds no tensors."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class Finishing(Protocol):
    done: bool


D = TypeVar("D", bound=Finishing)
T = TypeVar("T")

Moves = list[tuple[int, int]]
"""(from, to) slot pairs."""


class Scheduler(Generic[D]):
    """Running rows fill slots 0..n-1 of the store, and their groups' prompts do likewise, with no holes."""

    def __init__(self, groups: list[list[D]], row_slots: int, prompt_slots: int) -> None:
        self._waiting = deque((group, draft) for group, drafts in enumerate(groups) for draft in drafts)
        self._row_slots = row_slots
        self._prompt_slots = prompt_slots
        self.rows: list[tuple[int, D]] = []
        """The group and the draft in each row slot."""
        self.prompts: list[int] = []
        """The group in each prompt slot."""

    @property
    def finished(self) -> bool:
        return not self.rows and not self._waiting

    def admit(self) -> range:
        """Start waiting rows while there is room. Returns the prompt slots that need a prefill."""
        before = len(self.prompts)
        while self._waiting and len(self.rows) < self._row_slots:
            group = self._waiting[0][0]
            if group not in self.prompts:
                if len(self.prompts) == self._prompt_slots:
                    break
                self.prompts.append(group)
            self.rows.append(self._waiting.popleft())
        return range(before, len(self.prompts))

    def retire(self) -> tuple[Moves, Moves]:
        """Drop finished rows and prompts. Returns the row moves and prompt moves that close the holes."""
        row_moves = _close_holes(self.rows, lambda row: not row[1].done)
        needed = {group for group, _ in self.rows}
        if self._waiting:
            needed.add(self._waiting[0][0])
        return row_moves, _close_holes(self.prompts, needed.__contains__)


def _close_holes(slots: list[T], stays: Callable[[T], bool]) -> Moves:
    """Fill each hole from the end, so that as few slots as possible move."""
    staying = [slot for slot, item in enumerate(slots) if stays(item)]
    holes = sorted(set(range(len(staying))) - set(staying))
    moves = list(zip(staying[len(staying) - len(holes) :], holes, strict=True))
    for source, target in moves:
        slots[target] = slots[source]
    del slots[len(staying) :]
    return moves
