"""Reduces a head's products a chunk of tokens at a time, in the forward pass and in the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from burnish.model.kernel import (
    blank_gradient,
    gradient_so_far,
    linear,
    logps_leaving_slopes,
    matmul,
    token_logps,
)

# Logits held at once: about 128 MB on a CPU and 256 MB elsewhere.
CPU_CHUNK_LOGITS = 2**25
DEVICE_CHUNK_LOGITS = 2**26
# A reduction sees fewer, so that its temporaries stay in cache.
CPU_PIECE_TOKENS = 64
# The backward pass finds the gradient of the first 256 MB of logits kept, and computes the rest again.
KEPT_LOGITS = 2**26

Reduction = Callable[[Tensor, slice], Tensor]
"""Turns the fp32 logits of a slice of the tokens into one value, or one row of values, a token.

Training is fastest if only the first value of a row gets a gradient.
"""

Recall = Callable[[slice, Tensor, Tensor, Tensor | None], Tensor | None]
"""Given a slice of the tokens, their states, the weight and the bias: their products, if it has them."""


@dataclass(frozen=True)
class Sloped:
    """A reduction with a faster way to the gradient of its first value."""

    reduction: Reduction
    leaving_slopes: Callable[[Tensor, slice], Tensor | None]
    """Gives the same outside autograd, and overwrites the logits with that gradient. Or it does nothing."""

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        return self.reduction(logits, tokens)


def logps_of(targets: Tensor, temperature: float) -> Sloped:
    """The commonest reduction: the log-probability of each target."""
    return Sloped(
        lambda logits, tokens: token_logps(logits, targets[tokens], temperature),
        lambda logits, tokens: logps_leaving_slopes(logits, targets[tokens], temperature),
    )


def reduce_products(
    states: Tensor, weight: Tensor, bias: Tensor | None, reduction: Reduction, recall: Recall | None
) -> Tensor:
    kept = KEPT_LOGITS if torch.is_grad_enabled() and (states.requires_grad or weight.requires_grad) else 0
    return _Chunked.apply(states, weight, bias, reduction, kept, recall)  # type: ignore[no-untyped-call]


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
        for part in chunks(states, len(weight)):
            products = _products(part, states, weight, bias, recall)
            # One pass gives the first value and its slope, which the backward pass need only scale.
            keep = part.stop * len(weight) <= kept
            results += _reduce(reduction, products, part.start, _first_only if keep else None)
            if keep:
                ctx.slopes[part.start] = products
        return torch.cat(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias = ctx.saved_tensors
        states_grad = torch.empty_like(states)
        adds, so_far = blank_gradient(weight) is None, gradient_so_far(weight)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] and so_far is None else so_far
        bias_grad = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        columns = grad.reshape(len(grad), -1)
        grad_of: Reduction = _first_only
        if columns.shape[1] > 1 and columns[:, 1:].any():
            grad_of = partial(_rows_of, grad)
            ctx.slopes.clear()
        with torch.autocast(*ctx.autocast):
            weight = _narrowed(weight)
            for part in chunks(states, len(weight)):
                if (slopes := ctx.slopes.pop(part.start, None)) is None:
                    slopes = _products(part, states, weight, bias, ctx.recall)
                    _reduce(ctx.reduction, slopes, part.start, grad_of)
                factors = columns[part, :1] if grad_of is _first_only else grad.new_ones(1, 1)
                # The factors go on the states' side, which is far narrower than the vocabulary.
                states_grad[part] = matmul(slopes, weight) * factors
                if weight_grad is not None:
                    matmul(slopes.T, (states[part] * factors).to(states.dtype), out=weight_grad, adds=adds)
                    adds = True
                if bias_grad is not None:
                    bias_grad += (slopes * factors).sum(0)
        return states_grad, weight_grad if so_far is None else None, bias_grad, None, None, None


def _products(
    part: slice, states: Tensor, weight: Tensor, bias: Tensor | None, recall: Recall | None
) -> Tensor:
    products = recall(part, states[part], weight, bias) if recall else None
    return linear(states[part], weight, bias) if products is None else products


def is_recast(weight: Tensor) -> bool:
    """Whether autocast would cast it again for each product."""
    is_wide = weight.dtype == torch.float32 and torch.is_autocast_enabled(weight.device.type)
    return is_wide and not weight.requires_grad


def _narrowed(weight: Tensor) -> Tensor:
    return weight.to(torch.get_autocast_dtype(weight.device.type)) if is_recast(weight) else weight


def _reduce(reduction: Reduction, products: Tensor, start: int, grad_of: Reduction | None) -> list[Tensor]:
    """The reduction's results. Given their gradient, `products` is overwritten with its own."""
    results = []
    for piece in products.split(CPU_PIECE_TOKENS if products.is_cpu else len(products)):
        tokens, start = slice(start, start + len(piece)), start + len(piece)
        faster = (
            reduction.leaving_slopes if grad_of is _first_only and isinstance(reduction, Sloped) else None
        )
        if faster and (result := faster(piece, tokens)) is not None:
            results.append(result)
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


def chunks(states: Tensor, vocabulary: int) -> list[slice]:
    logits = CPU_CHUNK_LOGITS if states.device.type == "cpu" else DEVICE_CHUNK_LOGITS
    # Under 128 tokens a chunk, reading the weights would cost more than multiplying by them.
    size = max(128, logits // vocabulary // 64 * 64)
    bounds = [*range(0, len(states), size), len(states)]
    if len(bounds) > 2 and bounds[-1] - bounds[-2] < size // 4:
        bounds[-2] -= size // 4  # So the last is not too short either.
    return [slice(*each) for each in pairwise(bounds)]
