"""The language-model head, run a few tokens at a time so that tokens x vocabulary is never held."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from burnish.model.family import logit_scale_and_cap
from burnish.model.kernel import gradient_so_far, linear, logps_leaving_slopes, matmul, token_logps
from burnish.model.vocabulary import has_adapter

# Logits held at once: about 128 MB on a CPU and 256 MB elsewhere.
CPU_CHUNK_LOGITS = 2**25
DEVICE_CHUNK_LOGITS = 2**26
# A reduction sees fewer, so that its temporaries stay in cache.
CPU_PIECE_TOKENS = 48
CPU_AHEAD_TOKENS = 7 * CPU_PIECE_TOKENS
# The backward pass finds the gradient of the first 256 MB of logits kept, and computes the rest again.
KEPT_LOGITS = 2**26

Reduction = Callable[[Tensor, slice], Tensor]
"""Turns the fp32 logits of a slice of the tokens into one value, or one row of values, a token.

Training is fastest if only the first value of a row gets a gradient.
"""

Recall = Callable[[slice, Tensor, Tensor, Tensor | None], Tensor | None]
"""Given a slice of the tokens, their states, the weight and the bias: their products, if it has them."""


@dataclass(frozen=True)
class TokenLogps:
    """The commonest reduction: the log-probability of each target."""

    targets: Tensor
    temperature: float

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        return token_logps(logits, self.targets[tokens], self.temperature)


class Head:
    """States to logits. With no `projection`, the states are the logits already."""

    def __init__(self, projection: Any, config: Any = None) -> None:
        self.projection = projection
        """A linear layer, which may have an adapter. Then its weight is not all of it, and it is called."""
        self._shape = (0, 0) if projection is None else tuple(projection.weight.shape)
        self.width: int | None = None
        """How many of the logits count, if not all."""
        self._scale, self._cap = logit_scale_and_cap(config)

    @property
    def state_size(self) -> int:
        return self._shape[-1]

    def logits(self, states: Tensor) -> Tensor:
        if has_adapter(self.projection):
            states = self.projection(states)
        elif self.projection is not None:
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
            each: each.weight for each in layers if isinstance(each, nn.Linear) and _is_recast(each.weight)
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
        reduce = reduction if is_bare and not is_narrow else from_products
        kept = (
            KEPT_LOGITS if torch.is_grad_enabled() and (states.requires_grad or weight.requires_grad) else 0
        )
        return _Chunked.apply(states, weight, bias, reduce, kept, recall)  # type: ignore[no-untyped-call]

    def _reduce_adapted(self, states: Tensor, reduction: Reduction) -> Tensor:
        def of_chunk(chunk: Tensor, start: int) -> Tensor:
            # A view would keep the chunk's logits alive.
            return reduction(self.logits(chunk), slice(start, start + len(chunk))).clone()

        parts = _chunks(states, self._shape[0])
        return torch.cat([checkpoint(of_chunk, states[e], e.start, use_reentrant=False) for e in parts])

    def _finish(self, products: Tensor) -> Tensor:
        if self.width is not None and self.width < products.shape[-1]:
            products = products[..., : self.width]
        logits = products.float() if self._scale == 1 else products.float() * self._scale
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        reduction: Reduction,
        kept: int,
        recall: Recall | None,
    ) -> Tensor:
        device = states.device.type
        ctx.save_for_backward(states, weight, bias)
        ctx.reduction, ctx.recall = reduction, recall
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.slopes, results, weight = {}, [], _narrowed(weight)
        for part in _chunks(states, len(weight)):
            products = _products(part, states, weight, bias, recall)
            # One pass gives the first value and its slope, which the backward pass need only scale.
            keep = min(part.stop, len(states)) * len(weight) <= kept
            results += _reduce(reduction, products, part.start, _first_only if keep else None)
            if keep:
                ctx.slopes[part.start] = products
        return torch.cat(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias = ctx.saved_tensors
        states_grad = torch.empty_like(states)
        so_far = gradient_so_far(weight)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] and so_far is None else so_far
        bias_grad = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        columns = grad.reshape(len(grad), -1)
        grad_of: Reduction = _first_only
        if columns.shape[1] > 1 and columns[:, 1:].any():
            grad_of = partial(_rows_of, grad)
            ctx.slopes.clear()
        with torch.autocast(*ctx.autocast):
            weight = _narrowed(weight)
            for part in _chunks(states, len(weight)):
                if (slopes := ctx.slopes.pop(part.start, None)) is None:
                    slopes = _products(part, states, weight, bias, ctx.recall)
                    _reduce(ctx.reduction, slopes, part.start, grad_of)
                factors = columns[part, :1] if grad_of is _first_only else grad.new_ones(1, 1)
                # The factors go on the states' side, which is far narrower than the vocabulary.
                states_grad[part] = matmul(slopes, weight) * factors
                if weight_grad is not None:
                    matmul(slopes.T, (states[part] * factors).to(states.dtype), out=weight_grad)
                if bias_grad is not None:
                    bias_grad += (slopes * factors).sum(0)
        return states_grad, weight_grad if so_far is None else None, bias_grad, None, None, None


def _products(
    part: slice, states: Tensor, weight: Tensor, bias: Tensor | None, recall: Recall | None
) -> Tensor:
    products = recall(part, states[part], weight, bias) if recall else None
    return linear(states[part], weight, bias) if products is None else products


def _is_recast(weight: Tensor) -> bool:
    """Whether autocast would cast it again for each product."""
    is_wide = weight.dtype == torch.float32 and torch.is_autocast_enabled(weight.device.type)
    return is_wide and not weight.requires_grad


def _narrowed(weight: Tensor) -> Tensor:
    return weight.to(torch.get_autocast_dtype(weight.device.type)) if _is_recast(weight) else weight


def _reduce(reduction: Reduction, products: Tensor, start: int, grad_of: Reduction | None) -> list[Tensor]:
    """The reduction's results. Given their gradient, `products` is overwritten with its own."""
    results = []
    for piece in products.split(CPU_PIECE_TOKENS if products.is_cpu else len(products)):
        tokens, start = slice(start, start + len(piece)), start + len(piece)
        if grad_of is _first_only and isinstance(reduction, TokenLogps):
            results.append(logps_leaving_slopes(piece, reduction.targets[tokens], reduction.temperature))
            continue
        with torch.set_grad_enabled(grad_of is not None):
            leaf = piece.detach().requires_grad_()
            result = reduction(leaf, tokens)
        results.append(result.detach().clone())
        if grad_of and result.requires_grad:
            piece.copy_(torch.autograd.grad(result, leaf, grad_of(result, tokens))[0])
        elif grad_of:
            piece.zero_()
    return results


def _first_only(result: Tensor, _: slice) -> Tensor:
    grad = result.new_zeros(result.shape)
    grad.view(len(grad), -1)[:, 0] = 1
    return grad


def _rows_of(grad: Tensor, _: Tensor, tokens: slice) -> Tensor:
    return grad[tokens]


def _chunks(states: Tensor, vocabulary: int) -> list[slice]:
    logits = CPU_CHUNK_LOGITS if states.device.type == "cpu" else DEVICE_CHUNK_LOGITS
    # Under 128 tokens a chunk, reading the weights would cost more than multiplying by them.
    size = max(128, logits // vocabulary // 64 * 64)
    return [slice(start, start + size) for start in range(0, len(states), size)]


def restricted(logits: Tensor, support: list[Tensor] | None) -> Tensor:
    """The logits with no weight left outside each row's `support`."""
    if support is None:
        return logits
    kept = torch.cat([ids.long() + row * logits.shape[1] for row, ids in enumerate(support)])
    outside = torch.ones(logits.numel(), dtype=torch.bool, device=logits.device)
    outside[kept.to(logits.device)] = False
    return logits.masked_fill(outside.view_as(logits), -torch.inf)
