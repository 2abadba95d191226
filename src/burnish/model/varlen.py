"""Attention over a tree of sequences as one FlashAttention call, with no mask."""

import inspect
import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint

from burnish.model.attention import Scoring
from burnish.model.kernel import pieces
from burnish.model.kernel.cuda.twins import Draws

DTYPES = {torch.bfloat16}
LARGEST_HEAD = 256
# Every branch gets a copy of its path's keys. Past this many a token, the backward pass copies them again.
KEPT_COPIES = 1.25
# About 1 GB in a 4B model. Past it, masked calls serve, in which short siblings share one copy.
MOST_KEYS = 2**18

# torch 2.13 refuses grouped heads without this argument, which 2.11 lacks.
_GROUPED: dict[str, Any] = {
    name: True for name in inspect.signature(varlen.varlen_attn).parameters if name == "enable_gqa"
}

Run = tuple[list[int], int]
"""A path through the tree, and how many of its last places ask. All of its places answer."""


class Sequences:
    """The runs of a tree, in the order of their tokens. The call aligns queries with the last keys."""

    def __init__(self, runs: list[Run], device: torch.device) -> None:
        sizes = [own for _, own in runs], [len(path) for path, _ in runs]
        self._longest = [max(each) for each in sizes]
        self._keeps_copies = sum(sizes[1]) <= KEPT_COPIES * sum(sizes[0])
        ends = [[0, *itertools.accumulate(each)] for each in sizes]
        numbers = np.concatenate([*ends, *(path for path, _ in runs)], dtype=np.int32)
        parts = [len(runs) + 1, len(runs) + 1, sum(sizes[1])]
        *self._ends, self._places = torch.from_numpy(numbers).to(device).split(parts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self._keeps_copies or not torch.is_grad_enabled():
            return self._attend(query, key, value, scoring)
        return checkpoint(self._attend, query, key, value, scoring, use_reentrant=False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        key, value = (_Copies.apply(each, self._places) for each in (key, value))  # type: ignore[no-untyped-call]
        window = (scoring.window - 1 if scoring.window else -1, 0)
        arguments: Any = (query.contiguous(), key, value, *self._ends, *self._longest)
        mixed = varlen.varlen_attn(*arguments, scale=scoring.scale, window_size=window, **_GROUPED)
        assert isinstance(mixed, Tensor)
        return mixed


class _Copies(torch.autograd.Function):
    """`index_select` that sums a place's gradients in float32, as a prompt may have hundreds of copies."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.shape = places, source.shape
        return source.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.places, grad.float())
        return total.to(grad.dtype), None


def takes(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> bool:
    heads, key_heads, size = query.shape[1], key.shape[1], key.shape[2]
    case = (query.device, query.dtype, heads, key_heads, size, bool(scoring.window))
    return (
        pieces.is_offered(query.device)
        and scoring.is_plain
        and query.dtype in DTYPES
        and key.shape == value.shape
        and size % 8 == 0
        and size <= LARGEST_HEAD
        and pieces.passes("varlen attention", case, partial(_check, *case))
    )


def _check(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int, has_window: bool
) -> None:
    """A prompt with three branches, of which one has a branch of its own. They cross the kernel's tiles."""
    prompt = list(range(70))
    first = [*prompt, *range(70, 205)]
    runs = [(first, 205), ([*prompt, 205], 1), ([*first[:75], *range(206, 215)], 9), ([*prompt, 215, 216], 2)]
    scoring, draws = Scoring(0.7 * size**-0.5, 9 if has_window else None, None, None), Draws()
    *inputs, direction = (
        draws.normal(217, count, size, dtype=dtype) for count in (heads, key_heads, key_heads, heads)
    )

    def results(attend: Any, *kind: Any) -> list[Tensor]:
        leaves = [each.detach().to(*kind).requires_grad_() for each in inputs]
        mixed = attend(*leaves, scoring)
        return [mixed, *torch.autograd.grad(mixed, leaves, direction.to(*kind))]

    actual, expected = (
        results(Sequences(runs, device).attend, device),
        results(partial(_plain, runs), torch.double),
    )
    for name, ours, plain in zip(("output", *["gradient"] * 3), actual, expected, strict=True):
        pieces.require_close(ours.flatten(1), plain.flatten(1), name)


def _plain(runs: list[Run], query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    visible = torch.zeros(len(query), len(key), dtype=torch.bool, device="cpu")
    for path, own in runs:
        for end in range(len(path) - own + 1, len(path) + 1):
            visible[path[end - 1], path[max(end - (scoring.window or end), 0) : end]] = True
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)
