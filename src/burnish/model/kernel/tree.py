"""Attention over a tree of tokens, in which each sees the path that leads to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from burnish.model.kernel import cpu

NO_WINDOW = 2**31 - 1
# Each share of the backward pass has its own copy of the keys' gradient.
MOST_SHARES = 8


def takes_tree(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return cpu.takes(query, key, value, multiple=16) and key.shape == value.shape


def spans_of(parents: Sequence[int]) -> Tensor:
    """For each token: when a walk through the tree enters it, when it leaves it, and its position.

    A parent comes before its children, and is -1 for a root. A token sees those whose span it lies in.
    """
    sizes = [1] * len(parents) + [0]
    for place in reversed(range(len(parents))):
        sizes[parents[place]] += sizes[place]
    spans, next_entry, depths = [], [0] * len(sizes), [-1] * len(sizes)
    for place, parent in enumerate(parents):
        entry, depths[place] = next_entry[parent], depths[parent] + 1
        next_entry[place], next_entry[parent] = entry + 1, entry + sizes[place]
        spans.append((entry, entry + sizes[place], depths[place]))
    return torch.tensor(spans, dtype=torch.int32, device="cpu")


def attend_tree(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float, window: int | None
) -> Tensor:
    """All are [tokens, heads, head size], and the queries are those of the last tokens. Differentiable."""
    tensors = (each.contiguous() for each in (query, key, value))
    return _TreeAttention.apply(*tensors, spans, scale, window)  # type: ignore[no-untyped-call]


class Attended(NamedTuple):
    """The same outside autograd, on contiguous tensors: the result, and all that its gradient needs."""

    query: Tensor
    key: Tensor
    value: Tensor
    spans: Tensor
    out: Tensor
    softmax: Tensor

    @classmethod
    def of(
        cls, query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float, window: int | None
    ) -> Self:
        assert len(query) <= len(key) == len(spans)
        attended = cls(
            query, key, value, spans, torch.empty_like(query), query.new_empty(*query.shape[:2], 2)
        )
        cpu.call(cpu.native.attend_tree, attended._scalars(scale, window), *attended)
        return attended

    def gradients(self, grad: Tensor, scale: float, window: int | None) -> list[Tensor]:
        """Of the query, the key and the value."""
        scalars = (min(torch.get_num_threads(), MOST_SHARES), *self._scalars(scale, window))
        grads = [torch.empty_like(each) for each in (self.query, self.key, self.value)]
        cpu.call(cpu.native.attend_tree_backward, scalars, *self, grad.contiguous(), *grads)
        return grads

    def _scalars(self, scale: float, window: int | None) -> tuple[float, ...]:
        (queries, heads, size), (keys, key_heads, _) = self.query.shape, self.key.shape
        return cpu.lanes, queries, keys, key_heads, heads // key_heads, size, window or NO_WINDOW, scale


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        attended, ctx.scoring = Attended.of(*inputs), inputs[4:]
        ctx.save_for_backward(*attended)
        return attended.out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *Attended(*ctx.saved_tensors).gradients(grad, *ctx.scoring), None, None, None
