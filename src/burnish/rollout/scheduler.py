"""Decides which completions run and which pages hold their keys. It holds no tensors.

A prompt's last token is decoded with each row, as it is trained with each branch. So a row's own tokens are
that one and then its ids, and before a step all but the last of them are in its pages.
"""

import heapq
from bisect import insort
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from burnish.data.chat.targets import shared_length

PAGE_TOKENS = 64
# Short rows get smaller pages, down to this size, or most of what they hold would be empty.
SMALLEST_PAGE = 16
# Wider batches decode no faster a token, and their logits would outgrow the budget.
MAX_ROWS = 256
# A row starts only if every row then has room to grow by the first of these, and to the second.
HEADROOM, LEAST_EXPECTED = 128, 512

_AGE = attrgetter("age")


class Growing(Protocol):
    prompt: list[int]
    ids: list[int]
    cap: int


D = TypeVar("D", bound=Growing)


@dataclass
class Usage:
    """What a rollout has taken so far."""

    page_tokens: int
    pages: int
    """Allocated, whether they were used or not."""
    most_pages: int = 0
    most_rows: int = 0
    """That ran in one step."""
    recomputed_tokens: int = 0
    """Those that were prefilled again, because their row or prompt had given way."""


@dataclass
class Fill:
    """Tokens to prefill. A slot is a page's number times its size, plus a place in the page."""

    context: list[int]
    """The slots of the tokens before these."""
    ids: list[int]
    slots: list[int]
    """Where the keys go. Any more than there are ids come first, and get copies of the context's last."""
    before: list[int]
    """The ids of the context."""
    owners: tuple[Hashable, ...] = ()
    """The row, if these tokens are one's, and the prompt. The prefix of all prompts has neither."""


@dataclass(eq=False)
class Prompt:
    number: int
    ids: list[int]
    shared: list[int]
    """The pages that it starts with, which hold the prefix that all prompts have."""
    size: int
    """How many pages it needs after those."""
    unfinished: int
    pages: list[int] = field(default_factory=list)
    holders: int = 0
    was_computed: bool = False


@dataclass(eq=False)
class Row(Generic[D]):
    age: int
    """Its place in the order of the requests. The youngest has the highest."""
    prompt: Prompt
    draft: D
    pages: list[int] = field(default_factory=list)
    table: tuple[int, ...] = ()
    """Its prompt's pages, then its own. It is replaced whenever they change."""
    cached: int = 0
    """While it is not running, how many of its own tokens its pages hold."""
    lost: int = 0


