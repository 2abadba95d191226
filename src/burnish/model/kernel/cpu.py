"""Which variant of the C kernel this CPU runs, and which tensors it may be handed."""

import sys

# torch loads first, so that the extension binds to torch's OpenMP runtime and shares its threads.
import torch
from torch import Tensor, nn

try:
    import burnish.model.kernel._native as native
except ImportError:
    lanes = 0
    max_rows = 0
else:
    lanes = native.lanes()
    # torch's BLAS nears the CPU's peak on tall products, except on AMD, where it leaves AVX-512 idle.
    max_rows = sys.maxsize if lanes == 16 and native.is_amd() else 127

__all__ = ["is_plain", "is_usable", "kernel_name", "lanes", "max_rows", "native"]

# A subclass (sharded, quantised, fake) need not keep its values at `data_ptr()`.
_PLAIN_TYPES = (Tensor, nn.Parameter)


def kernel_name() -> str:
    """The kernel in use: "avx512", "avx2" or "torch"."""
    return {16: "avx512", 8: "avx2", 0: "torch"}[lanes]


def is_usable() -> bool:
    """Whether there is a kernel, and torch is in no mode that has to see each operation."""
    return lanes > 0 and not (
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's address and strides describe its values, as fp32 in main memory."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not tensor.is_neg()
    )
