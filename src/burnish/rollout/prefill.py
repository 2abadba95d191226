"""Computes the keys and values of given tokens, in passes within the token budget."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor

from burnish.model.attention import Scoring
from burnish.model.backbone import Backbone
from burnish.model.mixers import Mixer
from burnish.model.tree import Tree, TreePlan
from burnish.rollout.keeping import Keeper
from burnish.rollout.scheduler import Fill
from burnish.rollout.states import Filling, States
from burnish.rollout.store import Store


def prefill(
    backbone: Backbone,
    store: Store,
    fills: list[Fill],
    token_budget: int,
    keeper: Keeper,
    states: States | None = None,
) -> None:
    """No fill's context may be written by another."""
    for together in _passes(fills, token_budget):
        plan = PrefillPlan(store, together, backbone.device, states.filling(together) if states else None)
        with keeper.prefilling(together):
            backbone.run(backbone.inputs(plan.tree.ids, plan.tree.positions), plan)


def _passes(fills: list[Fill], token_budget: int) -> Iterator[list[Fill]]:
    together: list[Fill] = []
    tokens = 0
    # A piece that another continues is as long as the budget, so the two never share a pass.
    for piece in (piece for fill in fills for piece in _pieces(fill, token_budget)):
        if tokens + len(piece.ids) > token_budget:
            yield together
            together, tokens = [], 0
        together.append(piece)
        tokens += len(piece.ids)
    if together:
        yield together


def _pieces(fill: Fill, length: int) -> Iterator[Fill]:
    copies = len(fill.slots) - len(fill.ids)
    for start in range(0, len(fill.ids), length):
        slots = fill.slots[copies + start if start else 0 : copies + start + length]
        context = fill.context + fill.slots[copies : copies + start]
        yield Fill(
            context, fill.ids[start : start + length], slots, fill.before + fill.ids[:start], fill.owners
        )


class PrefillPlan:
    """Attends over a tree whose cached places are read from the pages, and writes its tokens to theirs."""

    def __init__(
        self, store: Store, fills: list[Fill], device: torch.device, filling: Filling | None
    ) -> None:
        self._store, self._layer, self._filling = store, count(), filling
        cached = dict.fromkeys(slot for fill in fills for slot in fill.context)
        places = {slot: place for place, slot in enumerate(cached)}
        self.tree = Tree(len(places))
        sources: list[int] = []
        for fill in fills:
            sources += self.tree.grow([places[slot] for slot in fill.context], fill.ids)[-len(fill.slots) :]
        self._tree_plan = TreePlan(self.tree, device)
        read = np.divmod(np.array(list(cached), np.int64), store.page_tokens)
        written = np.divmod(np.concatenate([fill.slots for fill in fills]), store.page_tokens)
        parts = [*read, *written, np.array(sources)]
        self._indices = torch.from_numpy(np.concatenate(parts)).to(device).split([len(p) for p in parts])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        read_pages, read_places, pages, places, sources = self._indices
        whole = []
        for stored, new in zip(self._store.layer(next(self._layer), key, value), (key, value), strict=True):
            whole.append(torch.cat([stored[read_pages, :, read_places], new]))
            stored[pages, :, places] = whole[-1][sources]
        return self._tree_plan.attend(query, whole[0], whole[1], scoring)

    def mix(self, layer: int, mixer: Mixer, x: Tensor) -> Tensor:
        assert self._filling
        return self._filling.mix(layer, mixer, x)
