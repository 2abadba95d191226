"""Preallocated keys and values, and the attention plans that fill and read them."""

from collections import Counter
from itertools import count

import torch
from torch import Tensor

from burnish.model.attention import Scoring, additive_mask
from burnish.model.kernel import attend_decoding, takes_decoding
from burnish.model.tree import Path, Tree, TreePlan


class Slots:
    """For each attention layer, keys and values of shape [slots, heads, length, head size]."""

    def __init__(self, slots: int, length: int) -> None:
        self.slots = slots
        self.length = max(length, 1)
        self._layers: list[tuple[Tensor, Tensor]] = []

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's tensors, shaped after its first `key` and `value`."""
        if index == len(self._layers):
            # Zeros, because a masked place is still multiplied by its zero weight.
            keys, values = (
                x.new_zeros(self.slots, x.shape[1], self.length, x.shape[2]) for x in (key, value)
            )
            self._layers.append((keys, values))
        return self._layers[index]

    def move(self, source: int, target: int, length: int) -> None:
        for tensors in self._layers:
            for tensor in tensors:
                tensor[target, :, :length] = tensor[source, :, :length]


class SizePlan:
    """Measures the bytes that one token takes in the store."""

    def __init__(self) -> None:
        self.bytes = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.bytes += key[0].nbytes + value[0].nbytes
        return query.new_zeros(*query.shape[:2], value.shape[2])


class PrefillPlan:
    """Attends over a tree of prompts, and writes each path's keys and values to its slot.

    The tree's cached places are the prefix that all prompts share, which every slot already starts with.
    """

    def __init__(self, prompts: Slots, tree: Tree, paths: dict[int, Path], device: torch.device) -> None:
        self._prompts = prompts
        self._cached = tree.cached
        self._tree_plan = TreePlan(tree, device)
        self._layer = count()
        writes = [
            (slot, at, path[at]) for slot, path in paths.items() for at in range(tree.cached, len(path))
        ]
        self._slots, self._positions, self._places = torch.tensor(writes, device=device).unbind(1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        whole = []
        for stored, new in zip(self._prompts.layer(next(self._layer), key, value), (key, value), strict=True):
            whole.append(torch.cat([stored[0, :, : self._cached].transpose(0, 1), new]))
            stored[self._slots, :, self._positions] = whole[-1][self._places]
        return self._tree_plan.attend(query, whole[0], whole[1], scoring)


class DecodePlan:
    """One new token a row, which attends to its group's prompt and to the row's own earlier tokens.

    A group's rows and the grouped-query repeats are folded into the query axis, so that each prompt's keys
    and values are read once.
    """

    def __init__(
        self,
        prompts: Slots,
        rows: Slots,
        prompt_slots: list[int],
        prompt_lengths: list[int],
        row_lengths: list[int],
        device: torch.device,
    ) -> None:
        self._prompts, self._rows, self._layer = prompts, rows, count()
        self._groups = max(prompt_slots) + 1
        self._prompt_span, self._row_span = max(1, *prompt_lengths), max(row_lengths) + 1
        seats, taken = [], Counter[int]()
        for slot in prompt_slots:
            seats.append(taken[slot])
            taken[slot] += 1
        columns = torch.tensor(
            [range(len(seats)), prompt_slots, seats, prompt_lengths, row_lengths], device=device
        )
        self._row, self._slot, self._seat, self._prompt_length, self._row_length = columns
        # An empty seat repeats row 0; nothing reads its result.
        self._seating = columns.new_zeros(self._groups, max(seats) + 1)
        self._seating[self._slot, self._seat] = self._row
        self._masks: dict[int | None, Tensor] = {}
        # A group's rows follow one another, so that the kernel finds its prompt in cache.
        self.places = columns[[0, 1, 3, 4]].T[self._slot.argsort(stable=True)].contiguous()
        self.reads_only_places = True
        """Whether the kernel served every layer, so that another step differs in `places` alone."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layer, rows, heads = next(self._layer), len(query), query.shape[1]
        prompts, (keys, values) = (each.layer(layer, key, value) for each in (self._prompts, self._rows))
        if scoring.is_plain and takes_decoding(query, key, value):
            new, window = (query, key, value), scoring.window or 0
            return attend_decoding(new, prompts, (keys, values), self.places, scoring.scale, window)
        self.reads_only_places = False
        keys[self._row, :, self._row_length], values[self._row, :, self._row_length] = key, value
        keys, values = keys[:rows, :, : self._row_span], values[:rows, :, : self._row_span]
        prompt_keys, prompt_values = (part[: self._groups, :, : self._prompt_span] for part in prompts)
        query = query.unflatten(1, (key.shape[1], -1))  # [rows, key heads, repeats, head size]
        products = torch.cat([self._by_group(query, prompt_keys.mT), query @ keys.mT], -1)
        weights = scoring.weights(products.view(rows, heads, 1, -1), self._mask(scoring.window))
        on_prompt, on_row = weights.view_as(products).split([self._prompt_span, self._row_span], -1)
        return (self._by_group(on_prompt, prompt_values) + on_row @ values).flatten(1, 2)

    def _by_group(self, per_row: Tensor, per_group: Tensor) -> Tensor:
        """Multiply each row's [key heads, repeats, n] by its group's [key heads, n, m]."""
        folded = per_row[self._seating].transpose(1, 2)  # [groups, key heads, seats, repeats, n]
        product = (folded.flatten(2, 3) @ per_group).unflatten(2, folded.shape[2:4])
        return product[self._slot, :, self._seat]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            prompt_length, row_length = self._prompt_length[:, None], self._row_length[:, None]
            in_prompt = torch.arange(self._prompt_span, device=row_length.device)
            in_row = torch.arange(self._row_span, device=row_length.device)
            visible = torch.cat([in_prompt < prompt_length, in_row <= row_length], 1)
            if window is not None:
                visible &= (
                    torch.cat([prompt_length + row_length - in_prompt, row_length - in_row], 1) < window
                )
            self._masks[window] = additive_mask(visible)[:, None, None]
        return self._masks[window]
