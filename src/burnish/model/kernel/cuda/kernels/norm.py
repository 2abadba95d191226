"""RMSNorm and its gradients. A program holds `ROWS` whole rows at once."""

import triton
import triton.language as tl


@triton.jit
def _tile(index, rows, SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    row = index.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    return row * SIZE + column, (row < rows) & (column < SIZE)


@triton.jit
def _gain(Weight, offset, SIZE: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)[None, :]
    return offset + tl.load(Weight + column, mask=column < SIZE, other=0.0).to(tl.float32)


@triton.jit
def _inverse_rms(x, epsilon, SIZE: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]


@triton.jit(do_not_specialize=["rows"])
def normalise(
    X, Weight, Y, rows, offset, epsilon, SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
):
    at, is_real = _tile(tl.program_id(0), rows, SIZE, PADDED, ROWS)
    x = tl.load(X + at, mask=is_real, other=0.0).to(tl.float32)
    tl.store(Y + at, x * _inverse_rms(x, epsilon, SIZE) * _gain(Weight, offset, SIZE, PADDED), mask=is_real)


@triton.jit(do_not_specialize=["rows"])
def normalise_backward(
    X, Weight, GradY, GradX, Sums, rows, offset, epsilon,
    SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr, SUMS: tl.constexpr,
):  # fmt: skip
    """With `SUMS`, each program leaves its `TILES` tiles' share of the weight's gradient in its own row."""
    gain = _gain(Weight, offset, SIZE, PADDED)
    sums = tl.full([ROWS, PADDED], 0.0, tl.float32)
    first = tl.program_id(0) * TILES
    for index in range(tl.minimum(TILES, (rows + ROWS - 1) // ROWS - first)):
        at, is_real = _tile(first + index, rows, SIZE, PADDED, ROWS)
        x = tl.load(X + at, mask=is_real, other=0.0).to(tl.float32)
        grad = tl.load(GradY + at, mask=is_real, other=0.0).to(tl.float32)
        inverse = _inverse_rms(x, epsilon, SIZE)
        unit = x * inverse
        if SUMS:
            # With an epsilon of 0, the rows past the last are NaN.
            sums += tl.where(is_real, grad * unit, 0.0)
        grad *= gain
        along = tl.sum(grad * unit, 1)[:, None] / SIZE
        tl.store(GradX + at, (grad - unit * along) * inverse, mask=is_real)
    if SUMS:
        column = tl.arange(0, PADDED)
        tl.store(Sums + tl.program_id(0).to(tl.int64) * SIZE + column, tl.sum(sums, 0), mask=column < SIZE)
