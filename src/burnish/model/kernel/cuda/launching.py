"""What the operations that launch Triton kernels have in common."""

from typing import Any

import torch
from torch import Tensor

from burnish.model.kernel import pieces

DTYPES = (torch.float32, torch.bfloat16)


def takes(first: Tensor, *others: Tensor) -> bool:
    """Whether these are on one device that has the pieces, in dtypes that the kernels know, and not empty."""
    device = first.device
    return pieces.is_offered(device) and all(
        each.device == device and each.dtype in DTYPES and each.ndim > 0 and each.numel() > 0
        for each in (first, *others)
    )


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What a product would cast this tensor to."""
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The first argument is a tensor. An empty grid launches nothing."""
    if all(grid):
        # Triton launches on the current device, wherever the tensors are.
        with torch.accelerator.device_index(arguments[0].device.index):
            kernel[grid](*arguments, **options)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int) -> int:
    """The next power of two, as each side of a Triton tensor must be."""
    return 1 << (size - 1).bit_length()
