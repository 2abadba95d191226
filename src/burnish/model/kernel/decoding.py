"""Attention for one new token a row, straight from the store of keys and values."""

import torch
from torch import Tensor

from burnish.model.kernel import cpu


def takes_decoding(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return cpu.takes(query, key, value) and key.shape == value.shape


def attend_decoding(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    table: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Put each row's key and value in its last page, and attend to its prompt and to its own tokens.

    `query`, `key` and `value` are [rows, heads, head size], and `keys` and `values` are contiguous:
    [pages, key heads, page, head size]. `lengths` has a row's prompt tokens and its own, with the new one; a
    row with none of its own is idle. `table` lists its prompt's pages, then its own. Both are int32, with
    any row stride. A `window` of 0 is none.
    """
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    out, (rows, key_heads, size) = torch.empty_like(query), key.shape
    sizes = (cpu.lanes, rows, key_heads, query.shape[1] // key_heads, size, keys.shape[2])
    scalars = (*sizes, lengths.stride(0), table.stride(0), window, scale)
    cpu.call(cpu.native.attend_decoding, scalars, query, key, value, keys, values, lengths, table, out)
    return out
