"""Tensors that may be sharded: this process's slice of one, and the whole, a few at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from burnish import launcher

# Writing one file cannot be interrupted, and needs all of it in main memory.
PIECE_BYTES = 2**28


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """A plain tensor on the same memory."""
    return tensor.to_local().detach() if is_sharded(tensor) else tensor


def as_part_of(sharded: Any, part: Tensor) -> Tensor:
    """`part`, which is laid out as this process's slice of `sharded`, as a tensor sharded alike."""
    if not is_sharded(sharded):
        return part
    layout = {"shape": sharded.shape, "stride": sharded.stride()}
    return type(sharded).from_local(part, sharded.device_mesh, sharded.placements, **layout)


def own_slice(whole: Tensor) -> Tensor:
    """The rows that FSDP gives this process. The last processes may get fewer, or none."""
    rows = -(-len(whole) // launcher.count())
    return whole[rows * launcher.rank() :][:rows]


@torch.no_grad()
def whole_pieces(tensors: dict[str, Any]) -> Iterator[dict[str, Tensor]]:
    """Every process must read this to its end, and only the first's pieces hold anything.

    A piece is emptied when the next is asked for.
    """
    piece, size = dict[str, Tensor](), 0
    for number, (name, tensor) in enumerate(tensors.items(), 1):
        whole = tensor.full_tensor() if is_sharded(tensor) else tensor
        size += whole.nbytes
        if launcher.rank() == 0:
            piece[name] = whole.cpu().contiguous()
        if size >= PIECE_BYTES or number == len(tensors):
            yield piece
            piece.clear()
            size = 0
