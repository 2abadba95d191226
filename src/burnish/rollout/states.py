"""The states that a hybrid model's mixers carry, for each row, each prompt and the prefix of all prompts."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from burnish.model.mixers import Mixer, State, joined
from burnish.rollout.scheduler import Fill, Row

Block = dict[int, State]
"""By layer, the states after one call."""
Place = tuple[Block, int]
TRUNK = None


class States:
    """A row reads its prompt's state until it has one of its own, so a group's prompt runs once."""

    def __init__(self, empty: Block) -> None:
        self._empty = empty
        self._held: dict[Hashable, tuple[Place, int]] = {}
        """Each with the number of tokens that lead to it."""
        self._decoded: Block = {}
        """The latest step's. The next one uses it up."""

    def keep_only(self, owners: Iterable[Hashable]) -> None:
        self._held = {each: self._held[each] for each in (TRUNK, *owners) if each in self._held}

    def set_aside(self, row: Row[Any]) -> None:
        """Of a row that will not be in the next step."""
        (block, index), length = self._held[row]
        self._held[row] = ({layer: joined([(state, index)]) for layer, state in block.items()}, 0), length

    def filling(self, fills: list[Fill]) -> "Filling":
        sources = [self._find(fill.owners, len(fill.context)) for fill in fills]
        filling = Filling([len(fill.ids) for fill in fills], sources)
        for fill, block in zip(fills, filling.blocks, strict=True):
            self._held[(*fill.owners, TRUNK)[0]] = (block, 0), len(fill.context) + len(fill.ids)
        return filling

    def stepping(self, rows: list[Row[Any]], seated: list[Row[Any]], seats: Sequence[int]) -> "Stepping":
        """`seats` are those of `rows`, which may share one."""
        sources = [self._find((row, row.prompt), _length(row)) for row in seated]
        stepping = Stepping(sources, self._decoded)
        self._decoded = stepping.block
        for row, seat in zip(rows, seats, strict=True):
            self._held[row] = (stepping.block, seat), _length(row) + 1
        return stepping

    def _find(self, owners: Sequence[Hashable], length: int) -> Place:
        if not length:
            return self._empty, 0
        held = (self._held[each] for each in (*owners, TRUNK) if each in self._held)
        return next(place for place, tokens in held if tokens == length)


def _length(row: Row[Any]) -> int:
    return len(row.prompt.ids) + len(row.draft.ids)


class Filling:
    """A prefill's mixing. Sequences of one length share a call."""

    def __init__(self, lengths: list[int], sources: list[Place]) -> None:
        self.blocks: list[Block] = [{} for _ in lengths]
        self._sources, self._starts = sources, [0, *accumulate(lengths)]
        self._calls = defaultdict[int, list[int]](list)
        for number, length in enumerate(lengths):
            self._calls[length].append(number)

    def mix(self, layer: int, mixer: Mixer, x: Tensor) -> Tensor:
        results = {}
        for length, numbers in self._calls.items():
            inputs = torch.stack([x.narrow(0, self._starts[each], length) for each in numbers])
            outputs, state = mixer(inputs, _gathered([self._sources[each] for each in numbers], layer))
            for row, number in enumerate(numbers):
                results[number], self.blocks[number][layer] = outputs[row], joined([(state, row)])
        return torch.cat([results[number] for number in range(len(results))])


class Stepping:
    """A decoding step's mixing. While the same rows keep their seats, no state is copied."""

    def __init__(self, sources: list[Place], last: Block) -> None:
        self.block: Block = {}
        self._sources, self._last = sources, last
        self._stay = all(block is last and row == seat for seat, (block, row) in enumerate(sources))

    def mix(self, layer: int, mixer: Mixer, x: Tensor) -> Tensor:
        if self._stay:
            before = tuple(part[: len(x)] for part in self._last[layer])
        else:
            before = _gathered(self._sources, layer)
        self._last.pop(layer, None)
        outputs, self.block[layer] = mixer(x[:, None], before)
        return outputs[:, 0]


def _gathered(places: list[Place], layer: int) -> State:
    return joined([(block[layer], row) for block, row in places])
