"""Attention for one new token a row, straight from the store of keys and values."""

import torch
from torch import Tensor

from burnish.model.kernel import cpu

Stored = tuple[Tensor, Tensor]
"""Keys and values, contiguous: [slots, key heads, length, head size]."""


def takes_decoding(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return cpu.takes(query, key, value) and key.shape == value.shape


def attend_decoding(
    new: tuple[Tensor, Tensor, Tensor],
    prompts: Stored,
    own: Stored,
    places: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Put each row's key and value in `own`, and attend to its prompt and to its own tokens.

    `new` is the query, key and value, each [rows, heads, head size]. `places` holds for each row its number,
    its prompt's slot and length, and its own length. A `window` of 0 is none.
    """
    query, key, value = (part.contiguous() for part in new)
    out, (rows, key_heads, size) = torch.empty_like(query), key.shape
    sizes = (rows, key_heads, query.shape[1] // key_heads, size, prompts[0].shape[2], own[0].shape[2])
    tensors = (query, key, value, *prompts, *own, places, out)
    cpu.call(cpu.native.attend_decoding, (*sizes, window, scale), *tensors)
    return out
