"""A linear layer with its LoRA update, in three products and no other pass over the activations.

The update comes first, and the base product is added to it in place. The other order would need the adapter's
weight in an `addmm_`, which autocast does not serve from its cache: each token would cast it again.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from burnish.model.kernel import pieces
from burnish.model.kernel.cuda.launching import DTYPES, autocast_dtype, takes
from burnish.model.kernel.cuda.twins import Draws, require_twins

PIECE = "LoRA"


def takes_adapter(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> bool:
    if not takes(x, weight, down, up) or weight.requires_grad:
        return False
    narrow = autocast_dtype(x)
    case = (x.device, narrow or x.dtype)
    is_clear = narrow in DTYPES if narrow else x.dtype == weight.dtype == down.dtype == up.dtype
    return is_clear and pieces.passes(PIECE, case, partial(_check, *case))


def adapted(
    x: Tensor, weight: Tensor, bias: Tensor | None, adapter: tuple[Tensor, Tensor] | None, scale: float
) -> Tensor:
    """`linear(x, weight, bias) + scale * linear(linear(x, down), up)`, where `adapter` is `down` and `up`.

    With none, the base product is still made by the same call. So a policy whose update is zero has the
    very bits of its reference, whichever algorithm the library picks for a product that accumulates.
    """
    dtype = autocast_dtype(x) or x.dtype
    rows, weight = x.reshape(-1, x.shape[-1]).to(dtype), weight.to(dtype)
    if adapter is None:
        y = rows.new_zeros(len(rows), len(weight)).addmm_(rows, weight.T, beta=scale)
    elif torch.is_grad_enabled():
        down, up = (each.to(dtype) for each in adapter)
        y = _Adapted.apply(rows, weight, down, up, scale)  # type: ignore[no-untyped-call]
    else:
        y, _ = _products(rows, weight, *adapter, scale)
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1)


def _products(x: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    low = linear(x, down)
    return linear(low, up).addmm_(x, weight.T, beta=scale), low


class _Adapted(torch.autograd.Function):
    """Autograd would scale the whole gradient in one pass, and add the input's two gradients in another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        y, low = _products(x, weight, down, up, scale)
        ctx.save_for_backward(x, weight, down, up, low)
        ctx.scale = scale
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low = ctx.saved_tensors
        needs_x, _, needs_down, needs_up, _ = ctx.needs_input_grad

        def scaled(a: Tensor, b: Tensor) -> Tensor:
            return a.new_empty(len(a), b.shape[1]).addmm_(a, b, beta=0, alpha=ctx.scale)

        grad_low = scaled(grad, up)
        grad_x = (grad_low @ down).addmm_(grad, weight) if needs_x else None
        grad_down = grad_low.T @ x if needs_down else None
        return grad_x, None, grad_down, scaled(grad.T, low) if needs_up else None, None


def _check(device: torch.device, dtype: torch.dtype) -> None:
    draws, rank, scale = Draws(), 16, 1.5
    x, weight = draws.normal(1, 24, 64, dtype=dtype), draws.normal(48, 64, dtype=dtype)
    down, up = draws.normal(rank, 64, dtype=dtype), draws.normal(48, rank, dtype=dtype, scale=rank**-0.5)
    bias = draws.normal(48, dtype=torch.float32, scale=8)

    def fast(x: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return adapted(x, weight, bias, (down, up), scale)

    def plain(x: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return x @ (weight + scale * up @ down).T + bias

    trained = {"input": x, "first matrix": down.float(), "second matrix": up.float()}
    require_twins(fast, plain, device, trained, [weight, bias], pieces.TOLERANCES[dtype])
    with torch.no_grad():
        given = (*trained.values(), weight, bias)
        sampled = fast(*(each.to(device) for each in given))
        pieces.require_close(sampled, plain(*(each.double() for each in given)), "result")
