"""Keeps the products that sampling computes, so that training on those tokens need not compute them again.

A token's product depends only on the weights and on the tokens that lead to it, so it is found by those. The
training pass still runs every other operation, and its backward pass is unchanged. This serves the C kernel
only: at a GPU's sizes, all the memory would hold a few hundredths of a step.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.groups import Batch
from burnish.model.kernel import Projecting, project
from burnish.model.kernel.kept import KeptRows, row_bytes
from burnish.model.tree import Tree

ROOT, UNKNOWN = -1, -2
BODY, HEAD = range(2)
NO_SLOT = -1
AUDITED_TOKENS = 32

Slots = NDArray[np.int32]
Call = tuple[int, int]
"""A weight's address, and how often the pass has used it before."""


class Found(NamedTuple):
    """Where the rounded products of a pass's tokens are."""

    products: dict[Tensor, KeptRows]
    """By weight."""
    slots: Slots
    missing: Tensor
    """The places of the tokens that have no slot, in int32."""


class Replay:
    """A node stands for a token after given tokens. A step's first nodes have the slots of their numbers."""

    def __init__(self, body: nn.Module, head: Any, budget_bytes: float, in_int16: bool) -> None:
        # An adapter's own products are cheaper to compute than to keep.
        layers = [each for name, each in body.named_modules() if "lora_" not in name]
        linear = [each for each in layers if isinstance(each, nn.Linear | Conv1D)]
        self._weights = {each.weight.data_ptr() for each in linear}
        heads = [head] if isinstance(head, nn.Linear) else []
        self._head = head.weight.data_ptr() if heads else None
        sizes = (each.nf if isinstance(each, Conv1D) else each.out_features for each in linear + heads)
        self._capacity = int(budget_bytes / max(sum(row_bytes(size, in_int16) for size in sizes), 1))
        self._in_int16 = in_int16
        self._products: dict[Call | None, KeptRows] = {}
        """The head's are under None."""
        self._in_every_pass: set[Call] | None = None
        self._nodes: dict[tuple[int, int], int] = {}
        self._filled: tuple[set[int], set[int]] = set(), set()
        """The slots that hold the body's products, and those that hold the head's."""
        self._has_audit = False

    @property
    def is_current(self) -> bool:
        """Whether the weights as they are have sampled."""
        return bool(self._nodes)

    def forget(self) -> None:
        """Before any weight changes. The memory stays, so that the next step pays for no page faults."""
        self._nodes, self._filled, self._has_audit = {}, (set(), set()), False

    def add(self, node: int, ids: Iterable[int]) -> list[int]:
        """The nodes of `ids` after `node`."""
        return [node := self._nodes.setdefault((node, token), len(self._nodes)) for token in ids]

    @contextlib.contextmanager
    def keeping(self, nodes: list[int], slots: Slots) -> Iterator[None]:
        """Around a pass that starts with these nodes. `slots` is [2, rows], which a tape goes on reading."""
        slots[:], firsts = NO_SLOT, {node: row for row, node in reversed(list(enumerate(nodes)))}
        for part, filled in enumerate(self._filled):
            for node, row in firsts.items():
                if node < self._capacity and node not in filled:
                    slots[part, row] = node
        calls, parts = Counter[int](), {BODY}

        def keep(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            y, call = project(x, weight, bias), self._call(calls, x, weight, slots.shape[1])
            if call or (weight.data_ptr() == self._head and x.shape[:-1] == (len(nodes),)):
                if call not in self._products:
                    self._products[call] = KeptRows(self._capacity, y.shape[-1], self._in_int16)
                parts.add(part := BODY if call else HEAD)
                self._products[call].copy(y, slots[part, : y.shape[-2]], scatter=True)
            return y

        with Projecting(keep if self._capacity else None):
            yield
        # A pass that was played from a tape made no call here.
        if made := {(weight, use) for weight, uses in calls.items() for use in range(uses)}:
            self._in_every_pass = made if self._in_every_pass is None else made & self._in_every_pass
        for part in parts if self._in_every_pass else ():
            self._filled[part].update(slots[part][slots[part] != NO_SLOT].tolist())

    def find(self, batch: Batch) -> Slots:
        """The slots of the logits before each trainable token. It also marks the batch's `replayed` tokens.

        The end of a step's first completion is computed anew, so that something is left to measure the
        sampler against. Those tokens attend to all that the sampler has cached of it.
        """
        nodes = []
        for group in batch.groups:
            prompt = self._follow(ROOT, group.prompt)[-1]
            for completion in group.completions:
                path = [prompt, *self._follow(prompt, completion.ids[:-1])]
                nodes += [path[place] for place in completion.scored]
                if not self._has_audit:
                    self._has_audit = True
                    for filled in self._filled:
                        filled.difference_update(nodes[-AUDITED_TOKENS:])
        batch.replayed = torch.from_numpy(self._slots(nodes, BODY) != NO_SLOT)
        return self._slots(nodes, HEAD)

    def body(self, tree: Tree) -> contextlib.AbstractContextManager[None]:
        """Around a pass over the tree."""
        slots = self._slots_in(tree)
        missing = _missing(slots)

        def recall(calls: Counter[int], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if (call := self._call(calls, x, weight, len(slots))) not in (self._in_every_pass or ()):
                return project(x, weight, bias)
            return _recall(self._products[call], slots, missing, x, weight, bias)

        return Projecting(_Counting(recall) if len(missing) < len(slots) else None)

    def found(self, tree: Tree, weights: Iterable[Tensor]) -> Found | None:
        """For a pass over the tree that uses each of these weights once. None if nothing of it is kept."""
        slots, calls = self._slots_in(tree), {weight: (weight.data_ptr(), 0) for weight in weights}
        is_kept = self._in_int16 and (self._in_every_pass or set()).issuperset(calls.values())
        if not is_kept or len(missing := _missing(slots)) == len(slots):
            return None
        return Found({weight: self._products[call] for weight, call in calls.items()}, slots, missing.int())

    def logits(self, slots: Slots, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """The head's products for these slots, unless none of them is kept."""
        if len(missing := _missing(slots)) == len(slots):
            return None
        return _recall(self._products[None], slots, missing, states.contiguous(), weight, bias)

    def _call(self, calls: Counter[int], x: Tensor, weight: Tensor, tokens: int) -> Call | None:
        """None unless the product has a row for each token of the pass. An expert's has only its own."""
        address = weight.data_ptr()
        if address not in self._weights or x.shape[:-1] != (1, tokens):
            return None
        calls[address] += 1
        return address, calls[address] - 1

    def _slots_in(self, tree: Tree) -> Slots:
        nodes: list[int] = []
        for parent, token in zip(tree.parents(), tree.ids, strict=True):
            nodes.append(self._nodes.get((ROOT if parent < 0 else nodes[parent], token), UNKNOWN))
        return self._slots(nodes, BODY)

    def _follow(self, node: int, ids: Iterable[int]) -> list[int]:
        return [node := self._nodes.get((node, token), UNKNOWN) for token in ids]

    def _slots(self, nodes: list[int], part: int) -> Slots:
        return np.array([node if node in self._filled[part] else NO_SLOT for node in nodes], np.int32)


class _Counting:
    """A projection that counts its calls. A copy counts on from the same point, apart from the original."""

    def __init__(self, projection: Callable[..., Tensor], calls: Counter[int] | None = None) -> None:
        self._projection, self._calls = projection, Counter(calls)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._projection(self._calls, x, weight, bias)

    def __copy__(self) -> "_Counting":
        return _Counting(self._projection, self._calls)


def _missing(slots: Slots) -> Tensor:
    return torch.from_numpy(np.flatnonzero(slots == NO_SLOT))


def _recall(
    kept: KeptRows, slots: Slots, missing: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    y = x.new_empty(*x.shape[:-1], kept.size)
    kept.copy(y, slots, scatter=False)
    if len(missing):
        y.index_copy_(-2, missing, project(x.index_select(-2, missing), weight, bias))
    return y
