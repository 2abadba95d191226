"""The language-model head, run a few tokens at a time so that tokens x vocabulary is never held."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from burnish.model.chunked import CPU_PIECE_TOKENS, Recall, Reduction, chunks, is_recast, reduce_products
from burnish.model.family import logit_scale_and_cap
from burnish.model.kernel import int16, linear
from burnish.model.vocabulary import has_adapter

CPU_AHEAD_TOKENS = 2 * CPU_PIECE_TOKENS


class Head:
    """States to logits. With no `projection`, the states are the logits already."""

    def __init__(self, projection: Any, config: Any = None) -> None:
        self.projection = projection
        """A linear layer, which may have an adapter. Then its weight is not all of it, and it is called."""
        self._shape = (0, 0) if projection is None else tuple(projection.weight.shape)
        self.width: int | None = None
        """How many of the logits count, if not all."""
        self._scale, self._cap = logit_scale_and_cap(config)
        self._rounded: int16.RoundedWeights | None = None

    def fix(self) -> None:
        """Its weight never changes from now on, so int16 need round it only once."""
        self._rounded = int16.RoundedWeights(are_fixed=True)

    @property
    def state_size(self) -> int:
        return self._shape[-1]

    def logits(self, states: Tensor) -> Tensor:
        if has_adapter(self.projection):
            states = self.projection(states)
        elif self.projection is not None:
            with self._rounded_once():
                states = linear(states, self.projection.weight, self.projection.bias)
        return self._finish(states)

    def reading_ahead(self, states: Tensor) -> Callable[[slice], Tensor]:
        """Gives the logits that a reduction asks for. So few alone would not repay reading the weights."""
        start, held = 0, states[:0]

        def logits(tokens: slice) -> Tensor:
            nonlocal start, held
            if tokens.start < start or tokens.stop > start + len(held):
                end = max(tokens.stop, tokens.start + CPU_AHEAD_TOKENS)
                start, held = tokens.start, states[:0]  # Freed before the next are made.
                held = self.logits(states[start:end])
            return held[tokens.start - start : tokens.stop - start]

        return logits if states.is_cpu else lambda tokens: self.logits(states[tokens])

    @contextlib.contextmanager
    def cast_once(self) -> Iterator[None]:
        """For many calls of `logits` under one autocast, without gradients.

        Autocast keeps the cast of a weight that trains, and casts a frozen one in every call. A head that is
        tied to the embeddings cannot be stored narrow, so meanwhile it has an alias that passes for trained.
        """
        layers = [] if self.projection is None else self.projection.modules()
        frozen = {
            each: each.weight for each in layers if isinstance(each, nn.Linear) and is_recast(each.weight)
        }
        try:
            for layer, weight in frozen.items():
                layer.weight = nn.Parameter(weight.detach())
            yield
        finally:
            for layer, weight in frozen.items():
                layer.weight = weight

    def reduce(self, states: Tensor, reduction: Reduction, recall: Recall | None = None) -> Tensor:
        """`reduction` of every token's logits, differentiable."""
        if self.projection is None:
            return reduction(self._finish(states), slice(0, len(states)))
        if has_adapter(self.projection):
            return self._reduce_adapted(states, reduction)

        def from_products(products: Tensor, tokens: slice) -> Tensor:
            return reduction(self._finish(products), tokens)

        weight, bias = self.projection.weight, self.projection.bias
        is_bare = self._scale == 1 and self._cap is None and self.width in (None, len(weight))
        is_narrow = states.dtype != torch.float32 or torch.is_autocast_enabled(states.device.type)
        with self._rounded_once():
            return reduce_products(
                states, weight, bias, reduction if is_bare and not is_narrow else from_products, recall
            )

    def _rounded_once(self) -> contextlib.AbstractContextManager[None]:
        return self._rounded.in_use([self.projection]) if self._rounded else contextlib.nullcontext()

    def _reduce_adapted(self, states: Tensor, reduction: Reduction) -> Tensor:
        def of_chunk(chunk: Tensor, start: int) -> Tensor:
            # A view would keep the chunk's logits alive.
            return reduction(self.logits(chunk), slice(start, start + len(chunk))).clone()

        parts = chunks(states, self._shape[0])
        return torch.cat([checkpoint(of_chunk, states[e], e.start, use_reentrant=False) for e in parts])

    def _finish(self, products: Tensor) -> Tensor:
        if self.width is not None and self.width < products.shape[-1]:
            products = products[..., : self.width]
        logits = products.float() if self._scale == 1 else products.float() * self._scale
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap


def restricted(logits: Tensor, support: list[Tensor] | None) -> Tensor:
    """The logits with no weight left outside each row's `support`."""
    if support is None:
        return logits
    kept = torch.cat([ids.long() + row * logits.shape[1] for row, ids in enumerate(support)])
    outside = torch.ones(logits.numel(), dtype=torch.bool, device=logits.device)
    outside[kept.to(logits.device)] = False
    return logits.masked_fill(outside.view_as(logits), -torch.inf)
