"""Attention over a tree of tokens, in which each sees the path that leads to it."""

from collections.abc import Sequence
from typing import Any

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
    assert len(query) <= len(key) == len(spans)
    tensors = (each.contiguous() for each in (query, key, value))
    return _TreeAttention.apply(*tensors, spans, scale, window or NO_WINDOW)  # type: ignore[no-untyped-call]


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float, window: int
    ) -> Tensor:
        (queries, heads, size), (keys, key_heads, _) = query.shape, key.shape
        ctx.scalars = (cpu.lanes, queries, keys, key_heads, heads // key_heads, size, window, scale)
        out = torch.empty_like(query)
        tensors = (query, key, value, spans, out, query.new_empty(queries, heads, 2))
        cpu.call(cpu.native.attend_tree, ctx.scalars, *tensors)
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        shares = min(torch.get_num_threads(), MOST_SHARES)
        grads = [torch.empty_like(each) for each in tensors[:3]]
        cpu.call(cpu.native.attend_tree_backward, (shares, *ctx.scalars), *tensors, grad.contiguous(), *grads)
        return *grads, None, None, None
