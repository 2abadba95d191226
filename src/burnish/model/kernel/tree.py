"""Attention over a tree of tokens, in which each sees the path that leads to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from burnish.model.kernel import cpu, int16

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
    places = torch.arange(len(key) - len(query), len(key), dtype=torch.int32, device="cpu")
    return _TreeAttention.apply(*tensors, spans, places, scale, window)  # type: ignore[no-untyped-call]


class Attention(NamedTuple):
    """The same outside autograd, on contiguous tensors."""

    query: Tensor
    key: Tensor
    value: Tensor
    spans: Tensor
    places: Tensor
    """The tokens whose queries these are, in rising order and in int32."""
    scale: float
    window: int | None

    def result(self) -> Tensor:
        out = torch.empty_like(self.query)
        cpu.call(cpu.native.attend_tree, self._scalars(), *self[:5], out)
        return out

    def gradients(self, grad: Tensor, *, with_result: bool = False) -> list[Tensor]:
        """Of the query, the key and the value. The result may follow them, and costs less here."""
        in_int16 = int16.takes(width := self.query.shape[1] * self.query.shape[2], width)
        scalars = (min(torch.get_num_threads(), MOST_SHARES), in_int16, *self._scalars())
        outputs = [torch.empty_like(each) for each in (self.query, self.key, self.value)]
        if with_result:
            outputs.append(torch.empty_like(self.query))
        cpu.call(cpu.native.attend_tree_backward, scalars, *self[:5], grad.contiguous(), *outputs)
        return outputs

    def _scalars(self) -> tuple[float, ...]:
        (queries, heads, size), (keys, key_heads, _) = self.query.shape, self.key.shape
        assert queries == len(self.places) <= keys == len(self.spans)
        return (
            cpu.lanes,
            queries,
            keys,
            key_heads,
            heads // key_heads,
            size,
            self.window or NO_WINDOW,
            self.scale,
        )


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[:3])
        ctx.rest = inputs[3:]
        return Attention(*inputs).result()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *Attention(*ctx.saved_tensors, *ctx.rest).gradients(grad), *[None] * len(ctx.rest)