class Scheduler(Generic[D]):
    """Rows start in order while there is room. When pages run out, paused and then young rows give way."""

    def __init__(
        self, groups: Sequence[Sequence[D]], budget_tokens: int, pausing: bool, seats: int = MAX_ROWS
    ) -> None:
        self._seats = min(seats, MAX_ROWS)
        self._page = _page_tokens(max(group[0].cap for group in groups))
        contexts = [group[0].prompt[:-1] for group in groups]
        self._trunk = contexts[0][: shared_length(*contexts)]
        self._trunk_pages = list(range(self._count(len(self._trunk))))
        prompts = [self._prompt(number, ids, len(groups[number])) for number, ids in enumerate(contexts)]
        pairs = [(prompt, draft) for prompt, group in zip(prompts, groups, strict=True) for draft in group]
        self._waiting = [Row(age, *pair) for age, pair in enumerate(pairs)]
        self.running: list[Row[D]] = []
        """Oldest first, so that a group's rows follow one another."""
        self._resting: list[Row[D]] = []
        """Rows that hold pages and do not run: the paused, and the resumed until there is a seat."""
        self._paused: set[Row[D]] = set()
        self._held_prompts: dict[Prompt, None] = {}
        self.widest_table = max(
            len(row.prompt.shared) + row.prompt.size + self._count(row.draft.cap) for row in self._waiting
        )
        self.usage = Usage(self._page, self._pool_size(prompts, budget_tokens, pausing))
        # The lowest page goes out first, so that memory which is never needed is never touched.
        self._free = list(range(len(self._trunk_pages), self.usage.pages))
        self._finished_rows = self._finished_tokens = 0
        self._may_admit = True

    @property
    def can_run(self) -> bool:
        return bool(self.running or self._waiting) or not self._paused.issuperset(self._resting)

    @property
    def finished(self) -> bool:
        return not (self.running or self._waiting or self._resting or self._paused)

    @property
    def held_pages(self) -> int:
        return self.usage.pages - len(self._free)

    @property
    def holders(self) -> list[Hashable]:
        """The rows and prompts that have pages."""
        return [*self.running, *self._resting, *self._held_prompts]

    def trunk(self) -> Fill:
        """The prefix that all prompts have. It is to be prefilled first, and stays."""
        return Fill([], self._trunk, self._slots(self._trunk_pages, 0, len(self._trunk)), [])

    def schedule(self) -> tuple[list[Fill], list[Fill]]:
        """Give every row in `running` room for a token. Returns the prompts, then the rows, to prefill."""
        prompts: list[Fill] = []
        joined = self._seat_resumed() if self._resting else []
        for row in [row for row in self.running if len(row.draft.ids) >= len(row.pages) * self._page]:
            self._grow(row, joined)
        if self._may_admit:
            joined += self._admit(prompts)
        self.usage.most_rows = max(self.usage.most_rows, len(self.running))
        return prompts, [self._fill(row) for row in joined if row.cached < len(row.draft.ids)]

    def pause(self, row: Row[D]) -> None:
        """After a step. The row keeps its pages for as long as no running row needs them."""
        self.running.remove(row)
        row.cached = len(row.draft.ids)
        insort(self._resting, row, key=_AGE)
        self._paused.add(row)
        self._may_admit = True

    def resume(self, row: Row[D]) -> None:
        """Its draft may have been given more ids."""
        self._paused.remove(row)
        if not row.pages:
            insort(self._waiting, row, key=_AGE)
        self._may_admit = True

    def finish(self, row: Row[D]) -> None:
        """Of a running or a paused row."""
        if row.pages:
            (self._resting if row in self._paused else self.running).remove(row)
            self._release(row)
        self._paused.discard(row)
        row.prompt.unfinished -= 1
        if not row.prompt.unfinished and row.prompt in self._held_prompts:
            self._release_prompt(row.prompt)
        self._finished_rows += 1
        self._finished_tokens += len(row.draft.ids)
        self._may_admit = True

    def _prompt(self, number: int, ids: list[int], rows: int) -> Prompt:
        # A page that the trunk fills in part cannot be shared by prompts that go on differently in it.
        shared = self._trunk_pages[: None if len(ids) == len(self._trunk) else len(self._trunk) // self._page]
        return Prompt(number, ids, shared, self._count(len(ids)) - len(shared), rows)

    def _pool_size(self, prompts: list[Prompt], budget_tokens: int, pausing: bool) -> int:
        """The budget, but room for any one row, and no more than could be held at once."""
        rows = [self._count(row.draft.cap) for row in self._waiting]
        least = max(row.prompt.size + own for row, own in zip(self._waiting, rows, strict=True))
        at_once = len(rows) if pausing else self._seats
        most = sum(sum(heapq.nlargest(at_once, sizes)) for sizes in (rows, [each.size for each in prompts]))
        trunk = len(self._trunk_pages)
        return trunk + min(max(budget_tokens // self._page - trunk, least), most)

    def _seat_resumed(self) -> list[Row[D]]:
        resumed = [row for row in self._resting if row not in self._paused][: self._seats - len(self.running)]
        for row in resumed:
            self._resting.remove(row)
            insort(self.running, row, key=_AGE)
        return resumed

    def _grow(self, row: Row[D], joined: list[Row[D]]) -> None:
        while row.pages and self._lacks(row) > len(self._free):
            if not self._free_idle_pages(row.prompt):
                youngest = self.running.pop()
                if youngest in joined:
                    joined.remove(youngest)
                else:
                    youngest.cached = len(youngest.draft.ids)
                self._give_way(youngest)
        if row.pages:
            self._extend(row)

    def _admit(self, prompts: list[Fill]) -> list[Row[D]]:
        # What the rows claim only grows until one of them stops.
        self._may_admit = False
        if not self._waiting:
            return []
        holders = self.running + self._resting
        spare = len(self._free) - sum(self._claim(row) - len(row.pages) for row in holders)
        admitted = []
        while self._waiting and len(self.running) < self._seats:
            row, prompt = self._waiting[0], self._waiting[0].prompt
            for_prompt = 0 if prompt in self._held_prompts else prompt.size
            spare -= for_prompt + self._claim(row)
            if spare < 0 and self.running:
                break
            while for_prompt + self._lacks(row) > len(self._free) and self._free_idle_pages(prompt):
                pass
            if prompt not in self._held_prompts:
                prompts += self._hold(prompt)
            prompt.holders += 1
            self._extend(row)
            self.usage.recomputed_tokens += row.lost
            row.lost = 0
            insort(self.running, self._waiting.pop(0), key=_AGE)
            admitted.append(row)
        return admitted

    def _claim(self, row: Row[D]) -> int:
        """The pages that the row is likely to need soon. Rows that have finished show how long others get."""
        usual = self._finished_tokens // max(self._finished_rows, 1)
        expected = max(len(row.draft.ids) + 1 + HEADROOM, LEAST_EXPECTED, usual)
        return self._count(min(expected, row.draft.cap))

    def _lacks(self, row: Row[D]) -> int:
        return self._count(len(row.draft.ids) + 1) - len(row.pages)

    def _extend(self, row: Row[D]) -> None:
        row.pages += self._take(self._lacks(row))
        row.table = (*row.prompt.shared, *row.prompt.pages, *row.pages)

    def _hold(self, prompt: Prompt) -> list[Fill]:
        prompt.pages, self._held_prompts[prompt] = self._take(prompt.size), None
        ids = prompt.ids[len(self._trunk) :]
        if prompt.was_computed:
            self.usage.recomputed_tokens += len(ids)
        prompt.was_computed = True
        slots = self._slots(prompt.pages, 0, len(prompt.ids) - len(prompt.shared) * self._page)
        return [Fill(self.trunk().slots, ids, slots, self._trunk, (prompt,))] if ids else []

    def _fill(self, row: Row[D]) -> Fill:
        context = self._slots(row.table, 0, len(row.prompt.ids)) + self._slots(row.pages, 0, row.cached)
        ids = [row.draft.prompt[-1], *row.draft.ids[:-1]]
        slots = self._slots(row.pages, row.cached, len(ids))
        return Fill(context, ids[row.cached :], slots, row.prompt.ids + ids[: row.cached], (row, row.prompt))

    def _free_idle_pages(self, needed: Prompt) -> bool:
        """Those of one prompt or one row that no running row reads, if there is one."""
        unread = [each for each in self._held_prompts if not each.holders and each is not needed]
        if unread:
            self._release_prompt(unread[-1])
        elif self._resting:
            self._give_way(self._resting.pop())
        else:
            return False
        return True

    def _give_way(self, row: Row[D]) -> None:
        row.lost, row.cached = row.cached, 0
        self._release(row)
        if row not in self._paused:
            insort(self._waiting, row, key=_AGE)

    def _take(self, count: int) -> list[int]:
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self.usage.most_pages = max(self.usage.most_pages, self.held_pages)
        return pages

    def _release(self, row: Row[D]) -> None:
        self._hand_back(row.pages)
        row.table = ()
        row.prompt.holders -= 1

    def _release_prompt(self, prompt: Prompt) -> None:
        self._hand_back(prompt.pages)
        del self._held_prompts[prompt]

    def _hand_back(self, pages: list[int]) -> None:
        while pages:
            heapq.heappush(self._free, pages.pop())

    def _count(self, tokens: int) -> int:
        return -(-tokens // self._page)

    def _slots(self, pages: Sequence[int], start: int, stop: int) -> list[int]:
        return [pages[at // self._page] * self._page + at % self._page for at in range(start, stop)]


def _page_tokens(cap: int) -> int:
    tokens = PAGE_TOKENS
    while tokens > SMALLEST_PAGE and 4 * tokens > cap:
        tokens //= 2
    return tokens
