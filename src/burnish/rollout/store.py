"""The pages that hold keys and values."""

import torch
from torch import Tensor

from burnish.model.attention import Scoring
from burnish.model.kernel import takes_decoding
from burnish.model.mixers import Mixer, State


class Store:
    """For each attention layer, keys and values of shape [pages, key heads, page, head size].

    Nothing is written but tokens, so a CPU lends no memory to the rest, and the rest must never be read.
    """

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self._layers: list[tuple[Tensor, Tensor]] = []

    @property
    def is_made(self) -> bool:
        """Whether a pass has run on it, and so has given it its memory."""
        return bool(self._layers)

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's tensors, shaped after its first `key` and `value`."""
        if index == len(self._layers):
            keys, values = (
                x.new_empty(self.pages, x.shape[1], self.page_tokens, x.shape[2]) for x in (key, value)
            )
            self._layers.append((keys, values))
        return self._layers[index]

    def copy_pages(self, pairs: list[tuple[int, int]]) -> None:
        """From the first of each pair to the second, in every layer."""
        if pairs:
            sources, targets = torch.tensor(pairs, device=self._layers[0][0].device).T
            for stored in (each for layer in self._layers for each in layer):
                stored.index_copy_(0, targets, stored.index_select(0, sources))


class SizePlan:
    """Measures what a token takes in the store and a row in states, and whether the C kernel does it all."""

    def __init__(self) -> None:
        self.bytes = 0
        self.attends_in_c = True
        self.empty_states: dict[int, State] = {}
        """By layer, those before any token."""

    @property
    def state_bytes(self) -> int:
        return sum(part.nbytes for state in self.empty_states.values() for part in state)

    def mix(self, layer: int, mixer: Mixer, x: Tensor) -> Tensor:
        result, state = mixer(x[None], ())
        self.empty_states[layer], self.attends_in_c = tuple(map(torch.zeros_like, state)), False
        return result[0]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.bytes += key[0].nbytes + value[0].nbytes
        self.attends_in_c &= scoring.is_plain and takes_decoding(query, key, value)
        return query.new_zeros(*query.shape[:2], value.shape[2])
