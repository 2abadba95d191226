"""Which variant of the C kernel this CPU runs, and which tensors it may be handed."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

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
    # torch's BLAS nears the CPU's peak on tall products, except on AMD. See also `products._beats_blas`.
    max_rows = sys.maxsize if native.is_amd() else 127

__all__ = ["apply", "call", "is_plain", "is_usable", "kernel_name", "lanes", "max_rows", "native", "takes"]

Recorded = Callable[[], object] | bytes
"""A call to make again. The bytes of one, or of several joined, are for `native.play`."""

recorded_calls: ContextVar[list[Recorded] | None] = ContextVar("recorded_calls", default=None)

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


def takes(first: Tensor, *others: Tensor, multiple: int = 8) -> bool:
    """Whether a row-by-row kernel can read these tensors, the first of which has rows of whole vectors."""
    return (
        is_usable()
        and is_plain(first)
        and all(map(is_plain, others))
        and first.ndim > 0
        and first.numel() > 0
        and first.shape[-1] % multiple == 0
    )


def call(function: Callable[..., bytes | None], scalars: tuple[float, ...], *tensors: Tensor) -> None:
    run(function, torch.get_num_threads(), *scalars, *map(Tensor.data_ptr, tensors))


def run(function: Callable[..., bytes | None], *arguments: float) -> None:
    """Every call into C goes through here, so that a tape sees it."""
    playable = function(*arguments)
    if (calls := recorded_calls.get()) is not None:
        calls.append(playable or partial(function, *arguments))


def apply(function: Any, *inputs: Any) -> Tensor:
    """Run an autograd function, or just its `compute`. The bookkeeping costs decoding more than that does."""
    return function.apply(*inputs) if torch.is_grad_enabled() else function.compute(*inputs)
