"""The rotary embedding of queries and keys, in one launch each way. The backward pass keeps the angles."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.model.kernel import pieces
from burnish.model.kernel.cuda.launching import DTYPES, autocast_dtype, blocks, launch, padded, takes
from burnish.model.kernel.cuda.twins import Draws, require_twins

PIECE = "rotation"
MAX_SIZE = 512

# Read at each launch, so that a sweep can set them.
TILE = 1024
"""The pairs of numbers that a program rotates."""
WARPS = 4


def takes_rotation(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (takes(query, key, cos, sin) and query.ndim == key.ndim == 4):
        return False
    (_, heads, tokens, size), key_heads, dtype = query.shape, key.shape[1], _result_dtype(query)
    case = (query.device, query.dtype, cos.dtype, dtype, heads, key_heads, size)
    return (
        len(query) == 1
        and key.shape == (1, key_heads, tokens, size)
        and cos.shape == sin.shape == (1, tokens, size)
        and size % 2 == 0
        and size <= MAX_SIZE
        and (query.dtype, cos.dtype) == (key.dtype, sin.dtype)
        and dtype in DTYPES
        and (autocast_dtype(query) is not None or query.dtype == cos.dtype)
        and not (cos.requires_grad or sin.requires_grad)
        and pieces.passes(PIECE, case, partial(_check, *case))
    )


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the halves of both [1, heads, tokens, size] by angles [1, tokens, size].

    The results are as attention takes them: token by token in memory, and in the dtype of the values.
    """
    return rotate_halves(query, key, cos, sin, _result_dtype(query), False)


def _result_dtype(query: Tensor) -> torch.dtype:
    return autocast_dtype(query) or query.dtype


@torch.library.custom_op("burnish::rotate_halves", mutates_args=())
def rotate_halves(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, transposed: bool
) -> tuple[Tensor, Tensor]:
    from burnish.model.kernel.cuda.kernels.rotation import rotate_both

    results = _results(query, key, cos, sin, dtype, transposed)
    (_, heads, tokens, size), key_heads = query.shape, key.shape[1]
    columns = padded(size // 2)
    rows = max(TILE // columns, 1)
    query_tiles, key_tiles = blocks(tokens * heads, rows), blocks(tokens * key_heads, rows)
    launch(
        rotate_both, (query_tiles + key_tiles,),
        *_strided(query), results[0], *_strided(key), results[1], cos.contiguous(), sin.contiguous(),
        tokens, query_tiles, HEADS=heads, KEY_HEADS=key_heads, HALF=size // 2, PADDED=columns, ROWS=rows,
        TRANSPOSED=transposed, num_warps=WARPS,
    )  # fmt: skip
    return results


@rotate_halves.register_fake
def _results(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, transposed: bool
) -> tuple[Tensor, Tensor]:
    def by_token(x: Tensor) -> Tensor:
        _, heads, _, size = x.shape
        return x.new_empty_strided(x.shape, (x.numel(), size, heads * size, 1), dtype=dtype)

    return by_token(query), by_token(key)


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, x.stride(2), x.stride(1)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, _, cos, sin, _, ctx.transposed = inputs
    ctx.save_for_backward(cos, sin)
    ctx.dtype = query.dtype


def _backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
    grads = rotate_halves(grad_query, grad_key, *ctx.saved_tensors, ctx.dtype, not ctx.transposed)
    return *grads, None, None, None, None


rotate_halves.register_autograd(_backward, setup_context=_keep)


def _check(
    device: torch.device,
    x_dtype: torch.dtype,
    angle_dtype: torch.dtype,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    size: int,
) -> None:
    draws, tokens = Draws(), TILE // (padded(size // 2) * key_heads) + 2
    # In one layout each. The angles of the two halves differ, as a model's may.
    query = draws.normal(1, tokens, heads, size, dtype=x_dtype).transpose(1, 2)
    key = draws.normal(1, key_heads, tokens, size, dtype=x_dtype)
    angles = [draws.normal(1, tokens, size, dtype=angle_dtype) for _ in range(2)]

    def fast(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rotate_halves(query, key, cos, sin, dtype, False)

    require_twins(fast, plain_rotation, device, {"queries": query, "keys": key}, angles)


def plain_rotation(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    half = query.shape[-1] // 2
    return [x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (query, key)]
