"""RMSNorm in one launch each way. The backward pass keeps only the input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.model.kernel import pieces
from burnish.model.kernel.cuda.launching import DTYPES, autocast_dtype, blocks, launch, padded, takes
from burnish.model.kernel.cuda.twins import Draws, require_twins

PIECE = "norm"
# A longer row would not fit in a program's registers.
MAX_SIZE = 8192

# Read at each launch, so that a sweep can set them.
TILE = 1024
"""The numbers that a program holds at once, unless a row has more."""
NUMBERS_A_THREAD = 8
SUMMED_TILES = 16
"""The tiles whose share of the weight's gradient one program adds up."""


def takes_norm(x: Tensor, weight: Tensor, feeds_products: bool) -> bool:
    if not (takes(x, weight) and x.shape[-1:] == weight.shape and len(weight) <= MAX_SIZE):
        return False
    # Without autocast, what mixed dtypes give differs from model to model.
    is_clear = autocast_dtype(x) in DTYPES or x.dtype == weight.dtype
    dtype = _result_dtype(x, feeds_products)
    case = (x.device, x.dtype, weight.dtype, dtype, len(weight))
    return is_clear and dtype in DTYPES and pieces.passes(PIECE, case, partial(_check, *case))


def rms_norm(x: Tensor, weight: Tensor, offset: float, epsilon: float, feeds_products: bool) -> Tensor:
    """`x / sqrt(mean(x^2) + epsilon) * (offset + weight)`, in the dtype of `x`.

    If it `feeds_products`, it is in the dtype that autocast would give each of them a copy in.
    """
    # Gemma normalises its heads after it has swapped them with the tokens.
    if x.ndim == 4 and not x.is_contiguous() and x.transpose(1, 2).is_contiguous():
        return rms_norm(x.transpose(1, 2), weight, offset, epsilon, feeds_products).transpose(1, 2)
    return normalise(x.contiguous(), weight, offset, epsilon, _result_dtype(x, feeds_products))


def _result_dtype(x: Tensor, feeds_products: bool) -> torch.dtype:
    return (autocast_dtype(x) if feeds_products else None) or x.dtype


@torch.library.custom_op("burnish::normalise", mutates_args=())
def normalise(x: Tensor, weight: Tensor, offset: float, epsilon: float, dtype: torch.dtype) -> Tensor:
    from burnish.model.kernel.cuda.kernels import norm

    y, rows, shape = _result(x, weight, offset, epsilon, dtype), x.numel() // len(weight), _shape(weight)
    given = (x.contiguous(), weight.contiguous(), y, rows, offset, epsilon)
    launch(norm.normalise, (blocks(rows, shape["ROWS"]),), *given, **shape)
    return y


@normalise.register_fake
def _result(x: Tensor, weight: Tensor, offset: float, epsilon: float, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@torch.library.custom_op("burnish::normalise_backward", mutates_args=())
def normalise_backward(
    x: Tensor, weight: Tensor, grad: Tensor, offset: float, epsilon: float, trains_weight: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and rows that sum to the weight's. Atomics would add them in any order."""
    from burnish.model.kernel.cuda.kernels import norm

    grads = _gradients(x, weight, grad, offset, epsilon, trains_weight)
    rows, shape, tiles = x.numel() // len(weight), _shape(weight), SUMMED_TILES if trains_weight else 1
    given = (x.contiguous(), weight.contiguous(), grad.contiguous(), *grads, rows, offset, epsilon)
    grid = (blocks(rows, shape["ROWS"] * tiles),)
    launch(norm.normalise_backward, grid, *given, TILES=tiles, SUMS=trains_weight, **shape)
    return grads


@normalise_backward.register_fake
def _gradients(
    x: Tensor, weight: Tensor, grad: Tensor, offset: float, epsilon: float, trains_weight: bool
) -> tuple[Tensor, Tensor]:
    shares = blocks(x.numel() // len(weight), _shape(weight)["ROWS"] * SUMMED_TILES) if trains_weight else 0
    return x.new_empty(x.shape), x.new_empty(shares, len(weight), dtype=torch.float32)


def _shape(weight: Tensor) -> dict[str, int]:
    columns = padded(len(weight))
    rows = max(TILE // columns, 1)
    warps = min(blocks(rows * columns, 32 * NUMBERS_A_THREAD), 16)
    return {"SIZE": len(weight), "PADDED": columns, "ROWS": rows, "num_warps": warps}


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.scalars = inputs[2:4]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), trains_weight = ctx.saved_tensors, ctx.needs_input_grad[1]
    grad_x, shares = normalise_backward(x, weight, grad, *ctx.scalars, trains_weight)
    return grad_x, shares.sum(0) if trains_weight else None, None, None, None


normalise.register_autograd(_backward, setup_context=_keep)


def _check(
    device: torch.device, x_dtype: torch.dtype, weight_dtype: torch.dtype, dtype: torch.dtype, size: int
) -> None:
    draws, epsilon = Draws(), 0.01
    weight = draws.normal(size, dtype=weight_dtype)
    # Two shares of the weight's gradient and a ragged end. The epsilon counts in the smaller rows.
    rows = _shape(weight)["ROWS"] * SUMMED_TILES + 3
    x = draws.normal(rows, size, dtype=x_dtype, scale=torch.logspace(-1, 0.5, rows, device="cpu")[:, None])

    def fast(x: Tensor, weight: Tensor, offset: float) -> Tensor:
        return normalise(x, weight, offset, epsilon, dtype)

    def plain(x: Tensor, weight: Tensor, offset: float) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (offset + weight)

    require_twins(partial(fast, offset=1), partial(plain, offset=1), device, {"input": x, "weight": weight})
    require_twins(partial(fast, offset=0), partial(plain, offset=0), device, {"input": x[:3]}, [weight])
