"""Decoding attention in plain torch, on copies of the tokens that the rows read."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from burnish.model.attention import Scoring, additive_mask
from burnish.rollout.seating import GROUP, OWN_LENGTH, PROMPT_LENGTH, TABLE, Seats
from burnish.rollout.store import Store


class Gathering:
    """Serves every layer of one step, which has no idle seats. `uploaded` is `seats` on the device."""

    def __init__(self, store: Store, seats: Seats, uploaded: Tensor) -> None:
        uploaded, page = uploaded.long(), store.page_tokens
        newest = _own_start(uploaded, page) + uploaded[:, OWN_LENGTH, None] - 1
        self._pages, self._places = uploaded[:, TABLE:].gather(1, newest // page)[:, 0], newest[:, 0] % page
        # Rows are padded to the longest beside them. In parts, no copy is larger than the tensor it is from.
        parts = _parts(seats, store.pages * page)
        self._parts = [(rows, _Part(seats[rows], uploaded[rows], page)) for rows in parts]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        keys[self._pages, :, self._places], values[self._pages, :, self._places] = key, value
        mixed = [part.attend(query[rows], keys, values, scoring) for rows, part in self._parts]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)


def _parts(seats: Seats, most_tokens: int) -> Iterator[slice]:
    start = groups = prompt_span = own_span = 0
    last = None
    for row, (prompt, own, group) in enumerate(seats[:, [PROMPT_LENGTH, OWN_LENGTH, GROUP]].tolist()):
        groups, prompt_span, own_span = groups + (group != last), max(prompt_span, prompt), max(own_span, own)
        if row > start and max(groups * prompt_span, (row + 1 - start) * own_span) > most_tokens:
            yield slice(start, row)
            start, groups, prompt_span, own_span = row, 1, prompt, own
        last = group
    yield slice(start, len(seats))


def _own_start(uploaded: Tensor, page: int) -> Tensor:
    """[rows, 1]: where in its table's tokens a row's own begin."""
    return (uploaded[:, PROMPT_LENGTH, None] + page - 1) // page * page


class _Span:
    """For each table, `span` tokens from `start`, of which the first `length` count."""

    def __init__(self, tables: Tensor, start: Tensor | int, length: Tensor, span: int, page: int) -> None:
        # A masked token is still multiplied by its zero weight, so the padding repeats one that was written.
        at = start + torch.arange(span, device=tables.device).minimum((length - 1).clamp(min=0))
        self._pages, self._places = tables.gather(1, at // page)[:, None], at[:, None] % page
        self._page = page
        self._indices: dict[tuple[int, int], Tensor] = {}

    def of(self, stored: Tensor) -> Tensor:
        """[tables, key heads, span, head size]."""
        _, heads, _, size = stored.shape
        tokens = stored.view(-1, size).index_select(0, self._index(heads, 1))
        return tokens.view(len(self._pages), heads, -1, size)

    def mix(self, weights: Tensor, stored: Tensor) -> Tensor:
        """`weights` [tables, key heads, repeats, span] times the tokens."""
        if not stored.is_cpu:
            return weights @ self.of(stored)
        # A CPU sums the tokens where they lie in less time than it takes to multiply a copy.
        _, heads, repeats, span = weights.shape
        bags, tokens = self._index(heads, repeats).view(-1, span), stored.view(-1, stored.shape[-1])
        mixed = embedding_bag(bags, tokens, mode="sum", per_sample_weights=weights.reshape(-1, span))
        return mixed.view(*weights.shape[:3], -1)

    def _index(self, heads: int, repeats: int) -> Tensor:
        """Into a store's tokens of every head: [tables, heads, repeats, span], flattened."""
        if (heads, repeats) not in self._indices:
            head = torch.arange(heads * repeats, device=self._pages.device)[:, None] // repeats
            self._indices[heads, repeats] = (
                (self._pages * heads + head) * self._page + self._places
            ).flatten()
        return self._indices[heads, repeats]


class _Part:
    """A group's rows and the grouped-query repeats are folded into one axis, to read each prompt once."""

    def __init__(self, seats: Seats, uploaded: Tensor, page: int) -> None:
        self._prompt_span = max(int(seats[:, PROMPT_LENGTH].max()), 1)
        self._own_span = int(seats[:, OWN_LENGTH].max())
        self._prompt_length, self._own_length = (
            uploaded[:, PROMPT_LENGTH, None],
            uploaded[:, OWN_LENGTH, None],
        )
        # Counted on the host and laid out on the device, so that nothing more crosses between them.
        sizes = np.unique(seats[:, GROUP], return_counts=True)[1]
        group = uploaded[:, GROUP]
        self._group = (group != torch.cat([group[:1], group[:-1]])).cumsum(0)
        numbers = torch.arange(len(sizes), device=group.device)
        firsts = (self._group < numbers[:, None]).sum(1)
        self._member = torch.arange(len(seats), device=group.device) - firsts[self._group]
        # A smaller group is filled up with other rows; nothing reads their results.
        members = firsts[:, None] + torch.arange(int(sizes.max()), device=group.device)
        self._members = members.clamp(max=len(seats) - 1)
        tables = uploaded[:, TABLE:]
        self._prompts = _Span(tables[firsts], 0, self._prompt_length[firsts], self._prompt_span, page)
        self._own = _Span(tables, _own_start(uploaded, page), self._own_length, self._own_span, page)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, _ = query.shape
        query = query.unflatten(1, (keys.shape[1], -1))  # [rows, key heads, repeats, head size]
        with_prompt = self._by_group(query, self._prompts.of(keys).mT)
        products = torch.cat([with_prompt, query @ self._own.of(keys).mT], -1)
        weights = scoring.weights(products.view(rows, heads, 1, -1), self._mask(scoring.window))
        on_prompt, on_own = weights.view_as(products).split([self._prompt_span, self._own_span], -1)
        mixed = self._by_group(on_prompt, self._prompts.of(values)) + self._own.mix(on_own, values)
        return mixed.flatten(1, 2)

    def _by_group(self, per_row: Tensor, per_group: Tensor) -> Tensor:
        """Multiply each row's [key heads, repeats, n] by its group's [key heads, n, m]."""
        folded = per_row[self._members].transpose(1, 2)  # [groups, key heads, members, repeats, n]
        product = (folded.flatten(2, 3) @ per_group).unflatten(2, folded.shape[2:4])
        return product[self._group, :, self._member]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            in_prompt, in_own = (
                torch.arange(span, device=self._group.device) for span in (self._prompt_span, self._own_span)
            )
            to_prompt, to_own = self._prompt_length - in_prompt, self._own_length - in_own
            visible = torch.cat([to_prompt, to_own], 1) > 0
            if window is not None:
                visible &= torch.cat([to_prompt + self._own_length, to_own], 1) <= window
            self._masks[window] = additive_mask(visible)[:, None, None]
        return self._masks[window]
