"""The rotary embedding of queries and keys in one launch. Its transpose gives their gradients."""

import triton
import triton.language as tl


@triton.jit
def _rotate_tile(
    X, token_stride, head_stride, Y, Cos, Sin, tokens, index,
    HEADS: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):  # fmt: skip
    row = index * ROWS + tl.arange(0, ROWS)[:, None]
    token = (row // HEADS).to(tl.int64)
    column = tl.arange(0, PADDED)[None, :]
    is_real = (token < tokens) & (column < HALF)
    source = X + token * token_stride + (row % HEADS).to(tl.int64) * head_stride + column
    angle = token * (2 * HALF) + column
    low = tl.load(source, mask=is_real, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=is_real, other=0.0).to(tl.float32)
    cos_low = tl.load(Cos + angle, mask=is_real, other=0.0).to(tl.float32)
    cos_high = tl.load(Cos + angle + HALF, mask=is_real, other=0.0).to(tl.float32)
    sin_low = tl.load(Sin + angle, mask=is_real, other=0.0).to(tl.float32)
    sin_high = tl.load(Sin + angle + HALF, mask=is_real, other=0.0).to(tl.float32)
    target = Y + row.to(tl.int64) * (2 * HALF) + column
    if TRANSPOSED:
        tl.store(target, low * cos_low + high * sin_high, mask=is_real)
        tl.store(target + HALF, high * cos_high - low * sin_low, mask=is_real)
    else:
        tl.store(target, low * cos_low - high * sin_low, mask=is_real)
        tl.store(target + HALF, high * cos_high + low * sin_high, mask=is_real)


@triton.jit(do_not_specialize=["tokens", "query_tiles"])
def rotate_both(
    Query, query_token, query_head, NewQuery, Key, key_token, key_head, NewKey, Cos, Sin, tokens, query_tiles,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. The first programs take the queries' rows, and the rest the keys'."""
    index = tl.program_id(0)
    if index < query_tiles:
        _rotate_tile(
            Query, query_token, query_head, NewQuery, Cos, Sin, tokens, index,
            HEADS, HALF, PADDED, ROWS, TRANSPOSED,
        )  # fmt: skip
    else:
        _rotate_tile(
            Key, key_token, key_head, NewKey, Cos, Sin, tokens, index - query_tiles,
            KEY_HEADS, HALF, PADDED, ROWS, TRANSPOSED,
        )  # fmt: skip
