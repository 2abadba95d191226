"""Large products in 16-bit integers, which a CPU multiplies twice as many of at once. Tensors stay fp32.

csrc/int16.h says how an operand is rounded. The error is about that of TF32, and a seventh of bfloat16's.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model.kernel import cpu

# With fewer columns or less depth, as in an adapter, rounding an operand takes longer than it saves.
NARROWEST = 128
FEWEST_ROWS = 24
"""The same, of a gradient's product. A forward product is rounded however few its rows, since a token's
logits must not depend on what else is in the pass."""

by_winograd = cpu.lanes > 0 and cpu.native.is_amd()
"""With AVX-512, whether to trade products for sums, as csrc/int16_tiles_avx512.c says. No bit changes."""

Place = tuple[int, ...]
"""A weight's address, shape and strides."""

_rounded: ContextVar[dict[Place, Tensor] | None] = ContextVar("rounded", default=None)
"""None while products are in fp32. Otherwise, the weights that are rounded already."""


def is_faster() -> bool:
    return cpu.lanes > 0 and cpu.native.gains_by_int16()


def require_kernel(device: torch.device) -> None:
    if device.type != "cpu" or not cpu.lanes:
        where = "this machine has none" if device.type == "cpu" else f"the device is {device}"
        raise InputError(
            f"--dtype int16 needs burnish's kernel for x86 CPUs, and {where}. "
            "Use auto or float32: for a run that is resumed, as dtype in its config.toml."
        )


def multiplying(is_on: bool) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, on this thread, the kernel's large products are in 16-bit integers if `is_on`."""
    return _with_rounded({} if is_on else None)


def is_on() -> bool:
    return _rounded.get() is not None


def takes(columns: int, depth: int) -> bool:
    return min(columns, depth) >= NARROWEST and is_on()


def address_of_rounded(weight: Tensor) -> int:
    """0 unless it is rounded already."""
    rounded = (_rounded.get() or {}).get(_place(weight))
    return 0 if rounded is None else rounded.data_ptr()


class RoundedWeights:
    """For products with few rows, whose time goes to reading and rounding the weights.

    Each copy stays at its address, where a tape may read it.
    """

    def __init__(self, *, are_fixed: bool = False) -> None:
        self._are_fixed = are_fixed
        """Then they are rounded only once."""
        self._copies: dict[Place, Tensor] = {}
        self._sources: list[tuple[Tensor, int]] = []
        """The weights, each with its count of changes when it was rounded."""

    def in_use(self, layers: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
        """Rounds the layers' weights as they are now. They must not change meanwhile."""
        if _rounded.get() is None:
            return contextlib.nullcontext()
        if self._are_fixed and self._copies:
            return _with_rounded(self._copies)
        weights = {
            _place(weight): weight
            for weight in _weights_of(layers)
            if cpu.is_plain(weight) and 1 in weight.stride() and takes(*weight.shape)
        }
        self._copies = {place: _round(each, self._copies.get(place)) for place, each in weights.items()}
        self._sources = [(each, each._version) for each in weights.values() if not each.is_inference()]
        return _with_rounded(self._copies)

    def again(self) -> contextlib.AbstractContextManager[None]:
        """The copies that were last in use, unless torch has seen a weight change since."""
        are_current = is_on() and all(weight._version == version for weight, version in self._sources)
        return _with_rounded(self._copies) if are_current else contextlib.nullcontext()


@contextlib.contextmanager
def _with_rounded(rounded: dict[Place, Tensor] | None) -> Iterator[None]:
    token = _rounded.set(rounded)
    try:
        yield
    finally:
        _rounded.reset(token)


def _weights_of(layers: Iterable[nn.Module]) -> Iterator[Tensor]:
    """Each as [columns, depth]."""
    for layer in layers:
        if isinstance(layer, nn.Linear | Conv1D):
            yield layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _place(weight: Tensor) -> Place:
    return weight.data_ptr(), *weight.shape, *weight.stride()


def _round(weight: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        out = torch.empty(cpu.native.rounded_bytes(*weight.shape), dtype=torch.uint8, device="cpu")
    cpu.call(cpu.native.round_weight, (by_winograd, cpu.lanes, *weight.shape, *weight.stride()), weight, out)
    return out
